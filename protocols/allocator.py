"""Tuning how memory is managed, in processes that are fedpate's own."""

import ctypes
import gc
import sys

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# Importing makes a million objects that all stay, and Python's own threshold scans them repeatedly.
GC_ALLOCATIONS = 200_000


def tune_memory() -> None:
    """Collect garbage seldom, and let each batch reuse memory that glibc would have handed back."""
    gc.set_threshold(GC_ALLOCATIONS)
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, 1 << 25)
        mallopt(M_TRIM_THRESHOLD, 1 << 28)
