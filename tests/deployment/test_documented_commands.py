"""Every command in docs/deployment.md, as it is written there but for the address."""

import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from glob import glob
from ipaddress import ip_address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.loopback import COORDINATOR
from fedpate.received import take_results
from protocols.study.cards import private_pem
from protocols.study.study_file import read_study
from protocols.transport.superlink import free_port
from student.student import Student
from teacher_node.site.folder import Site
from teacher_node.site.serving import serve
from tests.cohorts import patients, pool
from tests.deployment.parties import deployment, probes, start_probed, tables

ROOT = Path(__file__).resolve().parents[2]
#: For each section, its commands in order, with whether the coordinator runs them.
SECTIONS = {
    section.partition("\n")[0]: commands
    for section in (ROOT / "docs/deployment.md").read_text().split("\n## ")
    if (
        commands := [
            (who == "the coordinator", line)
            for who, block in re.findall(r"```sh\n# At (.*)\n([^`]*)```", section)
            for line in block.replace("\\\n", "").splitlines()
        ]
    )
}


@pytest.fixture
def typed(cli, monkeypatch):
    """Runs a documented line in a party's folder, answering yes to any question."""

    def run(folder, line):
        monkeypatch.chdir(folder)
        monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
        words = [each for word in shlex.split(line)[1:] for each in glob(word) or [word]]  # noqa: PTH207
        status, out, err = cli(*words)
        assert status == 0, err
        return out + err

    return run


def can_trace():
    return (
        shutil.which("strace")
        and not subprocess.run(["strace", "true"], capture_output=True).returncode
    )


def test_every_section_with_commands_is_run_here():
    assert list(SECTIONS) == ["Run a study", "Certificates", "When too few hospitals are left"]
    text = (ROOT / "docs/deployment.md").read_text()
    assert text.count("```sh") == text.count("```sh\n# At ")


def test_a_study_runs_and_nothing_connects_outside(typed, tmp_path):
    hospitals, port = tables(["North", "South", "West"]), free_port()
    (home := tmp_path / COORDINATOR).mkdir()
    pool().to_csv(home / "pool.csv", index=False)
    for name, table in hospitals.items():
        (tmp_path / name).mkdir()
        table.to_csv(tmp_path / name / "records.csv", index=False)
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    trace = ["strace", "-f", "--seccomp-bpf", "-s0", "-e", calls, "-o", "trace"] * bool(can_trace())
    running, said = [], ""
    try:
        for coordinating, line in SECTIONS["Run a study"]:
            line = line.replace("fedpate.example.org:8443", f"127.0.0.1:{port}")
            for name in [COORDINATOR] if coordinating else hospitals:
                if " site run" in line or " aggregate" in line:
                    words = [*trace, sys.executable, "-m", *shlex.split(line)]
                    running.append(subprocess.Popen(words, cwd=tmp_path / name, process_group=0))
                else:
                    said = typed(tmp_path / name, line.replace("North", name))
                if " site init" in line:
                    shutil.copy(tmp_path / name / "site/card.toml", home / f"{name.lower()}.toml")
                for other in hospitals if " study init" in line else ():
                    shutil.copy(home / "study.toml", tmp_path / other)
            if " aggregate" in line:
                assert [process.wait(240) for process in reversed(running)] == [0] * 4
    finally:
        for process in running:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert "ε = 3 of 8" in said
    assert "finished" in said
    assert {"student", "labels.csv", "labelled_pool.csv", "privacy.json", "report.html"} <= {
        path.name for path in (home / "run").iterdir()
    }
    assert "already holds" in typed(home, "fedpate aggregate study.toml --out run")
    typed(home, "fedpate aggregate study.toml --out again")  # from the journal, with nobody there
    assert (home / "again/labels.csv").read_text() == (home / "run/labels.csv").read_text()
    if not trace:
        pytest.skip("the study ran, but its connections cannot be traced without strace")
    for name in (COORDINATOR, *hospitals):
        text = (tmp_path / name / "trace").read_text()
        addresses = re.findall(r"(\w+)\(.*AF_INET6?, sin6?_port=htons\((\d+)\).*?\"(.*?)\"", text)
        reached = {(host, int(at)) for call, at, host in addresses if call != "bind"}
        if name == COORDINATOR:
            assert not reached
            assert [int(at) for _, at, _ in addresses if int(at)] == [port], "it binds no other"
        else:
            assert reached == {("127.0.0.1", port)}
            assert not [at for call, at, _ in addresses if call == "bind" and int(at)]


