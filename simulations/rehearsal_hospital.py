"""One hospital of a rehearsal, as a process. Unlike `site run`, it takes a simulation's seed."""

import pickle
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from protocols.transport.fleet import Fleet
from protocols.transport.node import run_node
from protocols.transport.superlink import exit_with_parent
from simulations.federation import approved_hospital
from simulations.preparing import Simulation
from teacher_node.app import client_app
from teacher_node.kernel.ledger import Ledger
from teacher_node.model_checks import check_models

BRIEF = "brief.pickle"


@dataclass(frozen=True, kw_only=True)
class Brief:
    """What a hospital's process is started with. `simulation` holds only its own records."""

    simulation: Simulation
    node_key: bytes
    address: str
    authority: str


def take_part(home: Path) -> None:
    brief: Brief = pickle.loads((home / BRIEF).read_bytes())
    (name,), key = brief.simulation.data.hospitals, load_pem_private_key(brief.node_key, None)
    assert isinstance(key, EllipticCurvePrivateKey)
    study = brief.simulation.study
    check_models(study, study.running.device)
    with closing(Ledger(home / "ledger.db")) as ledger:
        app = client_app(approved_hospital(brief.simulation, name, ledger).answer, _exit)
        fleet = Fleet(
            brief.address, study=study.id, key=key, authority=brief.authority, id_file=home / "id"
        )
        run_node(app, fleet)


def _exit(error: Exception) -> None:
    """Whoever runs a simulation holds every record already, so a failure need not be hidden."""
    sys.exit(repr(error))


if __name__ == "__main__":
    exit_with_parent()
    take_part(Path(sys.argv[1]))
