"""Pairwise masks that cancel modulo 2^64, so that only the sum of all replies can be read."""

from collections.abc import Collection, Sequence
from functools import lru_cache, reduce

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.limits import MAX_HOSPITALS

WORD = np.dtype("<u8")
TAG_BYTES = 16
#: A reply's values are followed by `MARK` and by their checksum. Release 0.2 sent zeros for both.
CHECK_WORDS = 2
MARK = np.uint64(0x9E3779B97F4A7C15)  # odd, and with powers that do not repeat before 2^62


class GarbledSumError(InputError):
    """The replies do not add up to a release."""


def public_key(key: X25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


class Masks:
    """One hospital's masks for one study. `roster` holds every hospital's public key."""

    def __init__(self, key: X25519PrivateKey, roster: Sequence[str], study: bytes) -> None:
        own = public_key(key)
        if own not in roster or len(set(roster)) < len(roster):
            raise InputError("The roster must hold this hospital's key, and no key twice.")
        self._own, context = own, b"fedpate mask" + study
        try:
            secrets = {peer: key.exchange(_public(peer)) for peer in roster if peer != own}
        except ValueError:
            raise InputError("The roster holds a key that is not a valid X25519 key.") from None
        # Two spellings of one point would give masks that cancel each other.
        if len(set(secrets.values())) < len(secrets):
            raise InputError("The roster holds one key under two spellings.")
        self._keys = {
            peer: HKDF(hashes.SHA256(), length=32, salt=None, info=context).derive(secret)
            for peer, secret in secrets.items()
        }

    def hide(
        self, values: Ints, *, among: Collection[str], release: int, request_hash: bytes
    ) -> bytes:
        """`values` under masks that cancel only if every key `among` answers this very request.

        A pair's mask is the key stream of AES-GCM, under their key for the study, with the release
        and the request's whole hash as its nonce. No mask is ever disclosed. If one of those
        hospitals does not reply, the release is lost.

        The checksum takes a second word of each mask. Beside a stored reply that has no checksum,
        that word does not cancel, so the checksum of only some hospitals' values is never seen.
        """
        words = np.append(framed(values), np.zeros(1, WORD))
        nonce, zeros = release.to_bytes(4, "big") + request_hash, bytes(words.nbytes)
        sealed = bytearray(len(zeros) + TAG_BYTES)
        mask = np.frombuffer(sealed, WORD, len(words))
        for peer in set(among) - {self._own}:
            AESGCM(self._keys[peer]).encrypt_into(nonce, zeros, None, sealed)
            (np.add if self._own < peer else np.subtract)(words, mask, words)
        words[-2] = words[-2:].sum()
        return words[:-1].tobytes()


def framed(values: Ints) -> NDArray[np.uint64]:
    """Return a reply's words before any mask: the values, `MARK` and their checksum."""
    words = values.astype(np.int64).astype(WORD)
    return np.append(words, np.array([MARK, _checksum(words)], WORD))


def _checksum(words: NDArray[np.uint64]) -> np.uint64:
    """Return a weighted sum modulo 2^64. Checksums add up as the words do.

    Every weight is odd, so that a change to any one word changes it.
    """
    return np.uint64(words @ np.cumprod(np.full(len(words), MARK)))


@lru_cache(maxsize=MAX_HOSPITALS)
def _public(key: str) -> X25519PublicKey:
    return X25519PublicKey.from_public_bytes(bytes.fromhex(key))


def reply_bytes(size: int) -> int:
    """The length of a reply that holds `size` values."""
    return (size + CHECK_WORDS) * WORD.itemsize


def tally(replies: Sequence[bytes], size: int) -> Ints:
    """Return the sum of `size` values over the hospitals that a request named, if it is intact."""
    if any(len(reply) != reply_bytes(size) for reply in replies):
        raise GarbledSumError("A hospital's reply has the wrong size. The release stays spent.")
    total = reduce(np.add, (np.frombuffer(reply, WORD) for reply in replies))
    values, (marks, checksum) = total[:size], total[size:]
    possible = MARK * np.arange(len(replies) + 1, dtype=WORD)
    if marks not in possible:
        raise GarbledSumError(
            "The masks do not cancel: a reply was damaged, or the hospitals did not all answer the "
            "same request of the same study. The release stays spent."
        )
    if marks == possible[-1] and checksum != _checksum(values):
        raise GarbledSumError(
            "The sum does not match its checksum: a reply was damaged. The release stays spent."
        )
    return np.asarray(values.astype(np.int64))
