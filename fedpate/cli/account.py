"""`fedpate account`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpate.cli.options import AsJson
from protocols.errors import InputError

if TYPE_CHECKING:
    from protocols.arrays import Ints
    from simulations.trusted.account import VoteCost


def account(
    votes: Annotated[
        Path,
        typer.Argument(
            exists=True, dir_okay=False, help="Counts in a .npy or .npz: one row a query."
        ),
    ],
    mechanism: Annotated[
        str, typer.Option(help="laplace, skellam, lnmax, gnmax or confident.")
    ] = "laplace",
    scale: Annotated[
        float | None,
        typer.Option(
            "--scale",
            "--sigma",
            "--sigma2",
            help="The noise on each count: b for laplace and lnmax, else the standard deviation.",
        ),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(help="confident: the top count that earns an answer.")
    ] = None,
    sigma1: Annotated[
        float | None, typer.Option(help="confident: the noise on the top count.")
    ] = None,
    answered: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="confident: a .npy of the queries a run answered."
        ),
    ] = None,
    queries: Annotated[int | None, typer.Option(help="Use only the first rows.")] = None,
    delta: Annotated[float, typer.Option(help="The δ of the guarantee.")] = 1e-5,
    key: Annotated[str | None, typer.Option(help="Which array of a .npz to read.")] = None,
    order: Annotated[
        float | None, typer.Option(help="Sanitising: the Rényi order. Fix it before you see votes.")
    ] = None,
    beta: Annotated[float | None, typer.Option(help="Sanitising: the smoothing, likewise.")] = None,
    sigma_ss: Annotated[
        float | None, typer.Option(help="Sanitising: the noise multiplier, likewise.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Repeat the noise, and void the sanitised guarantee.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give the privacy cost, ε, of a matrix of vote counts."""
    from simulations.trusted.account import account_votes

    cost = account_votes(
        _read(votes, key),
        mechanism=mechanism,
        scale=scale,
        threshold=threshold,
        sigma1=sigma1,
        queries=queries,
        delta=delta,
        answered=_read(answered, None) if answered else None,
        order=order,
        beta=beta,
        sigma_ss=sigma_ss,
        seed=seed,
    )
    typer.echo(cost.model_dump_json(indent=2) if as_json else _in_words(cost))


def _read(path: Path, key: str | None) -> "Ints":
    from zipfile import BadZipFile

    import numpy as np

    try:
        stored = np.load(path)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            arrays = dict(stored)
    except (ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"{path} is not an array of numbers. Write it with numpy.save.") from error
    names = [name for name in arrays if key in (None, name)]
    if len(names) != 1:
        raise InputError(f"{path} holds {', '.join(arrays)}. Name one of them with --key.")
    return np.asarray(arrays[names[0]])


def _in_words(cost: "VoteCost") -> str:
    lines = [
        f"{cost.queries:,} queries under {cost.mechanism}, at δ = {cost.delta:g}",
        f"  ε for any votes:   {cost.epsilon:.3f}  the guarantee",
    ]
    if cost.mechanism == "confident":
        lines.append(f"  expected answers:  {cost.expected_answered:.1f}  not publishable")
    if cost.data_dependent_epsilon is not None:
        lines.append(f"  data-dependent ε:  {cost.data_dependent_epsilon:.3f}  not publishable")
    if cost.sanitised_epsilon is not None:
        lines.append(
            f"  sanitised ε:       {cost.sanitised_epsilon:.3f}  publishable once: "
            "an upper bound at 95% confidence, with its own cost"
        )
    return "\n".join([*lines, *cost.notes])
