"""What a round of GRU-D's graded votes asks of a device: python -m benchmarks.network_votes

One hospital with 1,200 made-up ICU stays answers a real request. Every call to torch's dispatcher
is a tensor operation, and every read of a tensor's values is a sync.
"""

import argparse
import time
import warnings
from collections import Counter
from collections.abc import Callable
from unittest.mock import patch

import pandas as pd
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fedpate
from benchmarks.manual import add_write_option, publish
from simulations.synthetic_icu import synthetic_icu
from teacher_node.handlers import networks
from teacher_node.kernel.work import bounded_work

PATIENTS = 1_200
READS = {"numpy", "__array__", "item", "tolist", "equal", "nonzero", "__bool__", "__float__"}


def last_round(window: int) -> Callable[[], object]:
    """Run a study, and return the hospital's work on its last round."""
    cohort, handler, asked = (
        synthetic_icu(patients=2 * PATIENTS + 300, hours=window),
        networks.network_votes,
        [],
    )
    stays = cohort.stays[["stay", "age", "died"]]
    with patch.object(networks, "network_votes", lambda *own: asked.append(own) or handler(*own)):
        fedpate.simulate(
            [stays[:PATIENTS], stays[PATIENTS : 2 * PATIENTS]],
            pool=stays[2 * PATIENTS :].drop(columns="died"),
            events=cohort.events,
            record="stay",
            label="died",
            window=window,
            student_model="grud",
            rounds=2,
            validation=0,
            seed=0,
        )
    return lambda: bounded_work(handler, *asked[-1])()


def measured(work: Callable[[], object]) -> dict[str, str]:
    counts = Counter[str]()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            counts["Tensor operations"] += 1
            return operation(*args, **(kwargs or {}))

    class Syncs(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts["Syncs"] += function.__name__ in READS
            return function(*args, **(kwargs or {}))

    with Operations(), Syncs():
        work()
    started = time.process_time()
    work()
    seconds = time.process_time() - started
    return {name: f"{count:,}" for name, count in counts.items()} | {
        "CPU seconds": f"{seconds:.2f}"
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_write_option(parser)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = [{"Hours": window} | measured(last_round(window)) for window in (24, 48)]
    publish(pd.DataFrame(rows), "devices.md", "network votes", write=options.write)


if __name__ == "__main__":
    main()
