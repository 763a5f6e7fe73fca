"""Real `site run` processes, against a coordinator that sends whatever it likes."""

import signal
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from aggregator.deployment.state import State
from protocols.privacy.secure_sum import CHECK_WORDS, WORD, GarbledSumError, tally
from protocols.study.cards import node_key
from protocols.study.request import Refusal, RefusedError, Request
from protocols.study.steps import CLIP
from protocols.study.study_file import read_study
from protocols.transport.messages import payload, request_message
from protocols.transport.superlink import free_port
from protocols.transport.superlink_grid import open_grid
from tests.deployment.parties import deployment

# isort: split
import grpc
from flwr.app import ConfigRecord, Message, RecordDict
from grpc_health.v1 import health_pb2, health_pb2_grpc


@pytest.fixture(scope="module")
def cheat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cheat")
    with deployment(folder, "--rounds", 5, names="AB") as parties:
        study, health = read_study(parties.study), free_port()
        parties.start("A", "--health-port", health)
        parties.start("B")
        with open_grid(
            folder / "link",
            study=study.id,
            roster={each.name: node_key(each) for each in study.hospitals},
            certificate=State.beside(parties.study).certificate(study, None),
            host="127.0.0.1",
            port=parties.port,
            watch=parties.check,
        ) as grid:

            def send(messages):
                replies = grid.send_and_receive(messages, timeout=120)
                assert len(replies) == len(messages)
                return sorted(replies, key=lambda reply: grid.names[reply.metadata.src_node_id])

            def ask(*requests):
                """One request for both hospitals, or one for each."""
                pairs = zip((requests * 2)[:2], grid.get_node_ids(), strict=True)
                return send([request_message(*pair) for pair in pairs])

            ask(b"")  # Once both have answered, the front has their nonces.
            yield SimpleNamespace(
                nonces=grid.nonce("A") + grid.nonce("B"),
                parties=parties,
                study=study,
                grid=grid,
                ask=ask,
                send=send,
                health=health,
            )


def votes(cheat, number, seed=0, **changes):
    """A well-formed request for one round, counted from 1."""
    study = cheat.study
    size, rng = len(study.encoding.names) + 1, np.random.default_rng(seed)
    content = {
        "student": np.zeros((1, size)),
        "baseline": np.full((1, 2), 0.5),
        "queries": rng.normal(size=(size, 5)),
    }
    arrays = {name: values.astype(np.float32) for name, values in (content | changes).items()}
    places = [place for place, step in enumerate(study.plan) if step.is_round]
    return Request(study.fingerprint, places[number - 1], arrays, quoted=cheat.nonces)


def total(cheat, replies):
    """In units of the most that one patient can add."""
    payloads = [payload(reply) for reply in replies]
    return tally(payloads, len(payloads[0]) // WORD.itemsize - CHECK_WORDS) / CLIP


def assert_refused(replies, refusal):
    for reply in replies:
        assert (reply.error.code, reply.error.reason) == (refusal, refusal.name)
        with pytest.raises(RefusedError):
            payload(reply)


def begun(cheat):
    return [each["release"] for each in cheat.parties.ledger("A")["studies"][0]["releases"]]


def test_a_release_is_repeated_byte_for_byte_and_never_drawn_again(cheat):
    request = votes(cheat, 1).to_bytes()
    first, again = cheat.ask(request), cheat.ask(request)
    assert list(map(payload, first)) == list(map(payload, again))
    assert np.abs(total(cheat, first)).max() < 10_000
    assert_refused(cheat.ask(votes(cheat, 1, seed=1).to_bytes()), Refusal.SPENT)


def test_different_requests_yield_nothing_usable(cheat):
    replies = cheat.ask(*(votes(cheat, 2, seed).to_bytes() for seed in (0, 1)))
    with pytest.raises(GarbledSumError):
        total(cheat, replies)
    one, other = (np.frombuffer(payload(reply), WORD) for reply in replies)
    for words in (one, other, one + other, one - other):
        assert np.abs(words.astype(np.int64)).min() > 2**32
    assert_refused(cheat.ask(votes(cheat, 2, seed=2).to_bytes()), Refusal.SPENT)


@pytest.mark.parametrize(("release", "weight"), [(3, 3e38), (4, 0.0)])
def test_a_request_crafted_to_break_teachers_gets_a_reply_like_any_other(cheat, release, weight):
    """The weights overflow for some patients and not for others, or the queries are all zero."""
    size = len(cheat.study.encoding.names) + 1
    crafted = {"student": np.full((1, size), weight), "queries": np.full((size, 5), weight)}
    replies = cheat.ask(votes(cheat, release, **crafted).to_bytes())
    assert np.abs(total(cheat, replies)).max() < 10_000


def test_what_is_not_planned_is_refused_and_spends_nothing(cheat):
    study, before = cheat.study, begun(cheat)
    planned, size = votes(cheat, 5), len(study.encoding.names)
    quieter = study.model_copy(
        update={"plan": tuple(step.model_copy(update={"scale": 1e-3}) for step in study.plan)}
    )
    del vars(quieter)["fingerprint"]
    for request, refusal in [
        (replace(planned, study=quieter.fingerprint).to_bytes(), Refusal.UNKNOWN_STUDY),
        (replace(planned, release=len(study.plan)).to_bytes(), Refusal.NOT_PLANNED),
        (votes(cheat, 5, queries=np.zeros((size + 1, 999))).to_bytes(), Refusal.MALFORMED),
        (votes(cheat, 5, queries=np.full((size + 1, 5), np.nan)).to_bytes(), Refusal.MALFORMED),
        (replace(planned, absent=(1,)).to_bytes(), Refusal.WRONG_HOSPITALS),
        (replace(planned, quoted=bytes(32)).to_bytes(), Refusal.OTHER_APPROVAL),
        (planned.to_bytes()[:-9], Refusal.MALFORMED),
        (b"\xff" * 100, Refusal.MALFORMED),
    ]:
        assert_refused(cheat.ask(request), refusal)
    content, node = RecordDict({"noise": ConfigRecord({"scale": 0})}), cheat.grid.get_node_ids()[0]
    assert_refused(cheat.send([Message(content, node, "query.release")]), Refusal.MALFORMED)
    (reply,) = cheat.send([Message(content, node, "train")])
    assert reply.error.reason == "failed"
    assert begun(cheat) == before


def test_a_second_process_on_one_ledger_is_refused(cheat):
    cheat.ask(b"")  # by now the first holds the lock
    words = ["site", "run", "--folder", cheat.parties.site_folder("A")]
    second = subprocess.run([*cheat.parties.program, *words], capture_output=True, timeout=120)
    assert second.returncode == 1
    assert b"already running" in second.stderr


def test_health_is_served_until_a_clean_stop_on_sigterm(cheat):
    cheat.ask(b"")
    with grpc.insecure_channel(f"127.0.0.1:{cheat.health}") as channel:
        request = health_pb2.HealthCheckRequest(service="fedpate.connected")
        status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status
    assert status == health_pb2.HealthCheckResponse.SERVING
    process = cheat.parties.processes["A"]
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 0
    assert "Stopped by SIGTERM" in cheat.parties.log("A")
    assert "Traceback" not in cheat.parties.log("A")
