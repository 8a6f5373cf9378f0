"""The time of one batch with upstream's products and with each kind of the fork's, by the number of tokens.

    python scripts/benchmark_batch_products.py BIN/llama-bench "$(forkctl model synth:qwen3-8b)"

On a card other than Hopper, both of the fork's rows use the portable kernels, so their difference is the noise.
"""

import argparse
import json
import os
import statistics
import subprocess

SETTINGS = {
    "upstream's": {"GGML_CUDA_BATCH": "0"},
    "portable": {"GGML_CUDA_BATCH": "1", "GGML_CUDA_STREAM_PORTABLE": "1"},
    "the card's best": {"GGML_CUDA_BATCH": "1"},
}


def milliseconds(bench, model, tokens, repetitions, env):
    """The median leaves out the repetitions in which a CUDA graph is captured."""
    command = [bench, "-m", model, "-p", tokens, "-n", "0", "-fa", "on", "-r", str(repetitions), "-o", "json"]
    results = json.loads(subprocess.check_output(command, env=os.environ | env))
    return [statistics.median(result["samples_ns"]) / 1e6 for result in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bench", help="the fork's llama-bench")
    parser.add_argument("model")
    parser.add_argument("--tokens", default="5,8,32,128,512,4096")
    parser.add_argument("--repetitions", type=int, default=7)
    options = parser.parse_args()

    counts = options.tokens.split(",")
    print("| Tokens |", " | ".join(counts), "|")
    print("|---" * (len(counts) + 1) + "|")
    for name, env in SETTINGS.items():
        times = milliseconds(options.bench, options.model, options.tokens, options.repetitions, env)
        print(f"| {name}, ms |", " | ".join(f"{time:.1f}" for time in times), "|", flush=True)


if __name__ == "__main__":
    main()