def institution(folder):
    """An authority, and a certificate that it has signed."""
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("ca", "chain")}
    names = {name: x509.Name.from_rfc4514_string(f"CN={name}") for name in keys}
    now, host = datetime.now(UTC), x509.IPAddress(ip_address("127.0.0.1"))
    for name, key in keys.items():
        days = now - timedelta(1), now + timedelta(1)
        certificate = (
            x509.CertificateBuilder(names["ca"], names[name], key.public_key(), 1, *days)
            .add_extension(x509.BasicConstraints(name == "ca", None), critical=True)
            .add_extension(x509.SubjectAlternativeName([host]), critical=False)
            .sign(keys["ca"], hashes.SHA256())
        )
        (folder / f"{name}.pem").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    (folder / "key.pem").write_bytes(private_pem(keys["chain"]))


def test_an_institutions_certificate_is_served(typed, cli, tmp_path):
    parties = deployment(tmp_path, "--rounds", 1, names="AB", approved=False)
    institution(parties.home)
    (_, redraft), (_, aggregate) = SECTIONS["Certificates"]
    typed(parties.home, redraft)
    assert "--certificate and --key" in cli("aggregate", "study.toml", "--out", "run")[2]
    parties.approve()
    with ThreadPoolExecutor() as threads:
        for name in parties.names:
            threads.submit(
                serve,
                Site(parties.site_folder(name)),
                None,
                take_results=take_results,
                device="cpu",
                health_port=None,
                patience=120,
            )
        typed(parties.home, aggregate)
    assert parties.ledger("A")["studies"][0]["state"] == "finished"


def test_the_finished_rounds_are_kept_when_too_few_are_left(typed, tmp_path):
    with deployment(tmp_path, "--rounds", 3, names=["North", "West"]) as parties:
        third = [at for at, step in enumerate(read_study(parties.study).plan) if step.is_round][2]
        (probes(parties, "West") / f"received-{third}").touch()
        for name in (COORDINATOR, *parties.names):
            start_probed(parties, name)
        parties.wait_until((probes(parties, "West") / f"received-{third}.reached").exists)
        parties.processes["West"].terminate()
        parties.wait_until(lambda: "Awaiting: West (not connected)" in parties.log(COORDINATOR))
        (pid,) = parties.home.rglob("superlink.pid")
        superlink = int(pid.read_text())
        for process in parties.processes.values():
            process.terminate()
        parties.finish()
    assert "Stopped by SIGTERM" in parties.log(COORDINATOR)
    with pytest.raises(ProcessLookupError):
        os.kill(superlink, 0)

    said = ""
    for coordinating, line in SECTIONS["When too few hospitals are left"]:
        for path in parties.home.glob("study*.toml"):
            shutil.copy(path, tmp_path / "North")
        said += typed(parties.home if coordinating else tmp_path / "North", line)
    assert SECTIONS["When too few hospitals are left"][1][1] in said
    assert "stopped after 2 of its 3 rounds" in said
    assert "take those patients to at most ε = 6" in said
    assert len(Student.load(parties.home / "partial").predict_proba(patients(50))) == 50
    assert json.loads((parties.home / "partial/privacy.json").read_text())["epsilon"] <= 3
    assert [each.name for each in read_study(parties.home / "study-2.toml").hospitals] == ["North"]
    ledger = parties.ledger("North")
    assert [each["state"] for each in ledger["studies"]] == ["withdrawn", "open"]
    assert 4 < ledger["most_spent"]["epsilon"] < 5


@pytest.mark.parametrize("unit", sorted((ROOT / "deploy").glob("*.service")), ids=lambda p: p.stem)
def test_a_systemd_unit_starts_a_real_command(unit, cli):
    assert "\nRestartPreventExitStatus=1 " in unit.read_text(), "an error must not restart it"
    assert ("\nAmbientCapabilities=CAP_NET_BIND" in unit.read_text()) == ("aggregate" in unit.name)
    (line,) = re.findall("^ExecStart=(.*)", unit.read_text(), re.MULTILINE)
    status, _, err = cli(*shlex.split(line)[1:])
    assert status == 1, "its words are understood, and only its files are missing"
    assert re.search("cannot be read as a study|not a hospital's folder", err)
