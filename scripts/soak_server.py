"""Runs llama-server under mixed clients, and exits 1 if it crashes, answers wrongly, or grows in RAM or VRAM.

python scripts/soak_server.py --build cuda --model synth:small --seconds 600 [-- FLAG OF LLAMA-SERVER ...]

The clients sample in several ways, stop at strings, hang up, save and restore slots, poll, and fill the cache.
With --slots N each slot has a cache of its own, as with -np N. Otherwise four share one, as by default.
"""

import argparse
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil
import pynvml

from forkctl.builds import builder
from forkctl.fork import Fork
from forkctl.host import gpu
from forkctl.measure.drivers import _client
from forkctl.models import catalog

SLOTS, CONTEXT = 4, 2048
SAMPLING = [
    {},
    {"temperature": 0},
    {"top_k": 0, "top_p": 1, "min_p": 0.01},
    {"top_k": 0, "min_p": 0},
    {"presence_penalty": 1.5, "repeat_last_n": 1024},
    {"logit_bias": [[400, 2.5]]},
    {"logit_bias": [[400, 50], [401, 49]]},  # repeats itself, so that n-grams draft
    {"n_probs": 2},
    {"grammar": "root ::= [a-m ]{999}", "ignore_eos": False},
]
CACHE_FULL = (
    "Context size has been exceeded",
    "No available space",
    "is not inside the current sub-batch",  # upstream halves a batch that does not fit, and cannot split a draft
)


