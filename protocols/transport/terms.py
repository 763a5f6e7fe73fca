"""What the front and the hospitals' nodes agree on, beyond Flower's Fleet API."""

import re
import ssl
from enum import IntEnum
from importlib.metadata import version

from protocols.errors import InputError

#: What Flower adds to the bytes of a request or a reply, with room to spare.
ENVELOPE_BYTES = 8192
#: Where the front keeps large contents. A ticket follows.
CONTENT_PATH = "/v1/fedpate/content/"
HEARTBEAT_SECONDS = 5.0

#: The front holds an empty poll this long, unless a request arrives for the hospital.
HOLD_SECONDS = 10.0

#: The longest that a node waits before it tries to connect again.
MAX_DELAY = 15.0

VERSION_HEADER = "fedpate-version"
STUDY_HEADER = "fedpate-study"
#: The nonce of the hospital's approval, in hex, for the coordinator to quote in its requests.
NONCE_HEADER = "fedpate-nonce"


class Verdict(IntEnum):
    """The front's own answers, as HTTP statuses that the Fleet API does not use."""

    FINISHED = 410
    NOT_ON_ROSTER = 421
    OTHER_STUDY = 423
    VERSION_MISMATCH = 426


def own_version() -> str:
    """The releases that all parties must share. Patch releases may differ."""
    return " ".join(
        f"{name}/{'.'.join(version(name).split('.')[:2])}" for name in ("fedpate", "flwr")
    )


def printable_version(claimed: str) -> str:
    """A peer's version, fit for a log."""
    return claimed if re.fullmatch(r"[\w./ ]{1,60}", claimed, re.ASCII) else "other software"


def client_context(authority: str | None) -> ssl.SSLContext:
    """Trust only the PEM certificates in `authority`; with None, those that the system trusts.

    Any of them can end a chain. Python's own flags changed in 3.13, so these replace them.
    """
    try:
        context = ssl.create_default_context(cadata=authority)
    except (ssl.SSLError, TypeError) as error:
        raise InputError("The certificate authority is not a PEM certificate.") from error
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
