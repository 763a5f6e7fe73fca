"""Every speed benchmark, each in a process of its own: `make bench`."""

import subprocess
import sys

SPEED = (
    "simulate",
    "linear_teachers",
    "stacked_teachers",
    "dp_sgd",
    "network_votes",
    "deployment",
    "reply_time",
    "release",
    "features",
    "events_loading",
    "scale",
)

if __name__ == "__main__":
    failed = []
    for name in SPEED:
        print(f"\npython -m benchmarks.{name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            failed.append(name)
    sys.exit(f"\nThese did not finish: {', '.join(failed)}." if failed else 0)
