"""A request for one release, and the only reasons that a hospital gives for refusing it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from protocols.arrays import Floats
from protocols.limits import MAX_MESSAGE_BYTES

Content = dict[str, NDArray[Any]]


class Refusal(IntEnum):
    """Each depends on public facts only. The codes are clear of Flower's own."""

    UNKNOWN_STUDY = 101
    NOT_PLANNED = 102
    MALFORMED = 103
    SPENT = 104
    OUT_OF_ORDER = 105
    FAILED = 106
    WRONG_HOSPITALS = 107
    OTHER_APPROVAL = 108

    @property
    def meaning(self) -> str:
        return {
            Refusal.UNKNOWN_STUDY: "it has not approved this exact study",
            Refusal.NOT_PLANNED: "the release is not in the plan",
            Refusal.MALFORMED: "the request does not fit the plan",
            Refusal.SPENT: "it has already answered a different request for this release",
            Refusal.OUT_OF_ORDER: "its teachers have not been trained yet",
            Refusal.FAILED: "it failed; its own log says why",
            Refusal.WRONG_HOSPITALS: "the request names too few hospitals, or leaves this one out",
            Refusal.OTHER_APPROVAL: "the request was made for an earlier approval or training",
        }[self]


class RefusedError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.meaning)
        self.refusal = refusal


@dataclass(frozen=True)
class Request:
    """`study` is a fingerprint and `release` a place in its plan. The content is arrays only.

    The hospitals that take part are all on the roster but those at the places in `absent`. `quoted`
    joins what they require it to quote, so that its hash, and with it every mask, covers that too.
    """

    study: bytes
    release: int
    content: Content = field(default_factory=dict)
    absent: tuple[int, ...] = ()
    quoted: bytes = b""

    def to_bytes(self) -> bytes:
        header = {
            "study": np.frombuffer(self.study, np.uint8),
            "release": np.array([self.release]),
            "absent": np.array(self.absent, np.int64),
        }
        if self.quoted:
            header["quoted"] = np.frombuffer(self.quoted, np.uint8)
        return save({k: np.asarray(v, order="C") for k, v in (self.content | header).items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if len(data) > MAX_MESSAGE_BYTES:
            raise RefusedError(Refusal.MALFORMED)
        try:
            content = load(data)
            release, absent = (
                content.pop(name).astype(np.int64, casting="safe").ravel()
                for name in ("release", "absent")
            )
            study, quoted = content.pop("study"), content.pop("quoted", np.zeros(0, np.uint8))
            places = tuple(absent.tolist())
            return cls(study.tobytes(), release.item(), content, places, quoted.tobytes())
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise RefusedError(Refusal.MALFORMED) from None

    def floats(self, name: str, *shape: int | range) -> Floats:
        """An array of finite numbers with the given size, or range of sizes, on each axis."""
        values = self.content.get(name)
        if (
            values is None
            or values.dtype != np.float32
            or values.ndim != len(shape)
            or any(
                size not in (allowed if isinstance(allowed, range) else [allowed])
                for size, allowed in zip(values.shape, shape, strict=True)
            )
            or not np.isfinite(values).all()
        ):
            raise RefusedError(Refusal.MALFORMED)
        return values

    def optional_floats(self, name: str, *shape: int | range) -> Floats | None:
        return self.floats(name, *shape) if name in self.content else None

    def section(self, name: str) -> Content:
        return section(self.content, name)


class Asked:
    """The base of a dataclass whose fields are what a step is asked with."""

    def content(self) -> Content:
        """Return the fields in float32, less any that is None. A model's weights go as they are."""
        content: Content = {}
        for name, own in vars(self).items():
            if isinstance(own, dict):
                content |= nested(name, own)
            elif own is not None:
                content[name] = np.asarray(own, np.float32)
        return content


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def nested(name: str, arrays: Mapping[str, NDArray[Any]]) -> Content:
    """Arrays under a common name, from which `section` recovers them."""
    return {f"{name}/{key}": values for key, values in arrays.items()}


def section(arrays: Mapping[str, NDArray[Any]], name: str) -> Content:
    return {k.removeprefix(f"{name}/"): v for k, v in arrays.items() if k.startswith(f"{name}/")}
