"""The sizes past which fedpate refuses, before any long work, and below which it does not judge."""

import os
import sys

from protocols.errors import InputError

MIN_TO_COMPARE = 30  # rows, for comparing a table with the pool
MAX_ROWS = 20_000_000
MAX_COLUMNS = 10_000
MAX_FEATURES = 4_096
MAX_EFFECT_FEATURES = 1_000
MAX_CLASSES = 100
MAX_HOSPITALS = 1_000
MAX_QUERIES = 200_000
MAX_MESSAGE_BYTES = 1 << 29
MAX_REPLY_BYTES = 1 << 26


def check_limit(found: int, most: int, what: str, remedy: str = "") -> None:
    if found > most:
        raise InputError(f"There are {found:,} {what}; the limit is {most:,}. {remedy}".strip())


def check_deployable() -> None:
    if sys.platform == "win32":
        raise InputError(
            "A hospital or a coordinator needs Linux, such as WSL 2: its keys rely on owner-only "
            "files, and the SuperLink on a Unix socket. Everything else runs on Windows."
        )


def memory_bytes() -> int:
    """The most memory that this process could use."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return installed if cap == resource.RLIM_INFINITY else min(installed, cap)
