"""Every speed benchmark, each in a process of its own: `make bench`. `--write` goes to each."""

import subprocess
import sys

SPEED = (
    "speed",
    "linear_teachers",
    "stacked_teachers",
    "dp_sgd",
    "network_votes",
    "reply_time",
    "events_loading",
    "features",
)

if __name__ == "__main__":
    failed = []
    for name in SPEED:
        print(f"\npython -m benchmarks.{name}", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]]).returncode:
            failed.append(name)
    sys.exit(f"\nThese did not finish: {', '.join(failed)}." if failed else 0)
