"""Reading the TOML files that people edit."""

import re
import tomllib
from pathlib import Path
from typing import Any

from protocols.errors import InputError


def read_toml(path: Path, what: str = "TOML") -> dict[str, Any]:
    """An error quotes the line at fault, so that a character which cannot be seen shows."""
    try:
        return tomllib.loads(text := path.read_text("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        message = f"{path} cannot be read as {what}: {error}"
        if place:
            line = text.split("\n")[int(place[1]) - 1][:80]
            message += f": {line!r}"
            if "\xa0" in line:
                message += ". Replace the no-break space with a plain one"
        raise InputError(f"{message}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as {what}: {error}") from None
