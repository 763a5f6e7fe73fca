"""What `fedpate doctor` checks. Each check returns what it found, or raises `InputError`."""
