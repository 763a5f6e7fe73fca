"""Putting requests to the hospitals that are there, over a Flower Grid."""

import logging
import math
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from protocols.errors import InputError
from protocols.observer import Observer
from protocols.study.request import Refusal, RefusedError
from protocols.transport.messages import ACTION, RESULTS, payload, request_message

log = logging.getLogger(__name__)

#: A roll call that took longer than this is called again, since some may have left meanwhile.
STALE_SECONDS = 3.0
#: No roll is called if every hospital answered the last request, and was heard from this recently.
FRESH_SECONDS = 0.5
#: The longest that hospitals which are there can delay the end, by not taking the results.
RESULTS_SECONDS = 600.0


class RosterGrid(Grid):
    """A Grid of named hospitals. A message for one that is away waits for it."""

    names: dict[int, str]
    #: The seconds for which even a hospital that is there may go unheard.
    normal_silence = 0.0
    #: When every hospital that is still trying has had time to connect, by `time.monotonic`.
    settled = -math.inf

    @abstractmethod
    def call_roll(self) -> None:
        """Prompt every hospital that is there to be heard from at once."""

    @abstractmethod
    def last_heard(self, node: int) -> float:
        """When a hospital last showed that it is there, by `time.monotonic`."""

    @abstractmethod
    def cancel(self, message_ids: Iterable[str]) -> None:
        """Stop sending these messages, and drop their replies."""

    def nonce(self, name: str) -> bytes:
        """The nonce of a hospital's approval, once it has been heard from. A simulation has none."""
        return b""

    def get_node_ids(self) -> list[int]:
        return list(self.names)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        ids = list(self.push_messages(messages))
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        replies: list[Message] = []
        while len(replies) < len(ids) and time.monotonic() < deadline:
            replies += self.pull_messages(ids)
        return replies


class HospitalRefusedError(InputError):
    """A hospital answered with a fixed code in place of a reply."""

    def __init__(self, hospital: str, refusal: Refusal) -> None:
        super().__init__(f"Hospital {hospital} refused a request: {refusal.meaning}.")
        self.hospital, self.refusal = hospital, refusal


class Exchange:
    """Goes on without a hospital that has been silent for `patience` seconds.

    One that is connected is never silent, however long it works. While fewer than `quorum` are
    connected, nobody is given up, since the study could not go on without them.
    """

    def __init__(
        self, grid: RosterGrid, *, quorum: int, observer: Observer, patience: float = math.inf
    ) -> None:
        self._grid, self._quorum, self._observer = grid, quorum, observer
        self._patience = max(patience, grid.normal_silence)
        self._nodes = {name: node for node, name in grid.names.items()}
        self._quorum_since, self._answered = time.monotonic(), 0

    def present(self) -> list[str]:
        """The hospitals to name in the next request: all but those given up, and at least a quorum."""
        here = self._heard_since(time.monotonic() - FRESH_SECONDS)
        if len(here) == self._answered == len(self._nodes):
            return here
        for _ in range(2):
            called = time.monotonic()
            self._grid.call_roll()
            while True:
                gone = self._given_up()
                here = self._heard_since(called)
                if len(here) >= self._quorum and {*here, *gone} == self._nodes.keys():
                    break
                self._grid.pull_messages([])
            if time.monotonic() - called < STALE_SECONDS:
                break
        return here

    def nonces(self, hospitals: Collection[str]) -> bytes:
        """The nonces of these hospitals' approvals, joined, for a request to quote."""
        return b"".join(map(self._grid.nonce, hospitals))

    def ask(self, request: bytes, hospitals: Collection[str], what: str) -> list[bytes] | None:
        """Their replies in order, or None if one is given up first. `what` is for a person."""
        progress, replies = self._observer.progress(what), dict[str, bytes]()
        silent = [name for name in hospitals if name not in self._nodes]
        if not silent:
            for name, message in self._replies(request, ACTION, hospitals, self._given_up):
                if message is None:
                    silent.append(name)
                    break
                try:
                    replies[name] = payload(message)
                except RefusedError as error:
                    raise HospitalRefusedError(name, error.refusal) from None
                progress(len(replies), len(hospitals))
        self._answered = len(replies)
        if silent:
            log.warning("%s: lost, as %s did not reply. Going on.", what, silent[0])
            return None
        return [replies[name] for name in hospitals]

    def hand_out(self, results: bytes) -> list[str]:
        """Send the results to whoever is there, and return who took them.

        The others are awaited only after a restart, for as long as they may take to connect again.
        """
        silence, deadline = self._grid.normal_silence, time.monotonic() + RESULTS_SECONDS

        def away() -> Collection[str]:
            if (now := time.monotonic()) < self._grid.settled:
                return ()
            return self._nodes.keys() - self._heard_since(
                now - silence if now < deadline else math.inf
            )

        replies = self._replies(results, RESULTS, self._nodes, away)
        return [name for name, message in replies if message and not message.has_error()]

    def _replies(
        self,
        content: bytes,
        action: str,
        hospitals: Collection[str],
        gone: Callable[[], Collection[str]],
    ) -> Iterator[tuple[str, Message | None]]:
        """Each hospital with its reply as it arrives, or with None once it is `gone`."""
        messages = [request_message(content, self._nodes[name], action) for name in hospitals]
        awaited = dict(zip(self._grid.push_messages(messages), hospitals, strict=True))
        try:
            while awaited:
                for message in (arrived := list(self._grid.pull_messages(list(awaited)))):
                    yield awaited.pop(message.metadata.reply_to_message_id), message
                absent = () if arrived else gone()
                for id_ in [id_ for id_, name in awaited.items() if name in absent]:
                    self._grid.cancel([id_])
                    yield awaited.pop(id_), None
        finally:
            self._grid.cancel(awaited)

    def _heard_since(self, moment: float) -> list[str]:
        return [name for name, node in self._nodes.items() if self._grid.last_heard(node) >= moment]

    def _given_up(self) -> Collection[str]:
        now = time.monotonic()
        if len(self._heard_since(now - self._grid.normal_silence)) < self._quorum:
            self._quorum_since = now
            return ()
        if now - self._quorum_since < self._patience:
            return ()
        return self._nodes.keys() - self._heard_since(now - self._patience)
