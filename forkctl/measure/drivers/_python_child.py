"""The process that the python driver measures. It runs as a script, and imports nothing of forkctl."""

import argparse
import itertools
import json
import os
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

MARK = "forkctl result: "
FLAGS = {
    "-t": "n_threads",
    "-tb": "n_threads_batch",
    "-b": "n_batch",
    "-ub": "n_ubatch",
    "-ngl": "n_gpu_layers",
    "-fa": "flash_attn",
    "-ctk": "type_k",
    "-ctv": "type_v",
}


def _options(words: list[str], llama_cpp: Any) -> dict[str, Any]:
    def kv_type(name: str) -> Any:
        return getattr(llama_cpp, f"GGML_TYPE_{name.upper()}")

    readers: dict[str, Any] = {"-fa": lambda text: text not in ("0", "off"), "-ctk": kv_type, "-ctv": kv_type}
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    for flag, name in FLAGS.items():
        parser.add_argument(flag, dest=name, type=readers.get(flag, int))
    return vars(parser.parse_args(words))


def main() -> None:
    request = json.loads(sys.argv[1])
    os.environ["LLAMA_CPP_LIB_PATH"] = request["library_dir"]
    if request["bindings"]:
        sys.path.insert(0, request["bindings"])
    import llama_cpp

    options = {"n_gpu_layers": -1 if request["gpu"] else 0, "flash_attn": True} | _options(
        sys.argv[2:], llama_cpp
    )
    started = time.monotonic()
    model = llama_cpp.Llama(request["model"], n_ctx=request["context"], seed=request["seed"], **options)
    load_time = time.monotonic() - started
    draw = random.Random(0)

    def generate(prompt: int, count: int) -> list[int]:
        tokens = [draw.randrange(model.n_vocab()) for _ in range(max(prompt, 1))]
        model.reset()
        start = time.perf_counter_ns()
        return [
            (time.perf_counter_ns() - start) // 1000 for _ in itertools.islice(model.generate(tokens), count)
        ]

    generate(request["prompt"], 32)
    prompt_rate = 1e6 * request["prompt"] / generate(request["prompt"], 1)[0] if request["prompt"] else None
    times = generate(request["depth"], request["generate"])
    mapped = re.findall(
        r" (/.*/lib(?:llama|ggml)[^/\n]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE
    )
    result = {
        "times_us": times,
        "prompt_rate": prompt_rate,
        "load_time": load_time,
        "libraries": sorted(set(mapped)),
    }
    model.close()
    sys.stdout.write(f"\n{MARK}{json.dumps(result)}\n")


if __name__ == "__main__":
    main()
