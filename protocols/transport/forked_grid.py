"""A Flower Grid whose nodes are ClientApps in forked copies of this process, one for each core."""

import multiprocessing
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from flwr.app import Message
from flwr.clientapp import ClientApp

from protocols.errors import InputError
from protocols.threads import one_blas_thread
from protocols.transport.local_grid import LocalGrid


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
