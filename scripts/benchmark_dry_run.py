"""How long a dry run of the largest matrix takes.

python scripts/benchmark_dry_run.py --build cpu
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from forkctl.measure.plan.limits import MAX_CELLS

MATRICES = {
    "2 cells": "env: {A: [1, 2]}",
    f"{MAX_CELLS:,} values of a variable": f"env: {{A: {list(range(MAX_CELLS))}}}",
    f"{MAX_CELLS:,} cells of depths, flags and an option's variable": (
        f"depth: {list(range(10))}\nenv: {{LLAMA_ARG_THREADS: {list(range(1, 11))}}}\n"
        f"flags: {{ub: {list(range(32, 32 + MAX_CELLS // 100))}}}\nargs: -fa on -ctk q8_0"
    ),
}


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    _, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "matrix.yaml")
        for name, text in MATRICES.items():
            file.write_text(text)
            wall, cpu = time.perf_counter(), cpu_seconds()
            command = [sys.executable, "-m", "forkctl", "run", file, "--dry-run", *options]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(f"{name}: {time.perf_counter() - wall:.1f} s, {cpu_seconds() - cpu:.1f} s of CPU")


if __name__ == "__main__":
    main()
