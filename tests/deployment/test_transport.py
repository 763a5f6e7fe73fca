"""The node, the front and the grid against a real SuperLink, with a toy app."""

import logging
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

import protocols.transport  # noqa: F401

# isort: split
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto
from flwr.proto.control_pb2 import ListRunsRequest, StopRunRequest

from fedpate.doctor.machine import check_coordinator
from protocols.errors import InputError
from protocols.limits import MAX_REPLY_BYTES
from protocols.study.study import Coordinator
from protocols.transport import certificates, connections, superlink_grid
from protocols.transport.certificates import make_certificate
from protocols.transport.connections import proxy_for
from protocols.transport.fleet import Fleet
from protocols.transport.messages import pack
from protocols.transport.node import run_node
from protocols.transport.superlink import EMPTY_BUNDLE, SuperLinkRun, free_port
from protocols.transport.superlink_grid import open_grid
from tests.deployment.parties import MARKER, https_proxy

NUMBERS = np.array([2**62 - 1, -5, 0])

app = ClientApp()


@app.query("double")
def double(message, context):
    return Message(records(2 * numbers(message)), reply_to=message)


@app.query("fail")
def fail(message, context):
    raise KeyError(MARKER)


def records(values):
    return RecordDict({"numbers": ArrayRecord({"values": Array(values)})})


def numbers(message):
    return message.content["numbers"]["values"].numpy()


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    """Hospital `steady` runs a node. The tests play `manual` themselves."""
    folder = tmp_path_factory.mktemp("transport")
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("steady", "manual")}
    certificate = make_certificate(folder / "tls", host="127.0.0.1")
    roster = {name: key.public_key() for name, key in keys.items()}
    seen = []
    with (
        ThreadPoolExecutor(1) as threads,
        open_grid(
            folder / "link",
            study="study",
            roster=roster,
            certificate=certificate,
            host="127.0.0.1",
            port=0,
            watch=seen.append,
        ) as grid,
    ):
        address, authority = f"127.0.0.1:{grid.front.port}", certificate.chain.read_text()

        def fleet(name="manual", address=address, **changes):
            settings = {"key": keys[name], "authority": authority, "id_file": folder / name}
            return Fleet(address, **{"study": "study"} | settings | changes)

        def ask(name, query="double", values=NUMBERS):
            (node,) = (node for node, known in grid.names.items() if known == name)
            return grid.push_messages([Message(records(values), node, f"query.{query}")])

        steady = threads.submit(run_node, app, fleet("steady"))
        yield SimpleNamespace(
            grid=grid, fleet=fleet, ask=ask, folder=folder, address=address, seen=seen,
            authority=authority, roster=roster,
        )  # fmt: skip
        grid.front.dismiss([])
        assert steady.result(timeout=60)


def reply_to(federation, ids):
    for _ in range(120):
        if replies := federation.grid.pull_messages(ids):
            (reply,) = replies
            assert [reply.metadata.reply_to_message_id] == ids
            return reply
    raise AssertionError("no reply")


def next_request(federation, fleet):
    federation.grid.pull_messages([])
    return fleet.receive()


def test_int64_arrives_exact(federation):
    reply = reply_to(federation, federation.ask("steady"))
    np.testing.assert_array_equal(numbers(reply), 2 * NUMBERS)


