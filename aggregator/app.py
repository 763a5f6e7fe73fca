"""The aggregator's Flower ServerApp."""

import math

from aggregator.journal import Journal
from aggregator.results.run import Run
from aggregator.rounds import run_study
from protocols.observer import Observer
from protocols.records.records import Records
from protocols.study.study import Study
from protocols.transport.exchange import Exchange, RosterGrid
from protocols.transport.local_grid import run_server

# isort: split
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp


def aggregate(
    study: Study,
    pool: Records | None,
    grid: RosterGrid,
    *,
    journal: Journal,
    observer: Observer,
    simulated: bool,
    patience: float = math.inf,
) -> Run:
    """Run the ServerApp to the end of the study. A hospital is awaited for `patience` seconds."""
    runs: list[Run] = []
    app = ServerApp()

    @app.main()
    def main(_grid: Grid, _context: Context) -> None:
        exchange = Exchange(grid, quorum=study.quorum, observer=observer, patience=patience)
        run = run_study(
            study, pool, journal=journal, exchange=exchange, observer=observer, simulated=simulated
        )
        runs.append(run)

    run_server(app, grid)
    return runs[0]
