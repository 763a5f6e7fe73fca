"""The coordinator's side: `study init` drafts, `study check` checks, and `aggregate` runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedpate.cli.options import Out, study_fields, takes
from fedpate.cli.service import Device, HealthPort, checked_device, service, stay_offline
from fedpate.cli.terminal import Terminal, say, summarise
from protocols.errors import InputError, raise_problems

if TYPE_CHECKING:
    from protocols.study.study import Study
    from protocols.study.study_file import StudySummary


@takes(
    study_fields,
    without=("test", "site", "engine", "device", "seed", "hospitals"),
    pool="The unlabeled records. Synthetic queries and --validate can do without.",
)
def init(
    cards: Annotated[
        list[Path] | None, Argument(metavar="CARDS...", help="Each hospital's card.toml.")
    ] = None,
    *,
    address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where hospitals will reach the coordinator.")
    ] = None,
    name: Annotated[str | None, Option(help="The coordinator, as hospitals will see it.")] = None,
    basis: Annotated[
        Path | None,
        Option("--from", metavar="FILE", help="A simulation's study.toml, or an earlier study."),
    ] = None,
    without: Annotated[
        list[str] | None, Option(metavar="NAME", help="A hospital to drop from an earlier study.")
    ] = None,
    authority: Annotated[
        str | None,
        Option(
            metavar="CA.pem|system",
            help="Who vouches for the institution's certificate. Default: make our own.",
        ),
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The study's file.")] = Path("study.toml"),
    **options: Any,
) -> None:
    """Draft a study from the hospitals' cards. Give the pool, or a simulation's study.toml."""
    from aggregator.deployment.proposal import Basis, propose
    from aggregator.deployment.state import State
    from protocols.study.cards import read_card
    from protocols.study.study import Coordinator
    from protocols.toml import read_toml
    from protocols.transport.certificates import is_institutional, read_authority

    if out.exists():
        if not (basis and basis.exists() and basis.samefile(out)):
            raise InputError(f"{out} exists. Choose another --out; nothing was changed.")
        if State.beside(out).journal(str(read_toml(out).get("id"))).exists():
            raise InputError(f"The study in {out} has begun. Choose another --out for the new one.")
    earlier = Basis.read(basis) if basis else Basis()
    before = earlier.coordinator or Coordinator(address="")
    if not (address or before.address):
        raise InputError("Say where hospitals will reach the coordinator, with --address.")
    institutional = bool(earlier.coordinator) and is_institutional(before.authority)
    trusted = before.authority if institutional else None
    if authority:
        trusted = None if authority == "system" else read_authority(Path(authority))
    study = propose(
        earlier.settings.with_options(**options),
        earlier.roster([read_card(path) for path in cards or ()], without or ()),
        Coordinator(name=name or before.name, address=address or before.address, authority=trusted),
        own_certificate=not (authority or institutional),
        out=out,
        observer=Terminal(),
    )
    _describe(study)
    if study.method.queries == "synthetic":
        say(f"The ranges and categories under [data.columns] in {out} are public. Confirm them.")
    say(f"Read {out}, and send it to every hospital. Then run `fedpate aggregate`.")


def check(
    path: Annotated[Path, Argument(metavar="study.toml")] = Path("study.toml"),
) -> None:
    """List every problem with a study. If it has none, show its releases and fingerprints."""
    from aggregator.deployment.proposal import load_pool, stale_parts, study_problems
    from protocols.formats import FORMAT
    from protocols.study.study_file import outdated, read_study, read_summary

    stay_offline()
    if (summary := read_summary(path)).format < FORMAT:
        _describe_outdated(summary)
        say(outdated(path, summary.format))
        return
    study, observer = read_study(path), Terminal()
    problems = study_problems(study)
    if study.files.pool and not study.files.pool.exists():
        observer.notice(f"Without the pool {study.files.pool}, an edited setting goes unnoticed.")
    else:
        try:
            problems += stale_parts(study, load_pool(study, observer), path)
        except InputError as error:
            problems.append(str(error))
    raise_problems(problems)
    _describe(study)
    say(f"{path} is sound.")


def _describe(study: "Study") -> None:
    from protocols.study.formatting import aim_text, counted, release_lines, roster_lines

    lines = [
        f"Study {study.id}: {aim_text(study)} from about "
        f"{counted(study.patients, study.unit)} at {counted(len(study.hospitals), 'hospital')}, at "
        f"ε = {study.privacy.epsilon:g}, δ = {study.delta:.3g} for each {study.unit}.",
        *release_lines(study),
        "Fingerprints:",
        *roster_lines(study),
    ]
    print("\n".join(lines))


def _describe_outdated(study: "StudySummary") -> None:
    from collections import Counter

    from protocols.study.cards import card_fingerprint, spoken

    settings = study.settings
    lines = [
        f"Study {study.id}: predict {settings.label!r}, at ε = {settings.privacy.epsilon:g}, "
        f"δ = {settings.privacy.delta or 0:.3g}.",
        "Releases:",
        *(f"  {times} × {what}" for what, times in Counter(study.releases).items()),
        "Fingerprints:",
        *(f"  {card_fingerprint(each)}  {each.name!r}" for each in study.hospitals),
        f"  {spoken(study.fingerprint)}  the study itself",
    ]
    print("\n".join(lines))


def aggregate(
    path: Annotated[Path, Argument(metavar="study.toml", help="What the hospitals approved.")],
    *,
    out: Out,
    listen: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Default: every interface, on the study's port."),
    ] = None,
    certificate: Annotated[
        Path | None, Option(metavar="FILE", help="The institution's PEM certificate chain.")
    ] = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    state: Annotated[
        Path | None, Option(metavar="DIR", help="The journal's folder. Default: study.state.")
    ] = None,
    patience: Annotated[
        float,
        Option(
            min=0, metavar="SECONDS", help="How long to wait before going on without a hospital."
        ),
    ] = 3600,
    without: Annotated[
        list[str] | None, Option(metavar="NAME", help="A hospital to go on without. Repeatable.")
    ] = None,
    stop_here: Annotated[
        bool,
        Option("--stop-here", help="Ask nobody. Keep the student from the finished rounds."),
    ] = False,
    device: Device = "auto",
    health_port: HealthPort = None,
) -> None:
    """Run a study with its hospitals. If it is interrupted, the same command carries on."""
    with service():
        from protocols.disk.atomic import check_free
        from protocols.study.study_file import read_study, read_summary

        if (certificate is None) != (key is None):
            raise InputError("Give --certificate and --key together.")
        study = read_study(path.absolute())
        running = study.running.model_copy(update={"device": checked_device(device)})
        if (out / "privacy.json").exists() and read_summary(out / "study.toml").id == study.id:
            say(f"{out} already holds a run of this study. For another, choose another --out.")
            return
        check_free(out)
        from aggregator.deployment.coordination import Coordination
        from aggregator.deployment.state import State
        from protocols.transport.certificates import Certificate

        coordination = Coordination(
            study=study.model_copy(update={"running": running}),
            path=path,
            state=State.beside(path, state),
        )
        if stop_here:
            run, advice = coordination.stop_here(Terminal())
        else:
            given = Certificate(chain=certificate, key=key) if certificate and key else None
            run = coordination.run(
                certificate=given,
                listen=listen,
                health_port=health_port,
                patience=patience,
                without=without or (),
            )
        if run:
            run.save(out)
            summarise(run, out)
        if stop_here:
            print(f"\n{advice}")
        if not run:
            raise InputError("No round was finished, so there is no student to keep.")
