"""Flower Grids whose nodes are ClientApps in this process, or in a forked copy for each core."""

import itertools
import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from protocols.errors import InputError
from protocols.threads import one_blas_thread
from protocols.transport.exchange import RosterGrid

RUN_ID = SERVER_NODE = 1


class LocalGrid(RosterGrid):
    """Each pull runs one waiting message through its hospital's app, unless that is `away`."""

    def __init__(self, apps: Mapping[str, ClientApp]) -> None:
        self.names = dict(enumerate(apps, SERVER_NODE + 1))
        self.away: set[str] = set()
        self._apps = apps
        self._waiting: dict[str, Message] = {}
        self._ids = map(str, itertools.count())
        self.set_run(Run.create_empty(RUN_ID))

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run
        TaskIdentity.task_id, TaskIdentity.run_id = RUN_ID, run.run_id
        TaskIdentity.node_id = SERVER_NODE

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        added = {next(self._ids): message for message in messages}
        for id_, message in added.items():
            vars(message.metadata)["_message_id"] = id_
        self._waiting |= added
        return list(added)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        for id_ in filter(self._waiting.__contains__, message_ids):
            if self.names[self._waiting[id_].metadata.dst_node_id] not in self.away:
                return [self._deliver(self._waiting.pop(id_))]
        return []

    def cancel(self, message_ids: Iterable[str]) -> None:
        for id_ in message_ids:
            self._waiting.pop(id_, None)

    def call_roll(self) -> None:
        """An app in this process needs no prompt."""

    def last_heard(self, node: int) -> float:
        return -math.inf if self.names[node] in self.away else time.monotonic()

    def _deliver(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        return self._apps[self.names[node]](message, _context(self, node))


def run_server(app: ServerApp, grid: Grid) -> None:
    """Run a ServerApp to its end, in this process, on any Grid."""
    app(grid, _context(grid, SERVER_NODE))


def _context(grid: Grid, node: int) -> Context:
    return Context(grid.run.run_id, node, {}, RecordDict(), {})


class ForkedGrid(LocalGrid):
    """Each of `groups` of hospitals gets a process, which makes their apps with `app_of`.

    The processes share this one's memory until they write to it. Nobody is ever away.
    """

    def __init__(self, groups: Sequence[Sequence[str]], app_of: Callable[[str], ClientApp]) -> None:
        self._made: dict[str, ClientApp] = {name: ClientApp() for own in groups for name in own}
        super().__init__(self._made)
        self._lines: dict[Connection, Sequence[str]] = {}
        self._processes, context = [], multiprocessing.get_context("fork")
        with one_blas_thread():
            for group in groups:
                near, far = context.Pipe()
                self._lines[near] = group
                process = context.Process(
                    target=self._serve, args=(far, group, app_of), daemon=True
                )
                process.start()
                far.close()
                self._processes.append(process)

    def close(self) -> None:
        for line, process in zip(self._lines, self._processes, strict=True):
            line.close()
            process.kill()
            process.join()

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        if not message_ids:
            return []
        waiting, self._waiting = self._waiting.values(), {}
        for line, group in self._lines.items():
            if own := [m for m in waiting if self.names[m.metadata.dst_node_id] in group]:
                with suppress(ConnectionError):  # What it sent last will say why it has gone.
                    line.send(own)
        return [self._reply(cast(Connection, line)) for line in wait(self._lines)]

    def _reply(self, line: Connection) -> Message:
        try:
            reply: Message | Exception = line.recv()
        except (EOFError, ConnectionError):
            raise InputError(
                "A process that ran some of the hospitals was killed, perhaps for want of memory."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _serve(
        self, line: Connection, group: Sequence[str], app_of: Callable[[str], ClientApp]
    ) -> None:
        """Answer until the parent closes its end, or dies. An interrupt is the parent's to handle."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for near in self._lines:
            near.close()
        with suppress(EOFError, ConnectionError):
            try:
                self._made |= {name: app_of(name) for name in group}
                while True:
                    for message in line.recv():
                        line.send(self._deliver(message))
            except Exception as error:
                line.send(error)
