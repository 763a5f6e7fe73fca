"""Cutting delimited text into blocks of whole rows, so that every core can parse each block."""

import io
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

OPENING_BYTES = 1 << 20
BLOCK_BYTES = 1 << 24
MAX_ROW_BYTES = 1 << 26


class Block(NamedTuple):
    """Whole rows in UTF-8. Unless some cell is `quoted`, every line is a row."""

    text: memoryview
    quoted: bool


def row_blocks(path: Path, encoding: str, delimiter: str, title_lines: int) -> Iterator[Block]:
    """Yield a file's rows, without its `title_lines`. Each block is overwritten by the next."""
    # As for Arrow, a quote opens only at the start of a cell. Anywhere else, as in 5'11", it is text.
    within = rb"[^\r\n%b]" % re.escape(delimiter.encode())
    piece = rb'[^"\r\n]++|(?<=%b)"|"(?:[^"]++|"")*+"' % within
    rows = re.compile(rb"(?:(?:%b)*+[\r\n])*+" % piece)
    title = re.compile(rb"(?:\xef\xbb\xbf)?(?:[^\r\n]*+(?:\r\n?|\n)){%d}" % title_lines)
    text = mmap.mmap(-1, MAX_ROW_BYTES + BLOCK_BYTES)  # Only the part that is filled takes memory.
    raw = pa.transcoding_input_stream(pa.input_stream(path), encoding, "utf-8")
    with io.BufferedReader(raw) as stream:
        rest, view = stream.read(OPENING_BYTES), memoryview(text)
        rest = rest[found.end() if (found := title.match(rest)) else 0 :]
        while len(rest) <= MAX_ROW_BYTES:
            view[: len(rest)] = rest
            size = len(rest) + stream.readinto(view[len(rest) : len(rest) + BLOCK_BYTES])
            quoted = text.find(b'"', 0, size) >= 0
            if not stream.peek(1):
                yield Block(view[:size], quoted)
                return
            last = text.rfind(b"\n", 0, size)
            end = 1 + max(last, text.rfind(b"\r", last + 1, size))
            if (
                quoted
                and not _paired(view[:end], delimiter)
                and (found := rows.match(text, 0, size))
            ):
                end = found.end()
            if end:
                yield Block(view[:end], quoted)
            rest = text[end:size]
    raise ValueError("a row has no end. Is a quotation mark never closed?")


def _paired(lines: memoryview, delimiter: str) -> bool:
    """Whether every other quote starts a cell or doubles one, and the last is closed.

    The lines are then whole rows, which is far quicker to see than where each row ends.
    """
    text = np.frombuffer(lines, np.uint8)
    quotes = np.flatnonzero(text == ord('"'))
    before = text[quotes[::2][quotes[::2] > 0] - 1]
    return len(quotes) % 2 == 0 and not before.tobytes().translate(
        None, f'"\r\n{delimiter}'.encode()
    )
