"""Pairwise masks that cancel modulo 2^64, so that only the sum of all replies can be read."""

from collections.abc import Collection, Sequence
from functools import lru_cache, reduce

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from protocols.arrays import Ints
from protocols.errors import InputError
from protocols.limits import MAX_HOSPITALS

WORD = np.dtype("<u8")
TAG_BYTES = 16
CHECK_WORDS = 2  # zeros that follow the values, and that stay zero only if every mask cancels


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
        """
        words = np.append(values.astype(np.int64), np.zeros(CHECK_WORDS, np.int64)).astype(WORD)
        nonce, zeros = release.to_bytes(4, "big") + request_hash, bytes(words.nbytes)
        sealed = bytearray(len(zeros) + TAG_BYTES)
        mask = np.frombuffer(sealed, WORD, len(words))
        for peer in set(among) - {self._own}:
            AESGCM(self._keys[peer]).encrypt_into(nonce, zeros, None, sealed)
            (np.add if self._own < peer else np.subtract)(words, mask, words)
        return words.tobytes()


@lru_cache(maxsize=MAX_HOSPITALS)
def _public(key: str) -> X25519PublicKey:
    return X25519PublicKey.from_public_bytes(bytes.fromhex(key))


def reply_bytes(size: int) -> int:
    """The length of a reply that holds `size` values."""
    return (size + CHECK_WORDS) * WORD.itemsize


def tally(replies: Sequence[bytes], size: int) -> Ints:
    """The sum of `size` values over the hospitals that a request named."""
    if any(len(reply) != reply_bytes(size) for reply in replies):
        raise GarbledSumError("A hospital's reply has the wrong size. The release stays spent.")
    total = reduce(np.add, (np.frombuffer(reply, WORD) for reply in replies))
    if total[size:].any():
        raise GarbledSumError(
            "The masks do not cancel: the hospitals did not all answer the same request of the "
            "same study. Nothing can be read from these replies, and the release stays spent."
        )
    return np.asarray(total[:size].astype(np.int64))
