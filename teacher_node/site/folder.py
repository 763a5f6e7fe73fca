"""A hospital's folder. Only its owner can open it, and only card.toml ever leaves it."""

import hashlib
import logging
import os
from contextlib import AbstractContextManager, closing
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from protocols.disk.atomic import new_folder, replacing, write_private
from protocols.disk.database import stored_format
from protocols.disk.storage import StorageError, check_local_disk, sole_process, storage_errors
from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.privacy.secure_sum import public_key
from protocols.study.cards import NODE_CURVE, card_text, check_name, node_key_text, private_pem
from protocols.study.study import Hospital
from teacher_node.kernel.ledger import Ledger, without_mirror
from teacher_node.site.config import CONFIG, SiteConfig

log = logging.getLogger(__name__)

CARD, LEDGER = "card.toml", "ledger.db"
SUM_KEY, NODE_KEY, PATIENT_KEY = "sum.key", "node.key", "patients.key"
#: What release 0.2 wrote as `mirror` by default. It now stands for `state_folder`.
BESIDE = Path("..")


def state_folder() -> Path:
    """Where this user's mirrors are kept by default, as the XDG base directories have it."""
    named = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (named if named.is_absolute() else Path.home() / ".local/state") / "fedpate"


class Site:
    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, SiteConfig.read(folder)

    @classmethod
    def create(cls, folder: Path, config: SiteConfig) -> Self:
        """New keys, an empty ledger and a card."""
        check_name(config.name)
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise InputError(
                f"{folder} is not empty; nothing was changed. A hospital keeps one folder for "
                f"good, because its ledger is there. To change a setting, edit {folder / CONFIG}."
            )
        check_local_disk(folder)
        config = config.model_copy(update={"mirror": (config.mirror or state_folder()).resolve()})
        if config.mirror and config.mirror.is_relative_to(folder.resolve()):
            raise InputError(f"The mirror must be outside {folder}, or a backup would hold it too.")
        with new_folder(folder) as draft:
            draft.chmod(0o700)
            write_private(draft / CONFIG, config.first_text().encode())
            write_private(draft / SUM_KEY, X25519PrivateKey.generate().private_bytes_raw())
            write_private(draft / NODE_KEY, private_pem(ec.generate_private_key(NODE_CURVE)))
            write_private(draft / PATIENT_KEY, Entropy.from_system().key)
            Ledger(draft / LEDGER).close()
            cls(draft).write_card()
            cls(draft).mirrored([]).close()
        return cls(folder)

    @cached_property
    def sum_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self._key(SUM_KEY, size=32))

    @cached_property
    def node_key(self) -> ec.EllipticCurvePrivateKey:
        try:
            key = serialization.load_pem_private_key(self._key(NODE_KEY), None)
        except InputError:
            raise
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise self._damaged(NODE_KEY)
        return key

    @cached_property
    def secret(self) -> Entropy:
        """Keys the hashes that deal patients to teachers and name them in the ledger."""
        return Entropy(self._key(PATIENT_KEY, size=32))

    @property
    def card(self) -> Hospital:
        check_name(self.config.name)
        return Hospital(
            name=self.config.name,
            patients=self.config.patients,
            key=public_key(self.sum_key),
            node_key=node_key_text(self.node_key.public_key()),
        )

    def write_card(self) -> None:
        with replacing(self.folder / CARD) as draft:
            draft.write_text(card_text(self.card), "utf-8")

    @property
    def mirror(self) -> Path:
        """The ledger's second copy. Its name follows the hospital's key, and not its folder."""
        chosen = self.config.mirror
        folder = state_folder() if chosen in (None, BESIDE) else self.folder / chosen
        return folder.resolve() / f"mirror-{self._identity}.db"

    def ledger(self, *, scratch: bool = False) -> closing[Ledger]:
        """The ledger, up to date. With `scratch` it is a copy, and nothing here is written."""
        path, mirror, found = self.ledger_file(), self.mirror, self.mirrors()
        if not found and stored_format(path) == 1:
            log.warning("Release 0.1 kept no mirror, so %s is taken to be the latest.", path)
        elif not found:
            raise StorageError(
                f"The ledger's mirror {mirror} is missing or empty, so nothing shows whether "
                "patients have spent more than the ledger says. If the mirror is on another "
                f"machine or belongs to another user, move it there, or name its folder as `mirror` "
                f"in {self.folder / CONFIG}. {without_mirror(path, mirror)}"
            )
        if scratch:
            return closing(Ledger(path, mirrors=found, scratch=True))
        return closing(self.mirrored(found))

    def study_folder(self, study_id: str) -> Path:
        return self.folder / "studies" / study_id

    def sole_process(self) -> AbstractContextManager[None]:
        return sole_process(
            self.folder,
            otherwise=f"`fedpate site run` is already running on {self.folder}. Stop it first.",
        )

    @property
    def _identity(self) -> str:
        return hashlib.sha256((self.folder / PATIENT_KEY).read_bytes()).hexdigest()[:8]

    def mirrors(self) -> list[Path]:
        """Release 0.2 made a mirror for each name that the folder had, by default beside it."""
        earlier = (self.folder / (self.config.mirror or BESIDE)).resolve()
        found = [*sorted(earlier.glob(f"*.mirror-{self._identity}.db")), self.mirror]
        with storage_errors(self.mirror):
            return [each for each in found if each.exists() and each.stat().st_size]

    def mirrored(self, found: list[Path]) -> Ledger:
        """Open the ledger with its mirror, which takes over what any others that were `found` hold."""
        path, mirror = self.ledger_file(), self.mirror
        for each in (path, mirror):
            check_local_disk(each)
        try:
            mirror.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if mirror not in found:  # Until it is whole, it would vouch for a ledger in error.
                with replacing(mirror) as draft:
                    Ledger(path, mirrors=[draft, *found]).close()
        except OSError as error:
            raise StorageError(
                f"The ledger's mirror cannot be kept in {mirror.parent}: {error.strerror}. Put that "
                f"right, or name another folder as `mirror` in {self.folder / CONFIG}."
            ) from error
        if earlier := [each for each in found if each != mirror]:
            Ledger(path, mirrors=[mirror, *earlier]).close()
            for each in earlier:
                each.unlink()
            log.warning("The ledger's mirror has moved to %s.", mirror)
        return Ledger(path, mirrors=[mirror])

    def ledger_file(self) -> Path:
        path = self.folder / LEDGER
        if not (path.exists() and path.stat().st_size):
            found = self.mirrors()
            latest = f"its mirror, {found[-1]}," if found else "the latest backup of it"
            raise InputError(
                f"{path} is missing or empty. A new ledger would forget what patients have spent, "
                f"so none is made. Copy {latest} in its place."
            )
        return path

    def _key(self, name: str, size: int | None = None) -> bytes:
        path = self.folder / name
        if path.stat().st_mode & 0o077:
            raise InputError(f"Other users can open {path}. Run: chmod 600 {path}")
        if len(content := path.read_bytes()) != (size or len(content)):
            raise self._damaged(name)
        return content

    def _damaged(self, name: str) -> InputError:
        return InputError(f"{self.folder / name} is damaged. Put it back from a backup.")
