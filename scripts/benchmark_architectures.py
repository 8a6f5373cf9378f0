"""The fork with no flags against stock's best flags, on a tiny model of every architecture.

    python -m scripts.benchmark_architectures results/architectures

A step of such a model is nearly all overhead, so this shows where a fast path declines at a loss. It exits 1 if the
fork is shown to be slower on any. Other options, such as --rounds 20, go to `forkctl run`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from forkctl.builds import builder
from forkctl.fork import Fork
from tests.patches.harness import Harnesses

BEST_FLAGS = "-np 1 --backend-sampling"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a folder for the models, the matrix and the run")
    parser.add_argument("--fork", default="cuda", help="the fork's build")
    parser.add_argument("--stock", default="cuda:stock", help="stock's build")
    parser.add_argument("--only", default=".*", help="a regular expression for the architectures")
    options, more = parser.parse_known_args()

    models = options.output.resolve() / "models"
    models.mkdir(parents=True)
    build = builder.obtain(Fork.load(Path(__file__).parents[1]), options.fork)
    with tempfile.TemporaryDirectory() as scratch:
        for line in Harnesses(build, Path(scratch)).write_tiny_models(models, options.only, os.cpu_count()):
            print("Not made:", line)

    matrix = {
        "format": 1,
        "description": __doc__.splitlines()[0],
        "model": [str(path) for path in sorted(models.glob("*.q8.gguf"))],
        "generate": 200,  # the models know 256 positions
        "prompt": 0,
        "build": [options.stock, options.fork],
        "args": [BEST_FLAGS, ""],
        "exclude": [{"build": options.stock, "args": ""}, {"build": options.fork, "args": BEST_FLAGS}],
        "rounds": 10,  # the intervals widen with the number of models
    }
    (file := options.output / "matrix.yaml").write_text(json.dumps(matrix, indent=2))
    run = [sys.executable, "-m", "forkctl", "run", file, "--no-check-output", "--fail-if-slower", "1"]
    return subprocess.call([*run, "-o", options.output / "run", *more])


if __name__ == "__main__":
    sys.exit(main())
