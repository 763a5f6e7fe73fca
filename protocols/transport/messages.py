"""Requests and replies as Flower messages. Each carries one string of bytes, or one refusal.

The SuperLink holds a copy of a message for each hospital, and parses and packs each one whole.
Large ones would starve its heartbeats. So their content is streamed to and from the front, under
the random ticket in the message's `group_id`, which only the addressee learns.
"""

import secrets
from collections.abc import Iterator

import numpy as np
from flwr.app import Array, ArrayRecord, Error, Message, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto.message_pb2 import Message as PackedMessage
from flwr.proto.message_pb2 import ObjectTree

from protocols.study.request import Refusal, RefusedError

#: What a hospital is asked to do: answer for a release, or take the finished study's results.
ACTION, RESULTS = "release", "results"
MAX_INLINE_BYTES = 2**18
CHUNK_BYTES = 2**18
#: Begins the `stype` of an array whose data is at the front.
DETACHED = "detached "


def request_message(request: bytes, node: int, action: str = ACTION) -> Message:
    return Message(_wrapped(request), node, f"query.{action}")


def reply_message(reply: bytes | Refusal, request: Message) -> Message:
    if isinstance(reply, Refusal):
        return Message(Error(int(reply), reply.name), reply_to=request)
    return Message(_wrapped(reply), reply_to=request)


def payload(message: Message) -> bytes:
    """The bytes in a request or a reply."""
    if message.has_error():
        known = {int(refusal): refusal for refusal in Refusal}
        raise RefusedError(known.get(message.error.code, Refusal.FAILED))
    try:
        return message.content.array_records[ACTION]["bytes"].data
    except KeyError:
        raise RefusedError(Refusal.MALFORMED) from None


def _wrapped(data: bytes) -> RecordDict:
    array = Array(dtype=np.dtype(np.uint8).name, shape=(len(data),), stype="raw", data=data)
    return RecordDict({ACTION: ArrayRecord({"bytes": array})})


def pack(message: Message) -> tuple[PackedMessage, bytes | None]:
    """Return what the SuperLink carries, and the data of the one large array, if there is one."""
    for record, key, array in _arrays(message):
        if len(array.data) > MAX_INLINE_BYTES:
            record[key] = Array(array.dtype, array.shape, DETACHED + array.stype, b"")
            packed = message_to_proto(message)
            record[key] = array
            return packed, array.data
    return message_to_proto(message), None


def is_detached(message: Message) -> bool:
    return any(array.stype.startswith(DETACHED) for _, _, array in _arrays(message))


def attach(message: Message, data: bytes) -> None:
    """Put back the data that `pack` took out."""
    for record, key, array in _arrays(message):
        if array.stype.startswith(DETACHED):
            record[key] = Array(array.dtype, array.shape, array.stype.removeprefix(DETACHED), data)


def identify(packed: PackedMessage) -> ObjectTree:
    """Give a message a fresh id. It is random, so that only the addressee can answer it."""
    packed.metadata.message_id = secrets.token_hex(32)
    return ObjectTree(object_id=packed.metadata.message_id)


def chunks(content: bytes) -> Iterator[bytes]:
    """Each write has its own timeout, so a slow line is not taken for a dead one."""
    return (content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES))


def _arrays(message: Message) -> list[tuple[ArrayRecord, str, Array]]:
    records = message.content.array_records.values() if message.has_content() else ()
    return [(record, key, array) for record in records for key, array in record.items()]
