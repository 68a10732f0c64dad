"""The CPU benchmarks, each on one thread and in a process of its own: `python -m benchmarks [NAME...]`."""

import os
import subprocess
import sys

NAMES = "read_video", "step", "caching", "data_wait", "forecast", "start_up", "growth", "curation"


def main() -> None:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    if not set(sys.argv[1:]) <= set(NAMES):
        sys.exit(f"{__doc__}\nThe names are {', '.join(NAMES)}.")
    runs = {name: [sys.executable, "-m", f"benchmarks.{name}"] for name in sys.argv[1:] or NAMES}
    if failed := [name for name, command in runs.items() if subprocess.run(command, env=environment).returncode]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