class Client:
    """Each method is one thing that a client does, and returns a name for what came of it."""

    def __init__(self, http, seed, slots):
        self.http, self.random, self.slots = http, random.Random(seed), slots
        self.file, self.history, self.outcomes = f"{seed}.bin", [], Counter()

    def tokens(self, count):
        return [self.random.randrange(300, 4000) for _ in range(count)]

    def generate(self, prompt, count, hang_up_after=None, **options):
        body = {"prompt": prompt, "n_predict": count, "ignore_eos": True, "stream": True}
        self.history = list(prompt)
        with self.http.stream(
            "POST", "/completion", json=body | self.random.choice(SAMPLING) | options
        ) as reply:
            if not reply.is_success:
                return self.refusal(reply.read().decode())
            events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))
            for number, event in enumerate(filter(None, events)):
                if "error" in event:
                    return self.refusal(str(event))
                if number == hang_up_after:
                    return "hung up"
                if event["stop"]:
                    if (
                        event["stop_type"] == "limit"
                        and not event["truncated"]
                        and event["tokens_predicted"] != count
                    ):
                        raise AssertionError(f"{event['tokens_predicted']} tokens came in place of {count}")
                    self.outcomes["tokens drafted"] += event["timings"].get("draft_n", 0)
                    self.outcomes["tokens drafted and accepted"] += event["timings"].get(
                        "draft_n_accepted", 0
                    )
                    return f"stopped by {event['stop_type']}"
                self.history += event["tokens"]
        raise AssertionError("a stream ended without its last event")

    def refusal(self, message):
        if not any(words in message for words in CACHE_FULL):
            raise AssertionError(message)
        return "cache full"

    def answer(self):
        return self.generate(self.tokens(20), self.random.choice([1, 2, 8, 300]))

    def next_turn(self):
        return self.generate(self.history[: CONTEXT // 4] + self.tokens(5), 60)

    def stop_at_a_string(self):
        return self.generate(self.tokens(20), 200, stop=["ab", "e "])

    def repeat_itself(self):
        """Any kind of drafting has something to say here."""
        return self.generate([400] * 100, 100, logit_bias=[[400, 50]], grammar="")

    def hang_up(self):
        return self.generate(self.tokens(20), 400, hang_up_after=self.random.randrange(40))

    def fill_the_cache(self):
        return self.generate(self.tokens(CONTEXT * 3 // 4), CONTEXT // 2)

    def save_and_restore(self):
        for action in ("save", "restore"):
            path = f"/slots/{self.random.randrange(self.slots)}?action={action}"
            reply = self.http.post(path, json={"filename": self.file})
            if not reply.is_success:
                return self.refusal(reply.text)
        return "slot restored"

    def poll(self):
        slots = self.http.get("/slots").raise_for_status().json()
        busy = [slot["id"] for slot in slots if slot["is_processing"]]
        if len(busy) < 2:
            return "polled, with at most one slot busy"
        return f"polled, with several slots busy, {'apart' if busy[-1] - busy[0] >= len(busy) else 'side by side'}"

    def work(self, end, alone):
        """Every other five seconds only one client works, so that steps run ahead for long."""
        weights = {self.answer: 6, self.next_turn: 4, self.stop_at_a_string: 4, self.hang_up: 3}
        weights |= {self.save_and_restore: 2, self.poll: 2, self.fill_the_cache: 1}
        if alone:
            self.outcomes[self.repeat_itself()] += 1
        while (left := end - time.monotonic()) > 0:
            if alone or left % 10 < 5:
                self.outcomes[self.random.choices(list(weights), list(weights.values()))[0]()] += 1
            else:
                time.sleep(0.05)
        return self.outcomes


@contextlib.contextmanager
def serve(command, log):
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not (port := re.search(_client.LISTENING, log.read_text(errors="replace"))):
                if server.poll() is not None:
                    raise AssertionError("the server did not start")
                time.sleep(0.1)
            with _client.http_client(f"http://127.0.0.1:{port[1]}") as http:
                http.timeout = 300
                while not http.get("/health").is_success:
                    time.sleep(0.1)
                yield server, http
        except (AssertionError, httpx.HTTPError, psutil.Error) as error:
            tail = log.read_text(errors="replace")[-2000:]
            status = f"The server's exit status is {server.poll()}, where -9 may be this script's doing."
            sys.exit(f"{tail}\nFailed: {error!r}. {status}")
        finally:
            server.kill()


def memory(process, cards):
    """In MiB. A container hides which process holds VRAM, so it is that of the whole cards."""
    used = {"RAM": process.memory_info().rss}
    if cards:
        used["VRAM"] = sum(pynvml.nvmlDeviceGetMemoryInfo(card).used for card in cards)
    return {kind: size / 2**20 for kind, size in used.items()}


def growth(samples):
    """The peaks of the middle third and of the last. The first third is left for caches to fill."""
    third = len(samples) // 3
    return {
        kind: [max(sample[kind] for sample in part) for part in (samples[third:-third], samples[-third:])]
        for kind in samples[0]
    }


def soak(server, http, seconds, clients, slots):
    def known_answer():
        for slot in range(slots):
            http.post(f"/slots/{slot}?action=erase").raise_for_status()
        body = {"prompt": [300, 301], "n_predict": 64, "temperature": 0, "ignore_eos": True}
        body |= {"id_slot": 0, "cache_prompt": False}
        return http.post("/completion", json=body).raise_for_status().json()["content"]

    process = psutil.Process(server.pid)
    cards = [device.handle for device in gpu.devices()]
    before, samples, end = known_answer(), [], time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        jobs = [pool.submit(Client(http, seed, slots).work, end, seed == 0) for seed in range(clients)]
        while wait(jobs, min(1, seconds / 30), FIRST_EXCEPTION).not_done:
            if failed := [job for job in jobs if job.done() and job.exception()]:
                server.kill()  # which ends the other clients; a gentle end waits minutes for them
                failed[0].result()
            samples.append(memory(process, cards))
            if time.monotonic() > end:
                # Upstream wakes one waiting task when a slot is released. If that task only saves or restores,
                # nothing is released after it, and the others wait for the next request.
                Client(http, clients, slots).generate([300], 1)
        outcomes = sum((job.result() for job in jobs), Counter())
    if known_answer() != before:
        raise AssertionError("a greedy request has another answer than at the start")
    return outcomes, growth(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--build", default="cuda")
    parser.add_argument("--model", default="synth:small")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--slots", type=int, help="with a cache each")
    parser.add_argument("--clients", type=int, help="three for every two slots by default")
    parser.add_argument("--slack", type=float, default=32, help="MiB by which a peak may rise")
    parser.add_argument("flags", nargs="*", help="for llama-server, after --")
    args = parser.parse_args()
    if any(value is not None and value <= 0 for value in (args.seconds, args.slots, args.clients)):
        parser.error("--seconds, --slots and --clients must be above 0")
    slots = args.slots or SLOTS
    cache = ["-c", CONTEXT * slots, "--no-kv-unified"] if args.slots else ["-c", CONTEXT, "--kv-unified"]

    fork = Fork.load(Path(__file__).parent.parent)
    program, model = (
        builder.obtain(fork, args.build).program("llama-server"),
        catalog.obtain(args.model, fork),
    )
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "-m", model.path, "--host", "127.0.0.1", "--port", 0, "--slot-save-path", folder]
        command += [*cache, "-np", slots, "--cache-ram", 256, "--ctx-checkpoints", 2]
        with serve([*map(str, command), *args.flags], Path(folder, "server.log")) as (server, http):
            outcomes, peaks = soak(server, http, args.seconds, args.clients or slots * 3 // 2, slots)

    for outcome, count in outcomes.most_common():
        print(f"{count:8,}  {outcome}")
    for kind, (middle, last) in peaks.items():
        print(f"Peak {kind}: {middle:,.0f} MiB in the middle third, {last:,.0f} MiB in the last.")
    if "--spec-type" in args.flags and not outcomes["tokens drafted"]:
        sys.exit("Failed: nothing was drafted, so drafts were not tried.")
    if grown := [kind for kind, (middle, last) in peaks.items() if last - middle > args.slack]:
        sys.exit(f"Failed: the server grew in {' and '.join(grown)}.")


if __name__ == "__main__":
    main()
