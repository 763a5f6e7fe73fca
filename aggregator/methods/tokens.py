"""The stage that learns a score from codes and words. Later stages read it as one more column."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from aggregator.budget import Facts, Shared
from aggregator.learning import Learning
from aggregator.methods.stage import Released, Stage
from learners.specs import LINEAR
from learners.tokens import TokenInputs
from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.records.encode.token_fitting import token_parts
from protocols.records.encode.tokens import Categories, Source, TokenEncoding
from protocols.study.formatting import counted
from protocols.study.methods.tokens import TokenCounts, TokenRequest, TokenVotes
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import Payload
from protocols.threads import one_blas_thread
from student.tokens import naming
from student.tokens.counts import Frequencies, TokenPool, counted_means, counts_request, frequent
from student.tokens.fit import NOTE_AXES, TABLE_AXES, TokenFit

COUNTS_SHARE, CHECKS_SHARE = 0.1, 0.02  # of this stage's budget
#: Its budget against the other teaching stages': how many columns a record's token is worth at
#: least, and the least and most ratio.
TOKEN_WEIGHT, WEIGHTS = 3, (0.05, 9)
#: One more token can be learnt for so many patients times μ, up to a number that may matter.
SIGNAL_FOR_A_TOKEN, MOST_THAT_MATTER = 50, 600
#: Under this weight there are fewer rounds, with no more copies than other steps have.
MINOR_WEIGHT, ROUNDS, FEW_ROUNDS = 0.25, 8, 3
#: How many buckets get a weight, for each patient times the stage's μ, and within what limits.
BUCKETS_FOR_SIGNAL, LEAST_BUCKETS, MOST_BUCKETS, MOST_WEIGHTS = 2, 128, 4_096, 2**15
#: What the copies of a release may cost, at least and for each patient
NOISE_DRAWS, DRAWS_FOR_A_PATIENT = 1_200_000, 64
MOST_POOL_ROWS, LISTED = 4_000, 30


class Tokens(Stage):
    """Counts choose the buckets of tokens, rounds of votes weigh them, and checks name a few."""

    teaches = True

    def steps(self, facts: Facts, earlier: Sequence[Step]) -> Shared:
        if not (tokens := facts.encoding.tokens):
            return []
        weight = _weight(tokens, facts)
        signal = facts.patients * facts.mu * math.sqrt(weight / (1 + weight))
        minor = weight < MINOR_WEIGHT or not facts.delta
        rounds = FEW_ROUNDS if minor else ROUNDS
        most = min(MOST_BUCKETS, MOST_WEIGHTS // facts.heads)
        votes = TokenVotes(
            heads=facts.heads,
            axes=1 + min(TABLE_AXES, facts.features) + (NOTE_AXES if tokens.encoder else 0),
            buckets=int(np.clip(BUCKETS_FOR_SIGNAL * signal, LEAST_BUCKETS, most)),
        )
        shares = [
            (TokenCounts(buckets=tokens.buckets), COUNTS_SHARE),
            *[(votes, (1 - COUNTS_SHARE - CHECKS_SHARE) / rounds)] * rounds,
            (TokenCounts(buckets=LISTED, checked=True), CHECKS_SHARE),
        ]
        if not minor:
            draws = max(NOISE_DRAWS, DRAWS_FOR_A_PATIENT * facts.patients)
            facts = replace(facts, tuning=replace(facts.tuning, most_noise_draws=draws))
        noise = {"noise": facts.noise, "norm": 2 if facts.delta else 1}
        return [(facts.copied(e.model_copy(update=noise)), weight * share) for e, share in shares]

    def run(self, learning: Learning, released: Released) -> None:
        study, whole = learning.study, learning.pool
        if not ((tokens := study.encoding.tokens) and (rounds := study.steps(TokenVotes))):
            return
        assert whole.records
        every = math.ceil(len(whole.patients) / MOST_POOL_ROWS)
        rows = np.flatnonzero(whole.patients % every == 0)
        inputs = TokenInputs.of(whole.records, tokens, study.running.device)
        pool = TokenPool(inputs, rows, pd.factorize(whole.patients[rows])[0])
        means, variances = _counts(study, released, pool, np.arange(tokens.buckets), checked=False)
        found = frequent(pool, means[:, 0], variances, min(e.buckets for e in rounds.values()))
        if len(found.buckets):
            fit = _fitted(learning, released, pool, tokens, found)
            whole.learn(fit.model().arrays)
            learning.token_freedom = fit.degrees_of_freedom
            if fit.shown.any():
                listed = _strongest(learning, released, pool, fit, found)
                learning.tokens = listed if len(listed) else None
                return
        if _unflagged(tokens):
            learning.warnings.append(
                "The votes do not show that any code or word matters, so the student reads none."
            )

    def sentence(self, study: Study) -> str:
        if not (rounds := study.steps(TokenVotes)):
            return ""
        encoder = study.encoding.tokens and study.encoding.tokens.encoder
        return (
            "Codes or words were hashed into buckets, and noisy counts chose the common ones. In "
            f"{counted(len(rounds), 'round')} of clipped gradients, a linear score of those"
            f"{f' and of the frozen network {encoder}' if encoder else ''} was fitted under a "
            "sparse prior. It entered the model as a predictor."
        )


def _unflagged(tokens: TokenEncoding) -> list[Source]:
    """Return the sources but those that hold only the rare values of columns with flags."""
    return [e for e in tokens.sources if not (isinstance(e, Categories) and e.flagged)]


def _weight(tokens: TokenEncoding, facts: Facts) -> float:
    """Return the ratio of this stage's budget to the other teaching stages'.

    Noise costs a stage its weights, times a record's nonzero features, over its share. The sum is
    least where the shares go as the roots of those products: for a table, as its columns.
    """
    matter = min(facts.patients * facts.mu / SIGNAL_FOR_A_TOKEN, MOST_THAT_MATTER)
    worth = max(
        math.sqrt(matter * sum(each.usual for each in _unflagged(tokens))),
        TOKEN_WEIGHT * sum(each.usual for each in tokens.sources),
    )
    columns = len(facts.encoding.static.columns) + len(facts.encoding.summaries) / 2
    return float(np.clip(worth / (1 + columns), *WEIGHTS))


def _counts(
    study: Study, released: Released, pool: TokenPool, buckets: Ints, *, checked: bool
) -> tuple[Floats, Floats]:
    """Return the buckets' `counted_means`. If the release is lost, the pool's stand in for them."""
    steps = {at: each for at, each in study.steps(TokenCounts).items() if each.checked == checked}
    for total in released(
        steps, lambda step, _: Payload(counts_request(pool, step, buckets).content())
    ):
        asked = TokenRequest._make(total.request.content[name] for name in TokenRequest._fields)
        return counted_means(total.step, asked, total.values, total.variance)
    checks = next(iter(steps.values())).checks
    return np.zeros((len(buckets), checks)), np.ones(len(buckets))


def _fitted(
    learning: Learning,
    released: Released,
    pool: TokenPool,
    tokens: TokenEncoding,
    found: Frequencies,
) -> TokenFit:
    study, kind, rounds = learning.study, learning.task.kind, learning.study.steps(TokenVotes)
    records = learning.pool.records
    assert records
    # The prevalence counted no more than a bounded weight of each patient.
    visits, bound = np.bincount(pool.patients), study.data.most_rows or 1
    with one_blas_thread():
        fit = TokenFit(
            kind,
            pool,
            found,
            features=learning.pool.inputs(LINEAR)[pool.rows],
            levels=tokens.firsts.searchsorted(found.buckets, "right"),
            parts=token_parts(tokens, records),
            baseline=kind.flat_baseline() if learning.baseline is None else learning.baseline,
            rows=learning.rows * visits.sum() / np.minimum(visits, bound).sum(),
        )

    def request(step: TokenVotes, place: int) -> Payload:
        later = (each for at, each in rounds.items() if at >= place)
        precision = sum(1 / e.variance(len(study.hospitals), study.honest_hospitals) for e in later)
        with one_blas_thread():
            asked, student = fit.request(step, precision)
        return Payload(asked.content() | student.content())

    for total in released(rounds, request):
        with one_blas_thread():
            fit.learn(total)
    return fit


def _strongest(
    learning: Learning, released: Released, pool: TokenPool, fit: TokenFit, found: Frequencies
) -> pd.DataFrame:
    """Return the clear buckets that move the logits most between records, with any public names."""
    study, records, tokens = learning.study, learning.pool.records, learning.study.encoding.tokens
    assert tokens and records
    weights = fit.token_weights
    spreads = np.abs(weights).max(axis=0) * np.sqrt(fit.covariance.variances[-len(found.means) :])
    top = np.sort(np.argsort(-spreads * fit.clear, kind="stable")[:LISTED])
    buckets, heads = found.buckets[top], np.abs(weights[:, top]).argmax(axis=0)
    checked = _counts(study, released, pool, buckets, checked=True)
    public = naming.public_names(tokens, records, pool, _dictionary(learning, tokens), buckets)
    names = naming.confirmed(public, found.means[top], *checked).set_index("place")
    names = names[["token", "meaning"]].reindex(range(len(top)), fill_value="")
    sources = [", ".join(source.columns) or "events" for source, _ in tokens.levels]
    table = names.assign(
        source=np.take(sources, tokens.firsts.searchsorted(buckets, "right") - 1),
        about=np.take(study.outcome.heads, heads),
        weight=weights[heads, top].round(3),
        frequency=found.means[top].round(4),
        strength=spreads[top].round(3),
    )
    listed: pd.DataFrame = table[fit.clear[top]]
    return listed.sort_values("strength", ascending=False, kind="stable", ignore_index=True)


def _dictionary(learning: Learning, tokens: TokenEncoding) -> dict[str, str]:
    """Return the pinned dictionary. The budget is spent by now, so a wrong one is only left out."""
    if not tokens.dictionary:
        return {}
    with suppress(InputError):
        listed = naming.read_dictionary(path) if (path := learning.study.files.dictionary) else {}
        if naming.dictionary_digest(listed) == tokens.dictionary:
            return listed
    learning.warnings.append(
        "The study's dictionary is gone or has changed, so only the pool's codes are named."
    )
    return {}
