"""Obtaining a planned release: journal the request, ask the hospitals, and tally."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Protocol

import numpy as np

from aggregator.journal import Journal
from aggregator.results.privacy_record import Participation
from protocols.arrays import Floats, Ints
from protocols.errors import InputError
from protocols.limits import MAX_MESSAGE_BYTES, check_limit
from protocols.privacy.secure_sum import GarbledSumError, reply_bytes, tally
from protocols.study.request import Content, Request, digest
from protocols.study.steps import Step
from protocols.study.study import Study
from protocols.study.totals import NoisyTotal, Payload

log = logging.getLogger(__name__)

#: A hospital is left out once it has sent so many replies that were plainly bad.
MAX_BAD_REPLIES = 2
#: After so many bad sums in a row the study pauses, so that one fault cannot use up every release.
MAX_BAD_SUMS = 3
#: A sum may be this many times what the declared patients could add up to, since sizes are rough.
SIZE_SLACK = 10
#: In standard deviations. Laplace noise goes further with a chance of e^-35.
NOISE_SLACK = 25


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


class SecureSums:
    """Releases from the hospitals' masked replies. Without an `exchange`, the journal's only.

    A release's entry in the journal has its `sum`, unless it was lost. It may also have the roster's
    places of the `bad senders` and of the `missing` slots, and the text of a `fault`.

    Attributes:
        warnings: What was wrong with the replies so far, for the student's notes.
    """

    def __init__(self, study: Study, journal: Journal, exchange: Hospitals | None) -> None:
        self.study, self.journal, self.exchange = study, journal, exchange
        self.warnings: list[str] = []
        self._bad_replies = Counter[str]()
        self._bad_sums_in_a_row = 0

    def obtain(self, place: int, ask: Callable[[], Payload]) -> NoisyTotal[Step] | None:
        study, step = self.study, self.study.plan[place]
        replayed = self.journal.has(f"sum {place}")
        if not (self.exchange or replayed):
            return None
        entry = self.journal.once(f"request {place}", lambda: self._request(place, ask()))
        request = Request.from_bytes(data := entry["bytes"].tobytes())
        names = [each.name for each in study.taking_part(request.absent)]
        total = self.journal.once(f"sum {place}", lambda: self._sum(place, data, names))
        self._note_faults(place, total, replayed=replayed)
        if "sum" not in total:
            return None
        absent = sorted([*request.absent, *map(int, total.get("missing", ()))])
        request, named = replace(request, absent=tuple(absent)), study.taking_part(absent)
        if step.stands_alone:
            each_own = [self._estimate(step, own, 1) for own in total["sum"]]
            values, variance = np.array([own for own, _ in each_own]), each_own[0][1]
        else:
            values, variance = self._estimate(step, total["sum"], len(named))
        coverage = step.share_asked * sum(each.patients for each in named) / study.patients
        return NoisyTotal(step, request, values, variance, entry.get("pool_rows"), coverage)

    def participation(self) -> list[Participation]:
        """Return who took part in each release that was asked for."""
        found = []
        for place, step in enumerate(self.study.plan):
            if not self.journal.has(f"request {place}"):
                continue
            request, key = self.journal.once(f"request {place}", dict), f"sum {place}"
            total = self.journal.once(key, dict) if self.journal.has(key) else {}
            absent = [*request["absent"], *total.get("missing", ())]
            names = [each.name for each in self.study.taking_part(absent)]
            if step.trains_teachers:
                names = [name for name in names if self.journal.has(f"trained {name}")]
            found.append(
                Participation(
                    release=step_name(self.study, place),
                    hospitals=names,
                    lost="sum" not in total,
                    faulty=self._names([*request.get("faulty", ()), *total.get("bad senders", ())]),
                )
            )
        return found

    def _request(self, place: int, payload: Payload) -> Content:
        """A training has no sum, so it names everyone, and can be put to a latecomer as it is."""
        study, absent, quoted = self.study, list[int](), b""
        unreliable = [name for name, bad in self._bad_replies.items() if bad >= MAX_BAD_REPLIES]
        faulty = list(dict.fromkeys([*unreliable, *sorted(payload.without)]))
        if not study.plan[place].trains_teachers:
            here = set(self._ready(place))
            for name in faulty:
                if len(here) > study.quorum:
                    here.discard(name)
            absent = [at for at, each in enumerate(study.hospitals) if each.name not in here]
            quoted = self._quoted(place, sorted(here))
        data = Request(study.fingerprint, place, payload.content, tuple(absent), quoted).to_bytes()
        check_limit(len(data), MAX_MESSAGE_BYTES, "bytes in a request")
        rows = {} if payload.pool_rows is None else {"pool_rows": payload.pool_rows}
        return rows | {
            "bytes": np.frombuffer(data, np.uint8),
            "absent": np.array(absent, int),
            "faulty": self._places(faulty),
        }

    def _quoted(self, place: int, names: list[str]) -> bytes:
        """Return the hospitals' nonces, and the hash of any request that trained their teachers."""
        assert self.exchange
        quoted = self.exchange.nonces(names)
        for at, step in enumerate(self.study.plan[:place]):
            if quoted and step.trains_teachers:
                quoted += digest(self.journal.once(f"request {at}", dict)["bytes"].tobytes())
        return quoted

    def _sum(self, place: int, request: bytes, names: list[str]) -> Content:
        """Return the release's entry in the journal."""
        assert self.exchange
        step, what = self.study.plan[place], step_name(self.study, place)
        if step.trains_teachers:
            self._ready(place)
            return {"sum": np.zeros(0, np.int64)}
        if step.stands_alone:
            return self._slots(step, request, names, what)
        if (replies := self.exchange.ask(request, names, what)) is None:
            return {}
        size = reply_bytes(step.size)
        if senders := [n for n, own in zip(names, replies, strict=True) if len(own) != size]:
            fault = f"{what} is lost. {', '.join(senders)} sent a reply of the wrong size."
            return self._fault(fault, senders)
        try:
            return {"sum": self._checked(step, replies, names)}
        except GarbledSumError as error:
            return self._fault(f"{what} is lost. {error}", [])

    def _slots(self, step: Step, request: bytes, names: list[str], what: str) -> Content:
        """Return the entry of a step that stands alone, with the slot of each sound reply."""
        assert self.exchange
        asked = names
        while (replies := self.exchange.ask(request, asked, what)) is None:
            # Those who have answered repeat their replies, at no cost.
            here = self.exchange.present()
            staying = [name for name in asked if name in here]
            if len(staying) in (0, len(asked)):
                return {}
            asked = staying
        slots, faults = dict[str, Ints](), dict[str, str]()
        for name, reply in zip(asked, replies, strict=True):
            try:
                slots[name] = self._checked(step, [reply], [name])
            except GarbledSumError as error:
                faults[name] = f"{what}: the reply of {name} is left out. {error}"
        entry = self._fault(" ".join(faults.values()), faults) if faults else {}
        if slots:
            missing = self._places(set(names) - slots.keys())
            entry |= {"sum": np.array(list(slots.values())), "missing": missing}
        return entry

    def _checked(self, step: Step, replies: list[bytes], names: list[str]) -> Ints:
        """Return the sum, if it is intact and its hospitals' patients could add up to it."""
        total = tally(replies, step.size)
        values, variance = self._estimate(step, total, len(names))
        beyond_noise = (np.abs(values) - NOISE_SLACK * variance**0.5) * step.unit
        needed = step.reach(beyond_noise.clip(0, 2.0**62).astype(np.int64))
        declared = sum(self.study.hospitals[at].patients for at in self._places(names))
        if needed > SIZE_SLACK * declared:
            raise GarbledSumError(
                f"The sum would take {needed:.3g} patients, and the cards declare {declared:,}: a "
                "reply is wrong, or a card is. The release stays spent."
            )
        return total

    def _estimate(self, step: Step, total: Ints, hospitals: int) -> tuple[Floats, float]:
        return step.estimate(total, hospitals, self.study.shares_among(hospitals))

    def _fault(self, text: str, senders: Collection[str]) -> Content:
        log.warning("%s", text)
        text_bytes = np.frombuffer(text.encode(), np.uint8)
        return {"fault": text_bytes, "bad senders": self._places(senders)}

    def _note_faults(self, place: int, total: Content, *, replayed: bool) -> None:
        """Count a release's faults against their senders, and pause if too many are lost in a row.

        Masks hide who spoilt a sum. That counts against those who are known to have sent bad replies.
        """
        if "sum" in total:
            self._bad_sums_in_a_row = 0
        if "fault" not in total:
            return
        self.warnings.append(fault := total["fault"].tobytes().decode())
        for name in self._names(total["bad senders"]) or list(self._bad_replies):
            self._bad_replies[name] += 1
            if self._bad_replies[name] == MAX_BAD_REPLIES:
                self.warnings.append(
                    f"Replies from {name} were bad more than once. After "
                    f"{step_name(self.study, place)!r} it is left out, where the quorum allows."
                )
        if "sum" not in total and not replayed:
            self._bad_sums_in_a_row += 1
        if self._bad_sums_in_a_row == MAX_BAD_SUMS:
            raise InputError(
                f"{fault} That makes {MAX_BAD_SUMS} bad sums in a row, so the study pauses to keep "
                "the rest of its budget. Check that every hospital runs an unaltered fedpate. The "
                "same command goes on with the next release, and --without NAME leaves one out."
            )

    def _places(self, names: Collection[str]) -> Ints:
        wanted = set(names)
        return np.flatnonzero([each.name in wanted for each in self.study.hospitals])

    def _names(self, places: Iterable[int]) -> list[str]:
        return [self.study.hospitals[at].name for at in sorted(set(places))]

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
