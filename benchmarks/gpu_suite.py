"""Run the CUDA tests and each table of gpu.py within 9 minutes. Other options, such as --data, go to gpu.py.

Each part runs alone in its own process, so that neither a failure nor a timeout affects the others.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIMEOUT_SECONDS = {"tests": 110, "passes": 90, "training": 90, "audit": 240}


def build_command(part: str, options: list[str]) -> list[str]:
    if part == "tests":
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda", str(ROOT / "tests")]
    return [sys.executable, str(ROOT / "benchmarks" / "gpu.py"), part, *options]


def run_part(part: str, options: list[str]) -> int:
    """Return the part's exit status, which is negative after a timeout."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(build_command(part, options), env=environment, process_group=0)
    try:
        return process.wait(TIMEOUT_SECONDS[part])
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
        os.killpg(process.pid, signal.SIGKILL)  # Its worker processes would otherwise keep using the GPU.
        if isinstance(error, KeyboardInterrupt):
            raise
        return process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(TIMEOUT_SECONDS), default=list(TIMEOUT_SECONDS))
    arguments, options = parser.parse_known_args()
    statuses = []
    for part in arguments.parts:
        start = time.perf_counter()
        statuses.append(run_part(part, options))
        print(f"== {part}: exit status {statuses[-1]} after {time.perf_counter() - start:.0f} s\n", flush=True)
    sys.exit(any(statuses))
