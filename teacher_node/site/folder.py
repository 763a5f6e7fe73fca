"""A hospital's folder. Only its owner can open it, and only card.toml ever leaves it."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from protocols.disk.atomic import new_folder, replacing
from protocols.disk.locks import sole_process
from protocols.disk.private_files import write_private
from protocols.disk.storage import StorageError, check_local_disk, storage_errors
from protocols.errors import InputError
from protocols.privacy.noise import Entropy
from protocols.privacy.secure_sum import public_key
from protocols.study.cards import NODE_CURVE, card_text, check_name, node_key_text
from protocols.study.settings import validated
from protocols.study.study import Hospital
from protocols.toml import read_toml
from protocols.transport.certificates import private_pem
from teacher_node.kernel.ledger import Ledger, copy_ledger
from teacher_node.site.config import CONFIG, SiteConfig

CARD, LEDGER = "card.toml", "ledger.db"
SUM_KEY, NODE_KEY, PATIENT_KEY = "sum.key", "node.key", "patients.key"


class Site:
    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG).exists():
            raise InputError(
                f"{folder} is not a hospital's folder. Name it with --folder, or make one with "
                "`fedpate site init`."
            )
        self.folder = folder
        self.config = validated(SiteConfig, read_toml(folder / CONFIG), str(folder / CONFIG))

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
        with new_folder(folder) as draft:
            draft.chmod(0o700)
            write_private(draft / CONFIG, config.first_text().encode())
            write_private(draft / SUM_KEY, X25519PrivateKey.generate().private_bytes_raw())
            write_private(draft / NODE_KEY, private_pem(ec.generate_private_key(NODE_CURVE)))
            write_private(draft / PATIENT_KEY, Entropy.from_system().key)
            Ledger(draft / LEDGER).close()
            cls(draft).write_card()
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
        """The ledger's second copy. It is outside the folder, so restoring that leaves it be."""
        folder = self.folder.resolve()
        owner = hashlib.sha256((folder / PATIENT_KEY).read_bytes()).hexdigest()[:8]
        return (folder / self.config.mirror).resolve() / f"{folder.name}.mirror-{owner}.db"

    def ledger(self) -> closing[Ledger]:
        path, mirror = self._ledger_file(), self.mirror
        for each in (path, mirror):
            check_local_disk(each)
        with storage_errors(path):
            path.touch()
        try:
            mirror.touch(0o600)
        except OSError as error:
            raise StorageError(
                f"The ledger's mirror cannot be kept in {mirror.parent}: {error.strerror}. Put that "
                f"right, or name another folder as `mirror` in {self.folder / CONFIG}."
            ) from error
        return closing(Ledger(path, mirror=mirror))

    @contextmanager
    def ledger_copy(self) -> Iterator[Ledger]:
        """The ledger as it is now, to read without writing to the hospital's disks."""
        with tempfile.TemporaryDirectory(prefix="fedpate-") as scratch:
            path, mirror = Path(scratch) / LEDGER, Path(scratch) / "mirror"
            copy_ledger(self._ledger_file(), path)
            if self.mirror.exists():
                copy_ledger(self.mirror, mirror)
            with closing(Ledger(path, mirror=mirror)) as ledger:
                yield ledger

    def study_folder(self, study_id: str) -> Path:
        return self.folder / "studies" / study_id

    def sole_process(self) -> AbstractContextManager[None]:
        return sole_process(
            self.folder,
            otherwise=f"`fedpate site run` is already running on {self.folder}. Stop it first.",
        )

    def _ledger_file(self) -> Path:
        path = self.folder / LEDGER
        if not (path.exists() and path.stat().st_size):
            remedy = (
                f"Copy its mirror, {self.mirror}," if self.mirror.exists() else "Put the latest"
            )
            raise InputError(
                f"{path} is missing or empty. A new ledger would forget what patients have spent, "
                f"so none is made. {remedy} in its place."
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