def test_a_reply_at_the_limit_passes_and_stays_out_of_the_superlink(federation, monkeypatch):
    values, carried, opened = np.arange(MAX_REPLY_BYTES // 8), [], superlink_grid._opened
    monkeypatch.setattr(
        superlink_grid,
        "_opened",
        lambda own, rest: carried.append(own.ByteSize()) or opened(own, rest),
    )
    reply = reply_to(federation, federation.ask("steady", values=values))
    np.testing.assert_array_equal(numbers(reply), 2 * values)
    assert 0 < sum(carried) < 2**12
    assert not federation.grid.front.contents


def test_a_large_request_that_was_cancelled_is_skipped(federation):
    with closing(federation.fleet()) as fleet, fleet.joined():
        federation.grid.cancel(federation.ask("manual", values=np.arange(100_000)))
        assert fleet.receive() is None


@pytest.mark.parametrize("query", ["fail", "unknown"])
def test_an_exception_stays_at_the_hospital(federation, query, caplog):
    reply = reply_to(federation, federation.ask("steady", query))
    assert reply.error.reason == "failed"
    assert "Could not take a message" in caplog.text
    assert MARKER not in caplog.text
    for path in (federation.folder / "link").rglob("*.*"):
        assert MARKER.encode() not in path.read_bytes()


def test_a_request_waits_for_an_absent_hospital_and_outlives_its_crash(federation):
    ids = federation.ask("manual")
    assert federation.grid.pull_messages(ids) == []
    assert federation.seen[-1].absent == federation.seen[-1].awaited == ("manual",)
    crashed = federation.fleet()
    with crashed.joined():
        assert next_request(federation, crashed) is not None  # taken, and never answered
    with closing(federation.fleet()) as restarted, restarted.joined():
        restarted.send(app(next_request(federation, restarted), None))
        np.testing.assert_array_equal(numbers(reply_to(federation, ids)), 2 * NUMBERS)


def test_a_poll_in_place_of_a_reply_prompts_a_copy_and_one_reply_comes_out(federation, monkeypatch):
    monkeypatch.setattr(superlink_grid, "RESEND_SECONDS", 0)
    monkeypatch.setattr("protocols.transport.front.HOLD_SECONDS", 0.2)
    with closing(federation.fleet()) as fleet, fleet.joined():
        ids = federation.ask("manual")
        first = fleet.receive()
        assert next_request(federation, fleet) is None, "while it works, it is sent nothing"
        second = next_request(federation, fleet)
        assert first.metadata.message_id != second.metadata.message_id
        fleet.send(app(first, None))
        fleet.send(app(second, None))
        reply_to(federation, ids)
        assert federation.grid.pull_messages(ids) == []


def test_a_killed_superlink_is_started_again(federation):
    names = dict(federation.grid.names)
    os.kill(int((federation.folder / "link/superlink.pid").read_text()), signal.SIGKILL)
    reply = reply_to(federation, federation.ask("steady"))
    np.testing.assert_array_equal(numbers(reply), 2 * NUMBERS)
    assert federation.grid.names == names


def test_a_run_that_ended_is_replaced(federation):
    old = federation.grid.run.run_id
    with federation.grid.link.control() as control:
        control.StopRun(StopRunRequest(run_id=old))
        reply_to(federation, federation.ask("steady"))
        assert federation.grid.run.run_id in set(control.ListRuns(ListRunsRequest()).run_dict) - {
            old
        }


def test_a_shipped_bundle_is_neither_fetched_nor_run(federation):
    trace = federation.folder / "ran"
    bundle = {**EMPTY_BUNDLE, "none.py": f"open({str(trace)!r}, 'w')\napp = None".encode()}
    node = federation.grid.link.register(federation.roster)["steady"]
    with closing(SuperLinkRun(federation.grid.link, bundle=bundle)) as run:
        [copy] = run.push([(pack(Message(records(NUMBERS), node, "query.double"))[0], node)])
        federation.grid.front.ring("steady")
        while not (replies := run.pull([copy])):
            time.sleep(0.1)
    np.testing.assert_array_equal(numbers(message_from_proto(replies[0])), 2 * NUMBERS)
    assert not trace.exists()
    assert run.run.fab_hash not in ("", federation.grid.run.fab_hash), "the bundle was shipped"


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/control/list-nodes",
        "/v1/runtime/acquire-task",
        "/v1/fleet/%2e%2e/control/list-nodes",
        "/v1/fleet/get-fab",
        "/v1/fleet/register-node",
        "/docs",
        "/health",
    ],
)
def test_only_the_nodes_own_calls_pass_the_front(federation, path):
    with closing(federation.fleet()) as fleet, pytest.raises(httpx.HTTPStatusError) as refusal:
        fleet._client._unary_unary(
            path=path, rpc_method="", request=ListRunsRequest(), response_type=ListRunsRequest
        )
    assert (refusal.value.response.status_code, refusal.value.response.content) == (404, b"")


