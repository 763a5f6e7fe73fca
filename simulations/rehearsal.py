"""A rehearsal of a deployment on one machine: a process for each hospital, a SuperLink and TLS."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec

from aggregator.app import aggregate
from aggregator.journal import Journal
from aggregator.results.run import Run
from protocols.errors import InputError
from protocols.limits import check_deployable
from protocols.observer import Observer
from protocols.study.cards import NODE_CURVE, private_pem
from protocols.transport.certificates import make_certificate
from protocols.transport.superlink import LOOPBACK, free_port
from protocols.transport.superlink_grid import Attendance, open_grid
from simulations.preparing import Simulation
from simulations.rehearsal_hospital import BRIEF, Brief
from simulations.splitting import Split

MAX_PROCESSES = 50


def rehearse(simulation: Simulation, observer: Observer) -> Run:
    """Run the study with a process for each hospital. A seed gives the local engine's releases."""
    check_deployable()
    study, names = simulation.study, list(simulation.data.hospitals)
    if len(names) > MAX_PROCESSES:
        raise InputError(
            f"--engine superlink starts a process for each hospital: at most {MAX_PROCESSES}, "
            f"and there are {len(names):,}. Group them, or use --engine local."
        )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedpate-")))
        certificate, port = make_certificate(folder / "tls", host=LOOPBACK), free_port()
        keys = {name: ec.generate_private_key(NODE_CURVE) for name in names}
        hospitals = {}
        for number, name in enumerate(names):
            data = simulation.data
            own = Split({name: data.hospitals[name]}, data.pool.take(np.arange(0)), None)
            brief = Brief(
                simulation=replace(simulation, data=own),
                node_key=private_pem(keys[name]),
                address=f"{LOOPBACK}:{port}",
                authority=certificate.chain.read_text(),
            )
            home = folder / f"hospital {number}"
            hospitals[name] = stack.enter_context(_hospital(brief, home, len(names))), home
        connecting = observer.progress("Connecting")

        def watch(now: Attendance) -> None:
            connecting(len(now.connected), len(names))
            for name, (process, home) in hospitals.items():
                if process.poll() is not None:
                    said = (home / "log").read_text(errors="replace").strip().splitlines()[-1:]
                    raise InputError(" ".join([f"The process of {name} ended early.", *said]))

        grid = stack.enter_context(
            open_grid(
                folder / "superlink",
                study=study.id,
                roster={name: key.public_key() for name, key in keys.items()},
                certificate=certificate,
                host=LOOPBACK,
                port=port,
                watch=watch,
            )
        )
        journal = stack.enter_context(closing(Journal(study, folder / "journal.db")))
        pool = simulation.data.pool
        run = aggregate(study, pool, grid, journal=journal, observer=observer, simulated=True)
        grid.front.dismiss(names)
        return run


@contextmanager
def _hospital(brief: Brief, home: Path, hospitals: int) -> Iterator[subprocess.Popen[bytes]]:
    home.mkdir()
    (home / BRIEF).write_bytes(pickle.dumps(brief))  # in a folder that only this user can open
    threads = str(max(1, (os.cpu_count() or 1) // hospitals))
    with (
        (home / "log").open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "simulations.rehearsal_hospital", str(home)],
            env={"OMP_NUM_THREADS": threads, **os.environ, "no_proxy": "*"},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
