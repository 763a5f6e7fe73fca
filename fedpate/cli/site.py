"""`fedpate site`: a hospital's side."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fedpate.cli.options import AsJson, Fields, named, source_fields, takes
from fedpate.cli.service import Device, HealthPort, checked_device, service, stay_offline
from fedpate.cli.terminal import Terminal, say
from protocols.errors import InputError
from protocols.limits import check_deployable

if TYPE_CHECKING:
    from teacher_node.site.approved import Approved
    from teacher_node.site.review import Review

HOME = Path("site")
Folder = Annotated[
    Path,
    Option(metavar="DIR", envvar="FEDPATE_SITE", help="The hospital's keys, settings and ledger."),
]
StudyFile = Annotated[Path, Argument(metavar="study.toml", help="From the coordinator.")]
ApprovedStudy = Annotated[str, Argument(help="An approved study's file or id.")]
RecordFile = Annotated[Path, Argument(metavar="RECORDS", help="This hospital's labelled records.")]


def policy_fields() -> Fields:
    from teacher_node.site.config import SiteConfig

    return SiteConfig.model_fields


@takes(
    policy_fields,
    without=("confirm",),
    name="The hospital's name, as the others will see it.",
    mirror="For the ledger's second copy. Default: ~/.local/state/fedpate.",
)
def init(*, folder: Folder = HOME, **options: Any) -> None:
    """Make this hospital's keys, ledger and public card. The card goes to the coordinator."""
    from protocols.study.settings import validated
    from protocols.study.study import declared_size
    from teacher_node.site.config import SiteConfig
    from teacher_node.site.folder import Site

    check_deployable()
    config = validated(SiteConfig, {name: own for name, own in options.items() if own is not None})
    Site.create(folder, config.model_copy(update={"patients": declared_size(config.patients)}))
    card(folder=folder)


def card(*, folder: Folder = HOME) -> None:
    """Write the card from site.toml, and show its fingerprint."""
    from protocols.study.cards import card_fingerprint
    from teacher_node.site.folder import CARD, Site

    site = Site(folder)
    site.write_card()
    say(
        f"{site.card.name}, about {site.card.patients:,} patients. Send {folder / CARD} to the "
        f"coordinator. Its fingerprint is:\n{card_fingerprint(site.card)}"
    )


@takes(source_fields)
def check(
    study: StudyFile,
    records: RecordFile,
    *,
    device: Device = "auto",
    folder: Folder = HOME,
    **options: Any,
) -> None:
    """List every problem with a study and these records. Nothing is sent or charged."""
    _review(folder, study, records, device, options, terminal := Terminal())
    fits = "can take part, but read the warnings above" if terminal.notices else "fits the study"
    say(f"{records} {fits}. The study fits this hospital's policy and budget.")


@takes(source_fields)
def approve(
    study: StudyFile,
    records: RecordFile,
    *,
    device: Device = "auto",
    yes: Annotated[
        bool, Option("--yes", help="Do not ask. You have compared the roster's code.")
    ] = False,
    folder: Folder = HOME,
    **options: Any,
) -> None:
    """Show what will leave and its privacy cost, and ask to approve. That pins the records."""
    from teacher_node.site.screens import approval_screen

    review = _review(folder, study, records, device, options, Terminal())
    if not review.spending:
        review.approve()
        say(
            f"The study was approved on these records. It now reads {records}; nothing was charged."
        )
        return
    print(approval_screen(review), flush=True)
    if not (yes or _confirmed("Have all given the same code, and do you approve?")):
        raise InputError("Not approved, and nothing was charged. Answer yes, or pass --yes.")
    review.approve()
    say("Approved. Take part with `fedpate site run`.")


def run(
    study: Annotated[
        str | None, Argument(help="An approved study's file or id. Default: every open one.")
    ] = None,
    *,
    patience: Annotated[
        float,
        Option(min=0, metavar="SECONDS", help="How long to wait for a coordinator that is away."),
    ] = 7 * 24 * 3600,
    device: Device = "auto",
    health_port: HealthPort = None,
    folder: Folder = HOME,
) -> None:
    """Take part in approved studies. It connects out, and answers until they are over."""
    with service():
        from teacher_node.site.folder import Site
        from teacher_node.site.serving import serve

        serve(
            Site(folder),
            study,
            take_results=_take_results,
            device=checked_device(device),
            health_port=health_port,
            patience=patience,
        )