def test_the_front_speaks_no_plaintext(federation):
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://{federation.address}/v1/fleet/pull-messages", trust_env=False)


def test_an_unregistered_node_is_refused(federation, tmp_path):
    stranger = {"key": ec.generate_private_key(ec.SECP256R1()), "id_file": tmp_path / "id"}
    with pytest.raises(InputError, match="not on the roster"):
        run_node(app, federation.fleet(**stranger))


def test_the_superlink_has_no_port_and_only_its_owner_can_reach_its_socket(federation):
    process = psutil.Process(int((federation.folder / "link/superlink.pid").read_text()))
    socket = federation.grid.link.socket
    assert not process.net_connections("inet")
    assert {each.laddr for each in process.net_connections("unix")} - {""} == {str(socket)}
    assert socket.parent.stat().st_mode & 0o077 == 0


def test_a_hospital_that_asks_for_another_study_waits(federation, caplog):
    assert not run_node(app, federation.fleet(study="other"), patience=lambda: 0)
    assert "serving another study" in caplog.text


def test_the_certificate_of_another_approved_study_is_not_blamed(federation, tmp_path, caplog):
    own = make_certificate(tmp_path, host="127.0.0.1").chain.read_text()
    fleet = federation.fleet(authority=own, other_authorities=[federation.authority])
    assert not run_node(app, fleet, patience=lambda: 0)
    assert "serving another study" in caplog.text


def test_only_a_hospital_that_is_there_answers_the_roll(federation):
    grid, called = federation.grid, time.monotonic()
    nodes = {name: node for node, name in grid.names.items()}
    grid.call_roll()
    while grid.last_heard(nodes["steady"]) < called:
        grid.pull_messages([])
    assert grid.last_heard(nodes["manual"]) < called


def test_a_rostered_key_needs_its_signature(federation, monkeypatch):
    monkeypatch.setattr("protocols.transport.fleet.sign_message", lambda *_: b"x")
    fleet = federation.fleet()
    with closing(fleet), pytest.raises(httpx.HTTPStatusError, match="401"), fleet.joined():
        pass


def test_another_certificate_is_refused(federation, tmp_path):
    other = make_certificate(tmp_path, host="127.0.0.1").chain.read_text()
    with pytest.raises(InputError, match="certificate is not one that the study trusts"):
        run_node(app, federation.fleet(authority=other))


def test_a_version_mismatch_is_named_on_both_sides(federation, monkeypatch, caplog):
    monkeypatch.setattr(connections, "own_version", lambda: "fedpate/9.9 flwr/1.42")
    with pytest.raises(InputError, match=r"coordinator runs fedpate/\d.*Install the same release"):
        run_node(app, federation.fleet())
    assert "manual runs fedpate/9.9" in caplog.text


def test_clock_skew_is_named(federation, monkeypatch, caplog):
    from protocols.transport import node

    ahead = datetime.now(UTC) + timedelta(minutes=10)
    monkeypatch.setattr(
        node,
        "time",
        SimpleNamespace(time=ahead.timestamp, monotonic=time.monotonic, sleep=time.sleep),
    )
    monkeypatch.setattr(
        "protocols.transport.fleet.now",
        lambda: (
            ahead if threading.current_thread() is threading.main_thread() else datetime.now(UTC)
        ),
    )
    with caplog.at_level(logging.WARNING):
        run_node(app, federation.fleet(), patience=lambda: 0)
    assert "s ahead of the coordinator's" in caplog.text


def test_an_oversized_message_ends_the_node_and_is_not_retried(federation):
    swollen = ClientApp()

    @swollen.query("double")
    def swell(message, context):
        return Message(records(np.zeros(MAX_REPLY_BYTES + 2**14, np.uint8)), reply_to=message)

    ids = federation.ask("manual", values=np.arange(10_000))
    with ThreadPoolExecutor(1) as threads:
        for fleet in (federation.fleet(max_request_bytes=1000), federation.fleet()):
            node = threads.submit(run_node, swollen, fleet)
            while not node.done():
                federation.grid.pull_messages(ids)
            with pytest.raises(InputError, match="over the size limit"):
                node.result()
    federation.grid.cancel(ids)


