"""Who takes part in a deployed study: each hospital's public card, and the coordinator's address."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import tomlkit
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from protocols.errors import InputError
from protocols.study.settings import validated
from protocols.study.study import Hospital, Study
from protocols.toml import read_toml

NODE_CURVE = ec.SECP256R1()
LONGEST_NAME = 60


def card_text(card: Hospital) -> str:
    heading = f"# A hospital's public card. Fingerprint: {card_fingerprint(card)}\n"
    return heading + tomlkit.dumps(card.model_dump())


def read_card(path: Path) -> Hospital:
    return validated(Hospital, read_toml(path), str(path))


def card_fingerprint(card: Hospital) -> str:
    """Of the name, the declared size and both keys."""
    return spoken(hashlib.sha256(card.model_dump_json().encode()).digest())


def roster_code(cards: Iterable[Hospital]) -> str:
    """Of every card, in any order. It is longer, since a coordinator could forge both of two rosters."""
    listed = "\n".join(sorted(card.model_dump_json() for card in cards))
    return spoken(hashlib.sha256(listed.encode()).digest(), bits=192)


def spoken(digest: bytes, bits: int = 128) -> str:
    """The start of a hash, in groups that people can read to each other."""
    return digest[: bits // 8].hex("-", 2)


def node_key_text(key: ec.EllipticCurvePublicKey) -> str:
    point = serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
    return key.public_bytes(*point).hex()


def node_key(card: Hospital) -> ec.EllipticCurvePublicKey:
    try:
        if re.fullmatch("[0-9a-f]{66}", text := card.node_key or ""):
            return ec.EllipticCurvePublicKey.from_encoded_point(NODE_CURVE, bytes.fromhex(text))
    except ValueError:
        pass
    raise InputError(f"{card.name!r} has no valid node key. Use the card from `fedpate site init`.")


def check_name(name: str) -> None:
    """A name is shown on other people's screens, where a control character could hide a line."""
    if not (name.isprintable() and 0 < len(name.strip()) == len(name) <= LONGEST_NAME):
        raise InputError(f"The name {name!r} must be 1 to {LONGEST_NAME} printable characters.")


def host_and_port(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([A-Za-z0-9][A-Za-z0-9.-]*)|\[([0-9A-Fa-f:]+)\]):([0-9]+)", address)
    if not (match and 0 < int(match[3]) < 2**16):
        raise InputError(f"{address!r} must be HOST:PORT, such as fedpate.example.org:8443.")
    return match[1] or match[2], int(match[3])


def party_problems(study: Study) -> list[str]:
    """Why the study's parties could not connect."""
    if study.coordinator is None:
        return [
            "This is a simulation's study: it names no coordinator. Draft a real one from it "
            "with `fedpate study init --from`."
        ]
    found = []
    for card in study.hospitals:
        try:
            check_name(card.name)
            node_key(card)
        except InputError as error:
            found.append(str(error))
    try:
        host_and_port(study.coordinator.address)
        check_name(study.coordinator.name or "unnamed")
    except InputError as error:
        found.append(str(error))
    return found


def private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
