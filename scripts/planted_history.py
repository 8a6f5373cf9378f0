"""Plants a slowdown in a local history of real llama.cpp, and exits 1 unless `forkctl bisect --slower` finds it.

python scripts/planted_history.py FOLDER --driver bench --model synth:tiny --generate 1024 --prompt 0 --args='-t 1'

Each commit changes one small file. One does not compile, and from a later one on the CPU back end spins after each
graph, so that it loses a tenth of its speed. The options after FOLDER go to `bisect`. The same command resumes.
"""

import subprocess
import sys
import time
from pathlib import Path

from forkctl.fork import Fork
from forkctl.series.source import materialize, source_tree

EDITED = "ggml/src/ggml-cpu/ggml-cpu.cpp"
COMMITS, BROKEN, CULPRIT = 12, 6, 9
COMPUTE = "    return ggml_graph_compute(cgraph, &cplan);\n"
SLOWER = """\
    const int64_t start  = ggml_time_us();
    const auto    status = ggml_graph_compute(cgraph, &cplan);
    const int64_t until  = start + (ggml_time_us() - start)*10/9;
    while (ggml_time_us() < until) {}
    return status;
"""


def git(folder, *words):
    identity = ["-c", "user.name=planted", "-c", "user.email=planted@localhost"]
    return subprocess.check_output(["git", "-C", folder, *identity, *words], text=True).strip()


def write_history(upstream):
    materialize(source_tree(Fork.find(Path(__file__).parent), ()), upstream)
    git(upstream, "init", "--quiet", "--initial-branch", "master")
    git(upstream, "add", "--force", ".")
    original = (upstream / EDITED).read_text()
    assert original.count(COMPUTE) == 1, f"{EDITED} has changed since this script was written"
    for number in range(COMMITS + 1):
        text = original.replace(COMPUTE, SLOWER) if number >= CULPRIT else original
        last_line = "#error broken" if number == BROKEN else f"extern const int planted_commit = {number};"
        (upstream / EDITED).write_text(f"{text}{last_line}\n")
        git(upstream, "commit", "--quiet", "--all", "--message", f"Commit {number}")


def main():
    if not sys.argv[1:] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder, options = Path(sys.argv[1]).absolute(), sys.argv[2:]
    upstream, fork, forkctl = folder / "upstream", folder / "fork", [sys.executable, "-m", "forkctl"]
    if not fork.exists():
        write_history(upstream)
        first = git(upstream, "rev-parse", f"master~{COMMITS}")
        subprocess.run(
            [*forkctl, "init", fork, "--empty", "--upstream", upstream, "--ref", first], check=True
        )

    start = time.monotonic()
    command = [*forkctl, "-C", fork, "bisect", "pin", "master", "--slower", "5", "--build", "cpu", *options]
    found = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    culprit = git(upstream, "rev-parse", f"master~{COMMITS - CULPRIT}")
    print(f"{found}The planted commit is {culprit}. The search took {time.monotonic() - start:.0f} s.")
    sys.exit(0 if found.startswith(culprit) else 1)


if __name__ == "__main__":
    main()
