"""The kernel: it clips, noises, masks and paces every reply, and keeps the ledger."""
