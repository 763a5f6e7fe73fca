"""A frozen BERT's vector for each note: the mean of its last layer, scaled to a length of 1."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor
from torch.nn import functional

from learners.devices import choose_device
from learners.images.features import each_alone
from learners.images.pretrained import Layers
from protocols.arrays import Floats
from protocols.errors import InputError
from protocols.records.images.backbones import TEXT_ENCODERS

LAYERS, HEADS, LAYER_NORM_EPSILON = 6, 12, 1e-12
PIECE = 128  # word pieces that the network reads at once, as it did in training
PADDED_TO, NOTES_AT_ONCE = 8, 2**12
#: Every batch is filled up, and a CPU gains nothing from a large one.
BATCH_SIZES = {"cpu": 4, "cuda": 64}
LONGEST_WORD, KNOWN_WORDS = 100, 2**16
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
_WORD = re.compile(rf"[^\W_{_HAN}]+|\S")


class TextEncoder:
    """The network of that name, from this machine's files, whose SHA-256 must be the `pins`."""

    def __init__(self, name: str, pins: Sequence[str], device: str) -> None:
        weights, words = (
            each.read(pin) for each, pin in zip(TEXT_ENCODERS[name], pins, strict=False)
        )
        self._device, self.width = choose_device(device), TEXT_ENCODERS[name][0].width
        try:
            self._layers = Layers({k: v.to(self._device) for k, v in load(weights).items()})
            self._ids = {word: at for at, word in enumerate(words.decode().split("\n"))}
            self._word_ids = lru_cache(KNOWN_WORDS)(partial(word_pieces, ids=self._ids))
            last = torch.tensor([[len(self._ids) - 2]] * PIECE, device=self._device)
            self._summed(last.T).view(self.width)
        except (SafetensorError, LookupError, RuntimeError, ValueError) as error:
            raise InputError(f"The files of {name} do not fit that network: {error}") from None

    def pieces(self, note: str) -> list[list[int]]:
        """Return a note's ids, in pieces of about equal length that each fit the network."""
        letters = unicodedata.normalize("NFD", note.lower())
        plain = "".join(each for each in letters if unicodedata.category(each) not in ("Mn", "Cf"))
        ids = [each for word in _WORD.findall(plain) for each in self._word_ids(word)]
        count = -(-len(ids) // (PIECE - 2))
        return [
            [
                self._ids["[CLS]"],
                *ids[at * len(ids) // count : (at + 1) * len(ids) // count],
                self._ids["[SEP]"],
            ]
            for at in range(count)
        ]

    def __call__(self, notes: Sequence[str]) -> Floats:
        """Return (notes, width). Each row depends on its own note alone, and is 0 for a blank one."""
        # pandas 3.0 compares Python's own strings only up to a null character.
        places, different = pd.factorize(pd.Series(notes, dtype="string[pyarrow]"))
        sums = np.zeros((len(different), self.width), np.float32)
        for first in range(0, len(different), NOTES_AT_ONCE):
            self._add(different[first : first + NOTES_AT_ONCE].tolist(), sums[first:])
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12))[places]

    def _add(self, notes: Sequence[str], sums: Floats) -> None:
        """Add the responses to each note's pieces to its row of `sums`."""
        by_length: dict[int, list[tuple[int, list[int]]]] = defaultdict(list)
        for row, note in enumerate(notes):
            for piece in self.pieces(note):
                padded = piece + [0] * (-len(piece) % PADDED_TO)
                by_length[len(padded)].append((row, padded))
        for length in sorted(by_length):  # So each note's pieces add up in an order of its own.
            rows, ids = zip(*by_length[length], strict=True)
            pieces, size = np.array(ids, np.float32), BATCH_SIZES[self._device.type]
            own = each_alone(self._summed, pieces, self.width, self._device, size)
            np.add.at(sums, list(rows), own)

    def _summed(self, ids: Tensor) -> Tensor:
        """Return the sum of each piece's responses (Devlin et al. 2019). An id of 0 is padding."""
        first, used = self._layers.within("embeddings"), ids > 0
        rows = (
            first["word_embeddings.weight"][ids.long()] + first["token_type_embeddings.weight"][0]
        )
        rows = _normed(first, rows + first["position_embeddings.weight"][: ids.shape[1]])
        for number in range(LAYERS):
            block = self._layers.within(f"encoder.layer.{number}")
            query, key, value = (
                block.linear(f"attention.self.{name}", rows)
                .view(*ids.shape, HEADS, -1)
                .transpose(1, 2)
                for name in ("query", "key", "value")
            )
            mixed = functional.scaled_dot_product_attention(query, key, value, used[:, None, None])
            rows = rows + block.linear("attention.output.dense", mixed.transpose(1, 2).flatten(2))
            rows = _normed(block.within("attention.output"), rows)
            wide = functional.gelu(block.linear("intermediate.dense", rows))
            rows = _normed(block.within("output"), rows + block.linear("output.dense", wide))
        return (rows * used[..., None]).sum(1)


@lru_cache(maxsize=1)
def text_encoder(name: str, pins: tuple[str, ...], device: str) -> TextEncoder:
    """Return the network, which is loaded once for all the records that it reads."""
    return TextEncoder(name, pins, device)


def word_pieces(word: str, ids: dict[str, int]) -> list[int]:
    """Return the ids of a word's longest known pieces, from its start, or else that of no word."""
    found, start = list[int](), 0
    while start < len(word) <= LONGEST_WORD:
        mark = "##" if start else ""
        end = next((e for e in range(len(word), start, -1) if mark + word[start:e] in ids), None)
        if end is None:
            break
        found.append(ids[mark + word[start:end]])
        start = end
    return found if start == len(word) else [ids["[UNK]"]]


def _normed(layers: Layers, rows: Tensor) -> Tensor:
    weight, bias = layers["LayerNorm.weight"], layers["LayerNorm.bias"]
    return functional.layer_norm(rows, weight.shape, weight, bias, LAYER_NORM_EPSILON)
