"""A Flower `Grid` on a SuperLink, which sends each message again until it is answered."""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.app import Message, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import message_from_proto
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto.message_pb2 import Message as PackedMessage
from flwr.supercore.run import Run

from protocols.errors import InputError
from protocols.transport.certificates import Certificate
from protocols.transport.exchange import RosterGrid
from protocols.transport.front import POLL, REPLY, Contents, Front
from protocols.transport.messages import attach, pack
from protocols.transport.superlink import SuperLink, SuperLinkRun
from protocols.transport.terms import MAX_DELAY

log = logging.getLogger(__name__)

#: After this, a hospital that polls in place of replying gets the request again.
RESEND_SECONDS = 30.0
JOINING_SECONDS = 5.0
MAX_FAILURES = 8
#: A call to the SuperLink is slow. So it is asked only about the front's news, and once in this time.
ROUTINE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Attendance:
    """Hospitals by name: who is connected, who is not, and whose reply is awaited."""

    connected: tuple[str, ...]
    absent: tuple[str, ...]
    awaited: tuple[str, ...]


@dataclass
class _Delivery:
    node: int
    message: PackedMessage
    copies: set[str] = field(default_factory=set)
    joined: str = ""  # when its node had last joined, as of the latest copy
    sent: float = 0.0  # when the latest copy was


