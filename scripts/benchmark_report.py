"""What `forkctl report` costs on long runs: time, memory and size, and how they grow.

    python scripts/benchmark_report.py [--cells 20] [--measurements 500 1000 2000]

The runs are invented, with 4,096 token times a measurement and a known number of stalls.
It exits with 1 if a limit is broken or a stall is lost.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from forkctl.runs.folder import RunFolder
from forkctl.runs.record import Cell, Machine, Manifest, Measurement, Sample, Settings, Stream

TOKENS = 4096
CELLS_A_WORKLOAD = 5
MOST_SECONDS, MOST_MEMORY, MOST_HTML = 10, 500e6, 10e6


def write_run(path, measurements, cell_count):
    """Returns the number of stalls: two at each boundary, and one token in 500 at random."""
    cells = []
    for number in range(cell_count):
        workload, variant = divmod(number, CELLS_A_WORKLOAD)
        common = {"driver": "server", "model": "synth:small", "generate": TOKENS, "build": "cuda"}
        settings = Settings(**common, depth=workload * 8192, env={"VARIANT": str(variant)})
        cells.append(
            Cell(id=str(number), settings=settings, baseline=str(number - variant) if variant else None)
        )
    manifest = Manifest(
        forkctl="0",
        created="",
        command=("forkctl", "run"),
        matrix={},
        seed=0,
        rounds=measurements // cell_count,
        cells=tuple(cells),
        builds={},
        models={},
        machine=Machine(host="", system="", cpu="", cpus=1, memory_bytes=0),
    )
    folder, rng, stalls = RunFolder.create(path, manifest), np.random.default_rng(0), 0
    counts = np.arange(1, TOKENS + 1)
    for number in range(measurements):
        round, index = divmod(number, cell_count)
        slow = np.isin(counts % 256, (2, 3)) | (rng.random(TOKENS) < 0.002)
        waits = rng.normal(2000, 20) * rng.normal(1, 0.02, TOKENS) + slow * rng.uniform(2000, 9000, TOKENS)
        stalls += int(slow[1:].sum())
        stream = Stream(start=cells[index].settings.depth, counts=counts, times_us=waits.cumsum())
        sample = Sample(tokens_per_second=1e6 / waits.mean(), streams=(stream,), pad=256)
        folder.save(
            Measurement(cell=str(index), round=round, sitting="a", started=0, seconds=1, sample=sample)
        )
    return stalls


def report(run, format, output):
    """The wall time, CPU time and peak memory of the real command."""
    started = time.monotonic()
    child = subprocess.Popen(
        [sys.executable, "-m", "forkctl", "report", run, "--format", format, "-o", output]
    )
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"forkctl report --format {format} failed")
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=20)
    parser.add_argument("--measurements", type=int, nargs="+", default=[500, 1000, 2000])
    options = parser.parse_args()
    print(f"{options.cells} cells; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} CPUs\n")
    print("| Measurements | Format | Wall s | CPU s | Memory MB | Size MB |\n|---|---|---|---|---|---|")
    problems = []
    for measurements in options.measurements:
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            planted = write_run(run, measurements, options.cells)
            for format in ("table", "json", "html"):
                output = Path(folder, format)
                wall, cpu, memory = report(run, format, output)
                size = output.stat().st_size
                print(
                    f"| {measurements:,} | {format} | {wall:.1f} | {cpu:.1f} | {memory / 1e6:.0f} "
                    f"| {size / 1e6:.2f} |",
                    flush=True,
                )
                too_large = format == "html" and size > MOST_HTML
                if measurements <= 2000 and (wall > MOST_SECONDS or memory > MOST_MEMORY or too_large):
                    problems.append(f"{format} of {measurements:,} measurements is over a limit.")
            cells = json.loads(Path(folder, "json").read_text())["cells"]
            found = sum(cell["latency"]["stalls"] for cell in cells if cell["latency"])
            if found != planted:
                problems.append(f"Found {found:,} of {planted:,} stalls.")
    print("", *problems or [f"Within the limits, and all {planted:,} stalls were found."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    raise SystemExit(main())
