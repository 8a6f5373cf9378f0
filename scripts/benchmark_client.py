"""Whether forkctl's client keeps up: its rates against the server's own clock. Exits 1 past 1%.

python scripts/benchmark_client.py [--build cpu]

A paced server in another process notes when it sends each token, and `forkctl run` measures it by its URL.
With --build, a real llama-server also generates from synth:tiny, and its own timings are the reference.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from forkctl.runs.folder import load_run

LOADS = ((1, 2500), (64, 100))  # streams, and tokens a second in each
SECONDS = 4
TOLERANCE = 0.01


class Paced(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        start, sent = time.perf_counter(), []
        for number in range(count):
            time.sleep(max(0, start + number / self.server.rate - time.perf_counter()))
            sent.append(time.perf_counter())
            self.event({"choices": [{"delta": {"content": f" {number}"}}]})
        self.event({"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": count}})
        if count == SECONDS * self.server.rate:  # not the warm-up
            self.server.sent.put(sent)
        self.wfile.write(b"0\r\n\r\n")

    def event(self, content):
        line = f"data: {json.dumps(content)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def samples(rounds, *words):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "forkctl", "run", "--prompt", 0, "--no-check-output", *words]
        command += ["--rounds", rounds, "-o", folder]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        return [measurement.sample for measurement in load_run(Path(folder)).measurements]


def rate_while_all_run(streams):
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    return sum(start < moment <= end for times in streams for moment in times) / (end - start)


def paced(streams, rate, rounds):
    """For each round, the rate by the client and by the server."""
    context = multiprocessing.get_context("fork")
    with Server(("127.0.0.1", 0), Paced) as server:
        server.rate, server.sent = rate, context.Queue()
        process = context.Process(target=server.serve_forever, daemon=True)
        process.start()
        url = f"http://127.0.0.1:{server.server_port}"
        found = samples(rounds, "--build", url, "--concurrency", streams, "--generate", SECONDS * rate)
        own = [rate_while_all_run([server.sent.get() for _ in range(streams)]) for _ in found]
        process.terminate()
    return [(sample.tokens_per_second, true) for sample, true in zip(found, own, strict=True)]


def real(build, rounds):
    found = samples(rounds, "--build", build, "--model", "synth:tiny", "--generate", 4096, "--args=-t 1")
    return [
        (1e6 * np.ptp(stream.counts) / np.ptp(stream.times_us), sample.tokens_per_second)
        for sample in found
        for stream in sample.streams
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--build", help="a BUILD whose llama-server is measured too")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    rates = {f"{streams} x {rate} tokens/s": paced(streams, rate, options.rounds) for streams, rate in LOADS}
    if options.build:
        rates["llama-server"] = real(options.build, options.rounds)
    errors = []
    for title, everything in rates.items():
        pairs = [pair for pair in everything if pair[0]]
        if len(pairs) < len(everything):
            print(f"{title:20} {len(everything) - len(pairs)} rounds gave no speed")
        if not pairs:
            sys.exit(1)
        client, server = max(pairs, key=lambda pair: abs(pair[0] / pair[1] - 1))
        errors.append(client / server - 1)
        print(
            f"{title:20} worst round: client {client:7.1f}, server {server:7.1f} tokens/s, {errors[-1]:+.2%}"
        )
    sys.exit(int(max(map(abs, errors)) > TOLERANCE))


if __name__ == "__main__":
    main()