def test_a_node_connects_through_an_https_proxy(federation, monkeypatch):
    with https_proxy(federation.grid.front.port) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        federation.grid.close()  # The coordinator's own new connections must not use it.
        with closing(federation.fleet()) as fleet, fleet.joined():
            ids = federation.ask("manual")
            fleet.send(app(fleet.receive(), None))
            reply_to(federation, ids)
    assert proxy.asked
    assert all(asked == ["CONNECT", federation.address] for asked in proxy.asked)


@pytest.fixture
def proxies(monkeypatch):
    """Sets these proxy variables, and no other."""

    def use(**variables):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return use


@pytest.mark.parametrize(
    ("address", "exempt"),
    [
        ("[fd00::7]:443", True),
        ("[2001:db8::7]:443", False),
        ("10.1.2.3:443", True),
        ("192.0.2.1:443", False),
        ("fedpate.example.org:443", True),
        ("notexample.org:443", False),
    ],
)
def test_no_proxy_takes_names_and_ranges(proxies, address, exempt):
    proxies(ALL_PROXY="socks5://127.0.0.1:1", NO_PROXY="fd00::/8, 10.0.0.0/8,.example.org")
    assert (proxy_for(address) is None) == exempt


def test_proxy_settings_that_do_not_apply_do_no_harm(federation, proxies):
    proxies(ALL_PROXY="socks4://127.0.0.1:1", NO_PROXY="fd00::/8,127.0.0.0/8")
    federation.grid.close()
    with closing(federation.fleet()) as fleet, fleet.joined():
        ids = federation.ask("manual")
        fleet.send(app(fleet.receive(), None))
        assert (numbers(reply_to(federation, ids)) == 2 * NUMBERS).all()


def test_a_proxy_of_an_unknown_kind_is_named_without_its_password(federation, proxies):
    proxies(ALL_PROXY="socks4://me:secret@127.0.0.1:1")
    with pytest.raises(InputError, match="ALL_PROXY cannot be used") as raised:
        federation.fleet()
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_dead_proxy_is_blamed(federation, proxies, caplog, scheme):
    port = free_port()
    proxies(ALL_PROXY=f"{scheme}://me:secret@127.0.0.1:{port}")
    run_node(app, federation.fleet(), patience=lambda: 0)
    assert f"Cannot reach the proxy at {scheme}://127.0.0.1:{port}" in caplog.text
    assert "secret" not in caplog.text


def test_a_clock_that_is_days_behind_is_blamed(federation, tmp_path, monkeypatch, caplog):
    later = datetime.now(UTC) + timedelta(days=5)
    monkeypatch.setattr(certificates, "datetime", SimpleNamespace(now=lambda _: later))
    certificate = make_certificate(tmp_path, host="127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as threads:

        def shake_hands():
            with suppress(OSError), listener.accept()[0] as connection:
                certificate.server_context().wrap_socket(connection, server_side=True)

        threads.submit(shake_hands)
        fleet = federation.fleet(
            address=f"127.0.0.1:{listener.getsockname()[1]}",
            authority=certificate.chain.read_text(),
            id_file=tmp_path / "id",
        )
        run_node(app, fleet, patience=lambda: 0)
    assert "not valid at this machine's date" in caplog.text


def test_the_doctor_compares_the_clock_with_the_coordinators(federation, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    coordinator = Coordinator(address=federation.address, authority=federation.authority)
    assert "the clocks agree" in check_coordinator(coordinator)
    monkeypatch.setattr(
        "protocols.transport.node.time", SimpleNamespace(**vars(time) | {"time": lambda: 0})
    )
    with pytest.raises(InputError, match="s behind the coordinator's"):
        check_coordinator(coordinator)
