"""How many lines fedpate has: in all, in a hospital's running process, and in the kernel.

The hospital is a real `fedpate site run` on loopback. Its modules are listed when it has answered
the last release of a default study, before it is sent the results.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

import fedpate
from benchmarks.loopback import Loopback, command
from benchmarks.manual import add_write_option, publish
from tests.cohorts import patients, pool

ROOT = Path(fedpate.__file__).parents[1]
PACKAGES = (
    "fedpate",
    "simulations",
    "aggregator",
    "teacher_node",
    "student",
    "learners",
    "protocols",
)
KERNEL = "teacher_node/kernel/*.py", "protocols/privacy/*.py"
#: Release 0.2 had no kernel. These are the files in which a fault could break its guarantee.
KERNEL_OF_0_2 = (
    *(f"teacher_node/{name}.py" for name in ("responder", "ledger", "budget", "pacing", "policy")),
    *(f"teacher_node/{name}.py" for name in ("cohort", "work", "counting", "methods/*")),
    *("learners/teachers/graded.py", "learners/teachers/networks.py", "protocols/privacy/*.py"),
)
#: `fedpate`, writing down the files of its modules as it begins to serve, and after each answer.
WATCHED = """
import json, logging, sys
from pathlib import Path
from fedpate.cli.main import main

def note(record, listing=Path(sys.argv.pop(1))):
    if "Serving study" in record.getMessage() or "answered release" in record.getMessage():
        files = [vars(each).get("__file__") for each in list(sys.modules.values())]
        with listing.open("a") as lines:
            print(json.dumps(files), file=lines)
    return True

logging.getLogger("teacher_node.site.serving").addFilter(note)
main()
"""


def lines(files: Iterable[Path]) -> int:
    return sum(len(each.read_bytes().splitlines()) for each in files)


def matching(patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in ROOT.glob(pattern)}


def loaded_by_a_hospital(folder: Path) -> tuple[set[Path], set[Path]]:
    """Return the files of a hospital's modules before its first request, and after its last."""
    with Loopback(folder, {"A": patients(2000)}, pool(), "--epsilon=8") as parties:
        parties.draft("--label=died", "--patient=patient", "--pool-shareable")
        parties.approve()
        parties.program = [sys.executable, "-c", WATCHED, str(listing := folder / "modules.json")]
        parties.start("A")
        command("aggregate", parties.study, "--out", parties.out)
        parties.finish()
    first, *_, last = (
        {Path(each) for each in json.loads(line) if each}
        for line in listing.read_text().splitlines()
    )
    return first, last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", action="store_true", help="List the files that are loaded.")
    add_write_option(parser)
    options = parser.parse_args()
    source = matching(f"{name}/**/*.py" for name in PACKAGES)
    with tempfile.TemporaryDirectory() as name:
        loaded = source & loaded_by_a_hospital(Path(name))[1]
    kernel = matching(KERNEL if (ROOT / "teacher_node/kernel").is_dir() else KERNEL_OF_0_2)
    parts = {f"`{name}`": matching([f"{name}/**/*.py"]) for name in PACKAGES}
    parts |= {"All": source, "Of those, the kernel": kernel}
    parts["Of those, the handlers"] = matching(["teacher_node/handlers/*.py"])
    rows = [(name, f"{lines(own):,}", f"{lines(own & loaded):,}") for name, own in parts.items()]
    table = pd.DataFrame(rows, columns=["Lines", "Source", "Loaded"])
    publish(table, "architecture.md", "size", write=options.write)
    if options.files:
        for path in sorted(loaded):
            print(f"{lines([path]):>5} {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
