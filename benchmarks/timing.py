"""Timing for the training benchmarks."""

import argparse
import math
import time
from collections.abc import Callable, Iterable

import pandas as pd
import torch

from benchmarks.manual import add_write_option, publish


def publish_speed_ups(
    description: str | None, name: str, rows: Callable[[torch.device], Iterable[dict[str, str]]]
) -> None:
    """Run a training benchmark's command line. `name` is its table's in docs/benchmarks.md."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads, for both sides")
    add_write_option(parser)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    device = torch.device(options.device)
    print(f"Timing {name} {describe(device)}", flush=True)
    publish(pd.DataFrame(rows(device)), "benchmarks.md", name, write=options.write)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"on {torch.cuda.get_device_name(device)}"
    return f"on {torch.get_num_threads()} CPU thread(s)"


def least_seconds(
    setups: dict[str, Callable[[], Callable[[], object]]], device: torch.device, *, repeats: int
) -> dict[str, float]:
    """The best time of the function that each setup returns. Rivals take turns."""
    # One thread's CPU time is its wall time on an idle machine, and is steadier on a busy one.
    alone = device.type == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    best = dict.fromkeys(setups, math.inf)
    for _ in range(repeats):
        for name, setup in setups.items():
            run = setup()
            torch.get_device_module(device).synchronize()
            started = clock()
            run()
            torch.get_device_module(device).synchronize()
            best[name] = min(best[name], clock() - started)
    return best
