"""Tables of code that only some studies or files need, so that the others never import it."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TypeVar

Entry = TypeVar("Entry")


class Catalogue(Mapping[str, Entry]):
    """Maps a name that a study or a file states to code, which is imported when it is looked up.

    A hospital looks up only what public facts name, and never what a record holds. So an import
    cannot make the moment of a reply tell of a patient.

    Example:
        >>> readers = Catalogue({".json": "json:loads", ".toml": "tomllib:loads"})
        >>> ".toml" in readers, readers[".json"]("[1]")
        (True, [1])
    """

    def __init__(self, paths: Mapping[str, str]) -> None:
        self._paths = paths

    def __getitem__(self, name: str) -> Entry:
        entry: Entry = resolve_name(self._paths[name])
        return entry

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)
