"""A hospital's connection to the coordinator, over Flower's Fleet API."""

import threading
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, TIMESTAMP_HEADER
from flwr.common.serde import message_from_proto
from flwr.proto.fleet_pb2 import (
    ActivateNodeRequest,
    DeactivateNodeRequest,
    PullMessagesRequest,
    PushMessagesRequest,
)
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.date import now
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient

from protocols.disk.atomic import write_private
from protocols.limits import MAX_MESSAGE_BYTES
from protocols.transport.connections import connect, rejects
from protocols.transport.messages import attach, chunks, identify, is_detached, pack
from protocols.transport.terms import CONTENT_PATH, ENVELOPE_BYTES, HEARTBEAT_SECONDS

#: What a call raises when the network fails, the peer objects, or its answer makes no sense.
FAULTS = (httpx.HTTPError, ValueError, TypeError)


class _Signer:
    """Signs each call as Flower's own node does, whose module would import a whole web server."""

    def __init__(self, key: EllipticCurvePrivateKey) -> None:
        self._key, self._public_key = key, b64encode(public_key_to_bytes(key.public_key())).decode()

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        headers, moment = context.request.headers, now().isoformat()
        signature = b64encode(sign_message(self._key, moment.encode())).decode()
        headers[TIMESTAMP_HEADER], headers[FLEET_HTTP_SIGNATURE_HEADER] = moment, signature
        headers[FLEET_HTTP_PUBLIC_KEY_HEADER] = self._public_key
        return call_next(context)


class Fleet:
    """Outbound calls only. None of them fetches a run's description or its bundle.

    `study` is an id, and `nonce` is that of its approval here. `other_authorities` are those of this
    hospital's other studies at `address`.
    """

    def __init__(
        self,
        address: str,
        *,
        study: str,
        key: EllipticCurvePrivateKey,
        authority: str | None,
        id_file: Path,
        nonce: bytes = b"",
        other_authorities: Sequence[str | None] = (),
        max_request_bytes: int = MAX_MESSAGE_BYTES + ENVELOPE_BYTES,
    ) -> None:
        self.study, self.address = study, address
        self._authorities = *other_authorities, authority
        self._public_key = public_key_to_bytes(key.public_key())
        self._id_file = id_file
        self.node_id = int.from_bytes(id_file.read_bytes()[:8]) if id_file.exists() else 0
        self._client = connect(
            FleetHttpClient,
            address,
            study=study,
            nonce=nonce,
            authority=authority,
            interceptors=[_Signer(key)],
            max_bytes=max_request_bytes,
        )

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Join afresh, which has the coordinator send again whatever is unanswered."""
        if self.node_id:  # A killed node counts as online, and is refused, until it leaves.
            with suppress(httpx.HTTPStatusError):
                self._client.DeactivateNode(DeactivateNodeRequest(node_id=self.node_id))
        request = ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        if (node_id := self._client.ActivateNode(request).node_id) != self.node_id:
            self.node_id = node_id
            write_private(self._id_file, node_id.to_bytes(8))
        left = threading.Event()
        threading.Thread(target=self._beat, args=(left,), daemon=True).start()
        try:
            yield
        finally:
            left.set()

    def receive(self) -> Message | None:
        request = PullMessagesRequest(node=Node(node_id=self.node_id))
        messages = self._client.PullMessages(request).messages_list
        if not messages:
            return None
        if is_detached(message := message_from_proto(messages[0])):
            if (data := self._transfer("GET", message.metadata.group_id)) is None:
                return None
            attach(message, data)
        return message

    def send(self, reply: Message) -> None:
        packed, content = pack(reply)
        if content and self._transfer("PUT", packed.metadata.group_id, content) is None:
            return
        tree = identify(packed)
        self._client.PushMessages(
            PushMessagesRequest(
                node=Node(node_id=self.node_id), messages_list=[packed], message_object_trees=[tree]
            )
        )

    def close(self) -> None:
        """Say goodbye, if the coordinator can be reached at once."""
        with self._client, suppress(*FAULTS, RuntimeError):  # RuntimeError: closed already
            if self.node_id:
                self._client._client.timeout = httpx.Timeout(2)
                self._client.DeactivateNode(DeactivateNodeRequest(node_id=self.node_id))

    def meets_a_stranger(self) -> bool:
        """Whether no study that this hospital has approved trusts the certificate now served."""
        return all(rejects(self.address, each) for each in self._authorities)

    def _transfer(self, method: str, ticket: str, content: bytes = b"") -> bytes | None:
        """Fetch or send a large content. None means that the coordinator no longer awaits it."""
        path = CONTENT_PATH + bytes.fromhex(ticket).hex()
        body = chunks(content) if content else None
        response = self._client._client.request(method, path, content=body)
        if response.status_code == HTTPStatus.NOT_FOUND:
            return None
        return response.raise_for_status().content

    def _beat(self, left: threading.Event) -> None:
        request = SendNodeHeartbeatRequest(
            node=Node(node_id=self.node_id), heartbeat_interval=HEARTBEAT_MIN_INTERVAL
        )
        while not left.wait(HEARTBEAT_SECONDS):
            with suppress(*FAULTS, RuntimeError):  # RuntimeError: the client has just closed
                self._client.SendNodeHeartbeat(request)
