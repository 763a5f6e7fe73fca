"""What the in-process Grid and the SuperLink's have in common."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid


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
