"""Approved studies: the hospital's own copies, held to what its ledger pinned."""

import json
import shlex
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from protocols.disk.atomic import write_private
from protocols.errors import InputError
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study.results import PRIVACY, REPORT
from protocols.study.study import Study
from protocols.study.study_file import StudySummary, read_study, read_summary
from protocols.toml import read_toml
from teacher_node.kernel.ledger import Approval, Ledger
from teacher_node.site.dataset import Dataset
from teacher_node.site.folder import Site

STUDY, DATASET, CLOSED = "study.toml", "dataset.json", "closed"


@dataclass(frozen=True)
class Approved:
    approval: Approval
    folder: Path

    @property
    def state(self) -> str:
        if self.approval.refunded:
            return "refunded"
        if not (self.folder / DATASET).exists():  # The folder is from a backup, older than it.
            return "missing"
        return self.closed or "open"

    @property
    def closed(self) -> str | None:
        """Whether the study is "finished" or "withdrawn" here, if it is either."""
        if self.approval.withdrawn:
            return "withdrawn"
        return (self.folder / CLOSED).read_text() if (self.folder / CLOSED).exists() else None

    @property
    def results(self) -> Path:
        """The folder for the student and the report."""
        return self.folder / "results"

    @property
    def displaced(self) -> bool:
        """Whether the study needs to be shown its files again."""
        return self.state == "missing" or (
            self.state != "refunded" and bool(self.dataset().missing())
        )

    def finish(self) -> None:
        write_private(self.folder / CLOSED, b"finished")

    def study(self) -> Study:
        """The hospital's copy, if it is unchanged and this release can run it."""
        if self.state == "missing":
            raise InputError(
                f"The ledger holds study {self.approval.id}, but {self.folder} is missing. Give the "
                "same study and records to `fedpate site approve`, which then charges nothing."
            )
        study = read_study(self.folder / STUDY)
        self._check_unchanged(study.fingerprint, self.folder / STUDY)
        return study

    def summary(self, path: Path | None = None) -> StudySummary:
        """The hospital's copy, or the one at `path`, in whichever format it was approved."""
        summary = read_summary(path := path or self.folder / STUDY)
        self._check_unchanged(summary.fingerprint, path)
        return summary

    def _check_unchanged(self, fingerprint: bytes, path: Path) -> None:
        if fingerprint != self.approval.fingerprint:
            raise InputError(
                f"{path} has changed since it was approved. A changed study or roster is a new "
                "study: have it drafted again, and approve that."
            )

    def dataset(self) -> Dataset:
        try:
            return Dataset.model_validate_json((self.folder / DATASET).read_bytes())
        except ValueError:
            raise InputError(f"{self.folder / DATASET} is damaged. Put it back.") from None

    def records(self, study: Study) -> Records:
        """The approved records. Changed files are refused unparsed, so no error quotes them."""
        dataset = self.dataset()
        if missing := dataset.missing():
            raise InputError(
                f"{missing[0]} has moved since the study was approved. Put it back, or give its new "
                f"place with `fedpate site approve {self.folder / STUDY} RECORDS`, which charges "
                "nothing for unchanged records."
            )
        if self.approval.data.startswith(dataset.files_hash()):
            records = dataset.load(study, Observer())
            if dataset.pin(records) == self.approval.data:
                return records
        raise InputError(
            f"{dataset.records}, or a file read with it, has changed since the study was "
            "approved. A study runs on one dataset: put back the approved files."
        )


def approved_studies(site: Site, ledger: Ledger) -> list[Approved]:
    """Oldest first."""
    return [Approved(each, site.study_folder(each.id)) for each in ledger.approvals()]


def find_approved(site: Site, ledger: Ledger, named: str) -> Approved:
    """By a study's file, which must be as it was approved, or by the start of its id."""
    path = Path(named) if Path(named).is_file() else None
    start = str(read_toml(path).get("id")) if path else named
    found = [each for each in approved_studies(site, ledger) if each.approval.id.startswith(start)]
    if len(found) != 1:
        raise InputError(
            f"{named} is not one study that this hospital has approved. `fedpate site ledger` "
            "lists those, and `fedpate site approve` adds one."
        )
    if path:
        found[0].summary(path)
    return found[0]


def where_results_are(site: Site, approved: Approved) -> str:
    command = "fedpate", "site", "score", approved.approval.id[:8], "--folder", str(site.folder)
    return (
        f"The student and the report are in {approved.results}. To score it on this hospital's "
        f"patients, which sends nothing: {shlex.join(command)}"
    )


def found_faulty(site: Site, approved: Approved) -> str | None:
    """Return a warning if the results name this hospital as faulty. It quotes none of their text."""
    name = site.config.name
    try:
        releases = json.loads((approved.results / PRIVACY).read_bytes())["participation"]
        if not any(name in each.get("faulty", ()) for each in releases):
            return None
        missed = sum(name not in each["hospitals"] for each in releases)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # A coordinator wrote it.
        return None
    return (
        "The coordinator found this hospital's replies faulty, or at odds with the other hospitals'. "
        f"It was left out of {missed} of the {len(releases)} releases, and its patients stay charged. "
        f"The notes in {approved.results / REPORT} say why. Check how the outcome is coded here, and "
        "in what unit, before you use the student or join another study."
    )


def withdraw(site: Site, named: str) -> bool:
    """Answer no more of a study. Returns whether it was refunded, as one that sent nothing is."""
    with site.sole_process(), site.ledger() as ledger:
        approved = find_approved(site, ledger, named)
        begun = ledger.releases(approved.approval.id)
        over = "refunded" if approved.approval.refunded else approved.closed
        if over and (begun or over != "finished"):
            raise InputError(f"Study {approved.approval.id} is {over} already.")
        if begun:
            ledger.withdraw(approved.approval.id)
            return False
        ledger.refund(approved.approval.id)
        return True


def recover(site: Site) -> None:
    """Go on from a ledger whose mirror is lost, and which may be out of date.

    Its studies may have sent more than it says, so each is withdrawn and none is refunded.
    """
    with site.sole_process():
        with closing(Ledger(site.ledger_file())) as ledger:
            for each in approved_studies(site, ledger):
                if each.closed != "finished":
                    ledger.withdraw(each.approval.id)
        site.mirrored([]).close()
