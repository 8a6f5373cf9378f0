"""Talking to the servers under test. They run on the CPU, or with TEST_GPU_BUILDS=FORK,STOCK on those CUDA builds."""

import json
import os
import re
import subprocess

import httpx
import pytest

from forkctl.measure.drivers._client import LISTENING

GPU_BUILDS = os.environ.get("TEST_GPU_BUILDS")
on_gpu = pytest.mark.skipif(not GPU_BUILDS, reason="needs a GPU and TEST_GPU_BUILDS=FORK,STOCK")
PLACEMENT = ("--device", "CUDA0", "-ngl", 99) if GPU_BUILDS else ()
FORCED = {"LLAMA_SERVER_OVERLAP": "1", "LLAMA_SERVER_RUN_AHEAD": "1"}
DRAFTS = ("--spec-type", "ngram-mod", "--spec-ngram-mod-n-match", 4)
DRAFTS += ("--spec-ngram-mod-n-min", 3, "--spec-ngram-mod-n-max", 3)
LONG = ("--spec-ngram-mod-n-min", 11, "--spec-ngram-mod-n-max", 11)

STORY = "Once upon a time, one two three, one two three, one two"


class Talk:
    def __init__(self, process):
        self._process = process
        self.url = f"http://127.0.0.1:{process.wait_for(LISTENING)[1]}"

    def events(self, **request):
        """Each event as it arrives, without what depends on the clock or the build."""
        body = {"prompt": STORY, "n_predict": 24, "seed": 7, "ignore_eos": True, "stream": True} | request
        with httpx.stream("POST", f"{self.url}/completion", json=body, trust_env=False, timeout=120) as reply:
            for line in reply.raise_for_status().iter_lines():
                # Upstream opens each prompt but the first with a null.
                if line.startswith("data: ") and (event := json.loads(line[6:])):
                    counts = {key: n for key, n in event.pop("timings", {}).items() if "_n" in key}
                    yield event | counts

    def all(self, **request):
        return list(self.events(**request))

    def at_once(self, prompts, **request):
        """One request, so that the slots start together and the batches do not depend on the clock."""
        events = self.all(prompt=prompts, **request)
        return [[event for event in events if event["index"] == index] for index in range(len(prompts))]

    def busy(self):
        return [slot["is_processing"] for slot in httpx.get(f"{self.url}/slots", trust_env=False).json()]

    def debug_log(self):
        """The log lags behind the answers. So this waits for the line that the first look at the slots leaves."""
        self.busy()
        self._process.wait_for("n_idle_slots")
        return self._process.log


def operations_passed(build, operations, *args, env, prefix=()):
    """Runs these operations of test-backend-ops on the GPU, requires all cases to pass, and counts them."""
    command = [*prefix, build.program("test-backend-ops"), "-b", "CUDA0", "-o", operations, *args]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
    return int(re.search(r"(\d+)/\1 tests passed", result.stdout)[1])


def chat_prompt(question):
    """In SmolLM2's template."""
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def fast_paths(log):
    return re.findall(r"fast path ([\w -]+): (.*)", log)


def in_turn(period, slip=-1000):
    """Makes any model repeat `period` tokens in turn. With a `slip` of -170, another comes in 3% of the places."""
    bias = [[400 + index, 5000] for index in range(period)] + [[399, 5000 + slip]]
    options = {"logit_bias": bias, "presence_penalty": 3000, "repeat_last_n": period - 1}
    return options | {"temperature": 50, "top_p": 1, "min_p": 0, "n_predict": 300, "prompt": [300, 301]}


def accepted(log):
    return [int(count) for count in re.findall(r"accepted (\d+)/\d+ draft tokens, new", log)]


def text_of(events):
    return "".join(event["content"] for event in events)
