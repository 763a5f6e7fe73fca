"""Records that are arrays of any fixed shape: waveforms, volumes and vectors."""
