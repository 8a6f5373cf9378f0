"""Times a build in a throwaway fork: first, again, after a one-file edit, as stock, and as a one-file branch.

python scripts/benchmark_builds.py cuda --cuda-arch 90 --for synth:small

Point FORKCTL_CACHE_DIR at an empty folder for the first figure to be that of a new machine.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from forkctl.fork import Fork

EDITED = "src/llama-kv-cache.cpp"


def edit(tree):
    with (tree / EDITED).open("a") as file:
        file.write(f"extern const long benchmark_edit = {time.time_ns()};\n")


def branch_of_stock(fork):
    """Another repository, with one commit on the pin, as a pull request has."""
    other = fork / "other"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", fork / "llama.cpp", other], check=True)
    git = ["git", "-C", other, "-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost"]
    subprocess.run([*git, "checkout", "--quiet", "-b", "change", Fork.load(fork).upstream.commit], check=True)
    edit(other)
    subprocess.run([*git, "commit", "--quiet", "--all", "--message", "Edit one file"], check=True)
    return f"{other}#change"


def main():
    profile, *options = sys.argv[1:] or ["cpu"]
    with tempfile.TemporaryDirectory() as fork:

        def forkctl(*words):
            command = [sys.executable, "-m", "forkctl", "-C", fork, *words]
            return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

        def timed(title, name, repeats=False):
            start, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            log = Path(forkctl("build", name, *options).partition(": ")[2].strip()).parent / "build.log"
            wall, cpu = (
                time.perf_counter() - start,
                sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu,
            )
            steps = 0 if repeats else log.read_text().count("Building CUDA object")
            print(f"{title:14}{wall:8.1f} s wall {cpu:8.1f} s CPU {steps:4} CUDA files", flush=True)

        forkctl("init")
        forkctl("apply")
        timed("first", profile)
        timed("no-op", profile, repeats=True)
        edit(Path(fork, "llama.cpp"))
        timed("one file", profile)
        timed("to stock", f"{profile}:stock")
        timed("one-file ref", f"{profile}:stock@{branch_of_stock(Path(fork))}")


if __name__ == "__main__":
    main()