def ledger(*, as_json: AsJson = False, folder: Folder = HOME) -> None:
    """Show the privacy budget that was spent, and what was sent."""
    from teacher_node.site.folder import Site
    from teacher_node.site.screens import ledger_record, ledger_screen

    record = ledger_record(Site(folder))
    print(json.dumps(record, indent=1) if as_json else ledger_screen(record))


def receive(
    study: ApprovedStudy,
    run: Annotated[Path, Argument(metavar="RUN", help="A copy of the coordinator's run folder.")],
    *,
    folder: Folder = HOME,
) -> None:
    """Check and keep a study's results. Use it if this hospital was away when they were sent."""
    from fedpate.received import take_results
    from protocols.study.results import pack_results
    from teacher_node.site.approved import find_approved, found_faulty, where_results_are
    from teacher_node.site.folder import Site

    with (site := Site(folder)).ledger() as opened:
        approved = find_approved(site, opened, study)
    take_results(approved, pack_results(run))
    say(where_results_are(site, approved))
    if warning := found_faulty(site, approved):
        Terminal().notice(warning)


@takes(named("groups", "thresholds"))
def score(
    study: ApprovedStudy, *, as_json: AsJson = False, folder: Folder = HOME, **options: Any
) -> None:
    """Score a study's student on this hospital's held-out patients. Nothing is sent."""
    from fedpate.cli.student import show_scores
    from fedpate.received import score_at_home
    from protocols.study.settings import Settings
    from teacher_node.site.approved import find_approved
    from teacher_node.site.folder import Site

    asked = Settings().with_options(**options).method
    with (site := Site(folder)).ledger() as opened:
        approved = find_approved(site, opened, study)
    quality = score_at_home(site, approved, asked.groups, Terminal())
    show_scores(quality, asked.thresholds, as_json=as_json)
    say("These figures are exact, so they are not private. Keep them in the hospital.", error=True)


def withdraw(study: ApprovedStudy, *, folder: Folder = HOME) -> None:
    """Leave a study for good. Its privacy cost is refunded only if it has sent nothing."""
    from teacher_node.site import approved
    from teacher_node.site.folder import Site

    if approved.withdraw(Site(folder), study):
        say("Withdrawn. The study had sent nothing, so its cost is refunded.")
    else:
        say("Withdrawn. The study had begun its releases, so its whole cost stands.")


def recover(
    *,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
    folder: Folder = HOME,
) -> None:
    """Go on without the ledger's mirror, which is lost. Every open study is withdrawn."""
    from teacher_node.site import approved
    from teacher_node.site.folder import Site

    site = Site(folder)
    if site.mirrors():
        raise InputError(
            f"The mirror {site.mirrors()[-1]} is not lost. If it is damaged, remove it."
        )
    say(
        f"Without its mirror, {site.ledger_file()} may lack studies that were approved after it was "
        "backed up. Lower `epsilon` and `delta` in site.toml by the cost of each. The open studies "
        "may have sent more than it says, so they will be withdrawn, with no refund."
    )
    if not (yes or _confirmed("Do you accept this ledger as it is?")):
        raise InputError("Nothing was changed. Answer yes, or pass --yes.")
    approved.recover(site)
    say(f"The new mirror is {site.mirror}. `fedpate site ledger` shows what is on record.")


def _take_results(approved: "Approved", message: bytes) -> None:
    """The student's code is loaded only now, and never to answer a request."""
    from fedpate.received import take_results

    take_results(approved, message)


def _review(
    folder: Path,
    study_file: Path,
    records: Path,
    device: str,
    options: dict[str, Any],
    terminal: Terminal,
) -> "Review":
    from protocols.study.study_file import read_study
    from teacher_node.site.folder import Site

    stay_offline()
    site, study = Site(folder), read_study(study_file)
    from teacher_node.site.review import dataset_of, review

    dataset = dataset_of(site, records, **options)
    chosen = checked_device(device)
    return review(site, study, dataset, device=chosen, observer=terminal)


def _confirmed(question: str) -> bool:
    try:
        return typer.confirm(question, err=True)
    except typer.Abort:
        print(file=sys.stderr)
        return False
