"""The SuperLink: its process, its register of hospitals, and a run whose ServerApp is this process."""

import hashlib
import io
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.common.constant import SUPERLINK_NODE_ID, Status
from flwr.common.serde import run_from_proto
from flwr.proto.control_pb2 import (
    ListNodesRequest,
    ListRunsRequest,
    RegisterNodeRequest,
    StartRunRequest,
    StopRunRequest,
)
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import Message as PackedMessage
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    GetNodesRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    PushAppMessagesRequest,
    SendTaskHeartbeatRequest,
)
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity

from protocols.disk.storage import storage_errors
from protocols.transport.connections import connect_locally
from protocols.transport.messages import identify
from protocols.transport.terms import HEARTBEAT_SECONDS

LOOPBACK = "127.0.0.1"
START_SECONDS = 180
TTL_SECONDS = 365 * 24 * 3600

#: Flower starts no run without a bundle. This one holds no code, and nobody installs it.
EMPTY_BUNDLE = {
    "pyproject.toml": b"""
[project]
name = "fedpate"
version = "0.0.0"
[tool.flwr.app]
publisher = "fedpate"
components = { serverapp = "none:app", clientapp = "none:app" }
"""
}


class SuperLink:
    """Runs with process isolation and no SuperExec, so it never executes an app bundle.

    Its Control and Runtime APIs have no authentication. So it listens on no port, only on a Unix
    socket in a folder that no other user can enter. Its state is in memory: the journal and the
    ledgers hold all that must last, and its database took longer than the rest of a study.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        with storage_errors(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A socket's path holds about 100 bytes, which `folder` alone may exceed.
        self._sockets = tempfile.TemporaryDirectory(prefix="fedpate-")
        self.socket = Path(self._sockets.name) / "link"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Start it, or start it afresh with no nodes and no runs, and wait until it answers."""
        self.stop()
        command = [
            *(sys.executable, "-P", "-m", "protocols.transport.superlink_main", str(self.socket)),
            *("--insecure", "--database", FLWR_IN_MEMORY_DB_NAME, "--isolation", "process"),
            "--disable-runtime-dependency-installation",
        ]
        log = self.folder / "superlink.log"
        direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        with storage_errors(self.folder), log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**direct, "FLWR_HOME": str(self.folder), "FLWR_LOG_LEVEL": "ERROR"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            (self.folder / "superlink.pid").write_text(str(self._process.pid))
        deadline = time.monotonic() + START_SECONDS
        with self.control() as control:
            while self.running and time.monotonic() < deadline:
                try:
                    control.ListNodes(ListNodesRequest())
                except httpx.TransportError:
                    time.sleep(0.1)
                else:
                    return
        raise httpx.ConnectError(f"it did not start; see {log}")

    def stop(self) -> None:
        if self._process is not None:
            with self._process as process:  # closes its input, which ends it in any case
                process.terminate()
                try:
                    process.wait(5)
                except subprocess.TimeoutExpired:
                    process.kill()
            self._process = None
            (self.folder / "superlink.pid").unlink(missing_ok=True)

    def close(self) -> None:
        self.stop()
        self._sockets.cleanup()

    def control(self) -> ControlHttpClient:
        return connect_locally(ControlHttpClient, self.socket)

    def register(self, roster: Mapping[str, EllipticCurvePublicKey]) -> dict[str, int]:
        """Register each hospital's key, once, and return its node id until the next `start`."""
        ids = {}
        with self.control() as control:
            nodes = control.ListNodes(ListNodesRequest()).nodes_info
            known = {node.public_key: node.node_id for node in nodes}
            for name, key in roster.items():
                pem = public_key_to_bytes(key)
                if pem not in known:
                    known[pem] = control.RegisterNode(RegisterNodeRequest(public_key=pem)).node_id
                ids[name] = known[pem]
        return ids


def free_port() -> int:
    """A loopback port that nothing listens on at this moment."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


class SuperLinkRun:
    """Stops earlier runs, which drops their messages, then starts a run and claims its task."""

    def __init__(self, link: SuperLink, *, bundle: dict[str, bytes] = EMPTY_BUNDLE) -> None:
        with link.control() as control:
            for run_id, run in control.ListRuns(ListRunsRequest()).run_dict.items():
                if run.status.status != Status.FINISHED:
                    control.StopRun(StopRunRequest(run_id=run_id))
            control.StartRun(StartRunRequest(fab=_fab(bundle)))
        with connect_locally(RuntimeHttpClient, link.socket) as runtime:
            wanted = AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
            self.token = runtime.AcquireTask(wanted).token
        self._runtime = connect_locally(
            RuntimeHttpClient, link.socket, [RuntimeTokenHttpInterceptor(self.token)]
        )
        task = self._runtime.PullTaskInput(PullTaskInputRequest())
        self.run = run_from_proto(task.run)
        self._closed = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()
        TaskIdentity.task_id = task.task_id
        TaskIdentity.run_id = self.run.run_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID

    def online(self) -> dict[int, str]:
        """The connected nodes, each with the time at which it last joined."""
        nodes = self._runtime.GetNodes(GetNodesRequest()).nodes
        return {node.node_id: node.last_activated_at for node in nodes}

    def push(self, messages: Sequence[tuple[PackedMessage, int]]) -> list[str]:
        """Send a copy of each message to its node in this run, and return the copies' ids."""
        request = PushAppMessagesRequest()
        for packed, node_id in messages:
            request.message_object_trees.append(identify(packed))
            packed.metadata.dst_node_id = node_id
            packed.metadata.run_id = self.run.run_id
            packed.metadata.created_at = time.time()
            packed.metadata.ttl = TTL_SECONDS
            request.messages_list.append(packed)
        self._runtime.PushMessages(request)
        return [tree.object_id for tree in request.message_object_trees]

    def pull(self, ids: Collection[str]) -> list[PackedMessage]:
        """The replies to these copies that have arrived, and the SuperLink's notices of loss."""
        found = self._runtime.PullMessages(PullAppMessagesRequest(message_ids=ids)).messages_list
        return [packed for packed in found if packed.metadata.reply_to_message_id in ids]

    def close(self) -> None:
        self._closed.set()
        self._runtime.close()

    def _beat(self) -> None:
        """After a minute without a heartbeat, the SuperLink ends the run and refuses our calls."""
        while not self._closed.wait(HEARTBEAT_SECONDS):
            with suppress(httpx.HTTPError, RuntimeError):  # RuntimeError: it has just closed
                self._runtime.SendTaskHeartbeat(SendTaskHeartbeatRequest())


def _fab(files: dict[str, bytes]) -> Fab:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return Fab(hash_str=hashlib.sha256(buffer.getvalue()).hexdigest(), content=buffer.getvalue())


def exit_with_parent() -> None:
    """End this process when its standard input closes, as a pipe does when its writer dies."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
