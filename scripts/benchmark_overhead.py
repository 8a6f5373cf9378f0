"""What forkctl itself costs: its start, its share of a run's wall time, and its client's effect on the server.

python scripts/benchmark_overhead.py --build cuda --model synth:small -o results/noise

The run that it makes is of identical cells, so its report also shows the machine's noise.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from scipy import stats

from forkctl.measure.drivers import _client, _stream, server
from forkctl.measure.execute import lanes
from forkctl.measure.execute.worker import Worker
from forkctl.runs.folder import RunFolder

FORKCTL = [sys.executable, "-m", "forkctl"]


def seconds_of(command):
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def drain(port, body):
    """The least that any client must do: take the bytes off the socket."""
    payload = json.dumps(body | {"stream": True}).encode()
    head = "POST /completion HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
    head += f"Content-Length: {len(payload)}\r\n"
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + payload)
        answer = connection.makefile("rb").read()
    return json.loads(answer.rpartition(b"data: ")[2].partition(b"\n")[0])


def client_effect(folder, pairs):
    """Ratios of the server's own rate, with forkctl reading and with the bare drain, within one process."""
    job = Worker(folder).job(folder.manifest.cells[0], lanes.choose(folder.manifest)[0])
    with (
        job.start(server.command(job), folder.path / "logs/client.log") as child,
        _client.connect(child) as client,
    ):
        port = int(child.wait_for(_client.LISTENING)[1])
        body = {
            "prompt": [300],
            "n_predict": job.settings.generate,
            "ignore_eos": True,
            "cache_prompt": False,
        }
        readers = [lambda: _stream.parse(client.stream(body)[1]).final, lambda: drain(port, body)]
        readers[0]()
        ratios = []
        for pair in range(pairs):
            times = {i: readers[i]()["timings"]["predicted_ms"] for i in ((0, 1), (1, 0))[pair % 2]}
            ratios.append(times[1] / times[0])
    return np.log(ratios)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=12, help="requests with each client")
    options, rest = parser.parse_known_args()

    print(f"forkctl --help: {statistics.median(seconds_of([*FORKCTL, '--help']) for _ in range(9)):.3f} s")

    wall = seconds_of(
        [*FORKCTL, "run", "--env", "REPLICA=a,b,c", "--no-check-output", "-o", options.output, *rest]
    )
    folder = RunFolder.open(options.output)
    measurements = folder.read().measurements
    children = sum(measurement.seconds for measurement in measurements)
    print(
        f"run: {wall:.1f} s for {children:.1f} s in {len(measurements)} children, {wall / children - 1:+.1%}"
    )

    logs = client_effect(folder, options.pairs)
    low, high = np.expm1(stats.ttest_1samp(logs, 0).confidence_interval())
    print(
        f"tokens a second with forkctl's client: {np.expm1(logs.mean()):+.2%} ({low:+.2%} to {high:+.2%}, 95%)"
    )


if __name__ == "__main__":
    main()