class SuperLinkGrid(RosterGrid):
    """Outlives the SuperLink, the run and any hospital's process.

    A node that may have lost a request or a reply joins again, and that prompts another copy.
    Hospitals answer a copy from their ledger, so the ServerApp sees exactly one reply. It knows
    each by a number in `names`, since a SuperLink that starts again gives out other node ids.
    """

    normal_silence = MAX_DELAY

    def __init__(
        self,
        link: SuperLink,
        front: Front,
        *,
        roster: Mapping[str, EllipticCurvePublicKey],
        watch: Callable[[Attendance], None],
    ) -> None:
        self.link = link
        self.front = front
        self.names = dict(enumerate(roster, SUPERLINK_NODE_ID + 1))
        self._node_ids: dict[int, int] = {}
        self._roster = roster
        self._watch = watch
        self._run: SuperLinkRun | None = None
        self._online: dict[int, str] = {}
        self._deliveries: dict[str, _Delivery] = {}
        self._replies: dict[str, Message] = {}
        self._routine_due = 0.0
        self._exchange()
        self.settled = time.monotonic() + MAX_DELAY + JOINING_SECONDS

    @property
    def run(self) -> Run:
        assert self._run is not None
        return self._run.run

    def set_run(self, run: Run) -> None:
        raise NotImplementedError("This grid starts its own runs.")

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        tickets = []
        for message in messages:
            packed, content = pack(message)
            packed.metadata.group_id = ticket = secrets.token_hex(32)
            self.front.contents[ticket] = Contents(content)
            self._deliveries[ticket] = _Delivery(message.metadata.dst_node_id, packed)
            tickets.append(ticket)
        self._exchange()
        return tickets

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have arrived, after waiting up to a second for one."""
        wanted = list(message_ids)
        if self._replies.keys().isdisjoint(wanted):
            self.front.news.wait(ROUTINE_SECONDS)
            self._exchange()
        return [self._replies.pop(id_) for id_ in wanted if id_ in self._replies]

    def cancel(self, message_ids: Iterable[str]) -> None:
        for ticket in message_ids:
            for held in (self._deliveries, self._replies, self.front.contents):
                held.pop(ticket, None)

    def call_roll(self) -> None:
        for name in self._roster:
            self.front.ring(name)

    def last_heard(self, node: int) -> float:
        return self.front.heard[self.names[node]]

    def nonce(self, name: str) -> bytes:
        return self.front.nonces[name]

    def close(self) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None

    def _exchange(self) -> None:
        """Collect replies and send what is due, mending the SuperLink and the run as needed."""
        self.front.news.clear()
        calls = {self.front.calls.pop() for _ in range(len(self.front.calls))}
        for failures in range(MAX_FAILURES):
            try:
                if routine := self._run is None or time.monotonic() >= self._routine_due:
                    self._routine_due = time.monotonic() + ROUTINE_SECONDS
                run = self._run or self._start_run(restart=failures > 1)
                if routine or calls - {POLL, REPLY}:
                    joined = run.online()
                    self._online = {
                        n: joined[id_] for n, id_ in self._node_ids.items() if id_ in joined
                    }
                if routine or (REPLY in calls and self._all_replied()):
                    self._collect(run)
                self._send(run)
            except httpx.HTTPError as error:
                reason = str(error).partition("\n")[0] or type(error).__name__
                log.warning("Lost the SuperLink (%s). Carrying on in a new run.", reason)
                self.close()
                time.sleep(0.2)
            else:
                self._watch(self._attendance())
                return
        raise InputError(
            f"The SuperLink keeps failing: {reason}. See its log in {self.link.folder}, check "
            "that memory and the disk are not full, and then run the same command again. "
            "Nothing is lost."
        )

    def _start_run(self, *, restart: bool) -> SuperLinkRun:
        if restart or not self.link.running:
            self.link.start()
        ids = self.link.register(self._roster)
        self._node_ids = {node: ids[name] for node, name in self.names.items()}
        self._run = SuperLinkRun(self.link)
        self._deliveries = {
            id_: _Delivery(old.node, old.message) for id_, old in self._deliveries.items()
        }
        return self._run

    def _all_replied(self) -> bool:
        replied = self.front.replied
        return all(replied[self.names[each.node]] > each.sent for each in self._deliveries.values())

    def _collect(self, run: SuperLinkRun) -> None:
        owners = {copy: id_ for id_, sent in self._deliveries.items() for copy in sent.copies}
        for reply in run.pull(owners) if owners else ():
            copy = reply.metadata.reply_to_message_id
            if (delivery := self._deliveries.get(owners[copy])) is None:
                continue
            if reply.metadata.src_node_id == self._node_ids[delivery.node]:
                reply.metadata.src_node_id = delivery.node
                reply.metadata.reply_to_message_id = owners[copy]
                self._replies[owners[copy]] = _opened(reply, self.front.contents.pop(owners[copy]))
                del self._deliveries[owners[copy]]
            else:  # the SuperLink's notice that this copy is lost
                delivery.copies.discard(copy)
                delivery.joined = ""

    def _send(self, run: SuperLinkRun) -> None:
        due = [each for each in self._deliveries.values() if self._is_due(each)]
        if not due:
            return
        sent = time.monotonic()
        copies = run.push([(each.message, self._node_ids[each.node]) for each in due])
        for delivery, copy in zip(due, copies, strict=True):
            delivery.copies.add(copy)
            delivery.joined = self._online[delivery.node]
            delivery.sent = sent
            self.front.ring(self.names[delivery.node])

    def _is_due(self, delivery: _Delivery) -> bool:
        """Whether its node is there, and has joined since the last copy or polls without replying."""
        if (node := delivery.node) not in self._online:
            return False
        idle = self.front.polled[self.names[node]] > delivery.sent + RESEND_SECONDS
        return idle or delivery.joined != self._online[node]

    def _attendance(self) -> Attendance:
        awaited = {delivery.node for delivery in self._deliveries.values()}
        return Attendance(
            connected=tuple(name for node, name in self.names.items() if node in self._online),
            absent=tuple(name for node, name in self.names.items() if node not in self._online),
            awaited=tuple(name for node, name in self.names.items() if node in awaited),
        )


def _opened(reply: PackedMessage, contents: Contents) -> Message:
    """A reply that cannot be read is given as an empty one."""
    try:
        message = message_from_proto(reply)
    except (ValueError, TypeError):
        return make_message(metadata_from_proto(reply.metadata), RecordDict())
    attach(message, contents.reply or b"")
    return message


@contextmanager
def open_grid(
    folder: Path,
    *,
    study: str,
    roster: Mapping[str, EllipticCurvePublicKey],
    certificate: Certificate,
    host: str,
    port: int,
    watch: Callable[[Attendance], None] = lambda attendance: None,
) -> Iterator[SuperLinkGrid]:
    """Start a SuperLink in `folder` and its front on `host` and `port`, for the named keys.

    `study` is the id that hospitals must ask for. `watch` is called about once a second while
    anyone is awaited, and may raise to stop.
    """
    with ExitStack() as stack:
        link = SuperLink(folder)
        stack.callback(link.close)
        front = Front(
            link, study=study, roster=roster, certificate=certificate, host=host, port=port
        )
        stack.callback(front.close)
        grid = SuperLinkGrid(link, front, roster=roster, watch=watch)
        stack.callback(grid.close)
        yield grid
