"""Obtaining a planned release: journal the request, ask the hospitals, and tally."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from aggregator.journal import Journal
from aggregator.results.privacy_record import Participation
from protocols.errors import InputError
from protocols.limits import MAX_MESSAGE_BYTES, check_limit
from protocols.privacy.secure_sum import GarbledSumError, tally
from protocols.study.request import Content, Request, digest
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload


class Hospitals(Protocol):
    def present(self) -> Collection[str]:
        """Return the names of those that can take part in a release now: at least the quorum."""

    def nonces(self, hospitals: Collection[str], /) -> bytes:
        """Return the nonces of their approvals, joined. Simulated hospitals have none."""

    def ask(self, request: bytes, hospitals: Collection[str], what: str, /) -> list[bytes] | None:
        """Return their replies in order, or None if one has left. `what` is for a person."""


class Releases(Protocol):
    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal[Step] | None:
        """Return the release at `place` in the plan, or None if it was lost.

        `ask` makes the request's content. It is not called if the request was made before.
        """


@dataclass(frozen=True)
class SecureSums:
    """Releases from the hospitals' masked replies. Without an `exchange`, the journal's only."""

    study: Study
    journal: Journal
    exchange: Hospitals | None

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal[Step] | None:
        study, step = self.study, self.study.plan[place]
        if not (self.exchange or self.journal.has(f"sum {place}")):
            return None
        entry = self.journal.once(f"request {place}", lambda: self._request(place, ask()))
        request = Request.from_bytes(data := entry["bytes"].tobytes())
        named = study.taking_part(request.absent)
        names = [each.name for each in named]
        total = self.journal.once(f"sum {place}", lambda: self._sum(place, data, names))
        if "sum" not in total:
            return None
        if step.stands_alone:
            each_own = [step.estimate(own, 1, 1) for own in total["sum"]]
            values, variance = np.array([own for own, _ in each_own]), each_own[0][1]
        else:
            shares = study.shares_among(len(named))
            values, variance = step.estimate(total["sum"], len(named), shares)
        coverage = step.share_asked * sum(each.patients for each in named) / study.patients
        return NoisyTotal(step, request, values, variance, entry.get("pool_rows"), coverage)

    def participation(self) -> list[Participation]:
        """Return who took part in each release that was asked for."""
        found = []
        for place, step in enumerate(self.study.plan):
            if not self.journal.has(f"request {place}"):
                continue
            absent = self.journal.once(f"request {place}", dict)["absent"].tolist()
            names = [each.name for each in self.study.taking_part(absent)]
            if step.trains_teachers:
                names = [name for name in names if self.journal.has(f"trained {name}")]
            summed = self.journal.has(f"sum {place}") and self.journal.once(f"sum {place}", dict)
            release = step_name(self.study, place)
            found.append(Participation(release=release, hospitals=names, lost=not summed))
        return found

    def _request(self, place: int, payload: Payload) -> Content:
        """A training has no sum, so it names everyone, and can be put to a latecomer as it is."""
        study, absent, quoted = self.study, list[int](), b""
        if not study.plan[place].trains_teachers:
            here = set(self._ready(place))
            absent = [at for at, each in enumerate(study.hospitals) if each.name not in here]
            quoted = self._quoted(place, sorted(here))
        data = Request(study.fingerprint, place, payload.content, tuple(absent), quoted).to_bytes()
        check_limit(len(data), MAX_MESSAGE_BYTES, "bytes in a request")
        rows = {} if payload.pool_rows is None else {"pool_rows": payload.pool_rows}
        return {"bytes": np.frombuffer(data, np.uint8), "absent": np.array(absent, int), **rows}

    def _quoted(self, place: int, names: list[str]) -> bytes:
        """Return the hospitals' nonces, and the hash of any request that trained their teachers."""
        assert self.exchange
        quoted = self.exchange.nonces(names)
        for at, step in enumerate(self.study.plan[:place]):
            if quoted and step.trains_teachers:
                quoted += digest(self.journal.once(f"request {at}", dict)["bytes"].tobytes())
        return quoted

    def _sum(self, place: int, request: bytes, names: list[str]) -> Content:
        """Return the sum of the replies, or nothing if the release is lost."""
        assert self.exchange
        step, name = self.study.plan[place], step_name(self.study, place)
        if step.trains_teachers:
            self._ready(place)
            return {"sum": np.zeros(0, np.int64)}
        if (replies := self.exchange.ask(request, names, name)) is None:
            return {}
        try:
            if step.stands_alone:
                return {"sum": np.array([tally([each], step.size) for each in replies])}
            return {"sum": tally(replies, step.size)}
        except GarbledSumError as error:  # Whoever caused it could spoil every later release too.
            self.journal.once(f"sum {place}", dict)
            raise InputError(
                f"{name} is lost. {error} Check that every hospital runs an unaltered fedpate. The "
                "same command goes on with the next release."
            ) from error

    def _ready(self, place: int) -> Collection[str]:
        """Return the hospitals that are there, once each has trained any teachers that are needed."""
        assert self.exchange
        plan = self.study.plan
        needed = plan[place].trains_teachers or plan[place].polls_teachers
        training = next((at for at, step in enumerate(plan) if step.trains_teachers), None)
        while True:
            here = self.exchange.present()
            if training is None or not needed:
                return here
            if not (late := [name for name in here if not self.journal.has(f"trained {name}")]):
                return here
            request = self.journal.once(f"request {training}", dict)["bytes"].tobytes()
            if self.exchange.ask(request, late, step_name(self.study, training)) is not None:
                for name in late:
                    self.journal.once(f"trained {name}", dict)


def step_name(study: Study, place: int) -> str:
    """Return a name for a person, such as "Votes 3 of 10"."""
    names = [step.release.what for step in study.plan]
    name, alike = names[place].capitalize(), names.count(names[place])
    return f"{name} {names[: place + 1].count(names[place])} of {alike}" if alike > 1 else name
