"""The pretrained networks that a study may name, and where their weights are found.

Only `fetch` starts a download, and only the drafting of a study calls it.
"""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from protocols.errors import InputError

SMALLEST_INPUT = 32
WEIGHTS_FILE = "model.safetensors"
INSTALL = "Pretrained networks need an optional extra: pip install 'fedpate[pretrained]'"


@dataclass(frozen=True)
class Pretrained:
    """A network with `width` outputs, whose weights are at a `revision` on the Hugging Face hub."""

    name: str
    repository: str
    revision: str
    width: int
    file: str = WEIGHTS_FILE

    @property
    def variable(self) -> str:
        """The environment variable that names a folder of weights to use instead."""
        return f"FEDPATE_{self.name.upper()}"

    def fetch(self) -> str:
        """Download the weights unless they are on this machine, and return their SHA-256."""
        return hashlib.sha256(self._path(download=True).read_bytes()).hexdigest()

    def read(self, pin: str | None = None) -> bytes:
        """Return the weights from this machine, if their SHA-256 is `pin`."""
        path = self._path(download=False)
        content = path.read_bytes()
        if pin and hashlib.sha256(content).hexdigest() != pin:
            raise InputError(
                f"{path} is not the {self.name} that the study was made with, whose SHA-256 is "
                f"{pin}. Get that file from the coordinator, and name its folder in {self.variable}."
            )
        return content

    def _path(self, *, download: bool) -> Path:
        if folder := os.environ.get(self.variable):
            if not (path := Path(folder) / self.file).is_file():
                raise InputError(
                    f"{folder} has no {self.file}. Copy it there from {self.repository}."
                )
            return path
        try:
            from huggingface_hub import hf_hub_download

            return Path(
                hf_hub_download(
                    self.repository,
                    self.file,
                    revision=self.revision,
                    local_files_only=not download,
                )
            )
        except ImportError as error:
            raise InputError(INSTALL) from error
        except OSError as error:
            tried = ", and could not be downloaded" if download else ""
            raise InputError(
                f"The weights of {self.name} are not on this machine{tried}. "
                f"Run `hf download {self.repository} "
                f"{self.file} --revision {self.revision}`, or put that file in a folder and name "
                f"the folder in {self.variable}."
            ) from error


PRETRAINED = {
    each.name: each
    for each in (
        Pretrained(
            "densenet121",
            "timm/densenet121.tv_in1k",
            "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
            1024,
        ),
        Pretrained(
            "resnet18", "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf", 512
        ),
        Pretrained(
            "convnext_tiny",
            "timm/convnext_tiny.fb_in22k",
            "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
            768,
        ),
        Pretrained(
            "dinov2_small", "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", 384
        ),
    )
}


_MINILM = Pretrained(
    "minilm",
    "sentence-transformers/all-MiniLM-L6-v2",
    "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    384,
)
TEXT_ENCODERS = {_MINILM.name: (_MINILM, replace(_MINILM, file="vocab.txt"))}
"""The weights and the vocabulary of each network that reads text."""
