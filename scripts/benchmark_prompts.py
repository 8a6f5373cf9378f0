"""How long `run --dry-run` takes to plan large files of prompts, and how much memory it needs for them.

python scripts/benchmark_prompts.py
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from forkctl.measure.drivers._common import filler

TOOLS = [{"name": f"tool{n}", "description": filler(40, str(n)), "input_schema": {}} for n in range(10)]


def agent_log(requests):
    """Sessions of twenty requests, each of which repeats its history."""
    for session in range(requests // 20):
        messages = []
        for turn in range(20):
            messages.append({"role": "user", "content": filler(150, f"{session} {turn}")})
            yield {"timestamp": 30 * session + turn, "tools": TOOLS, "messages": messages}
            messages.append({"role": "assistant", "content": filler(50, f"answer {session} {turn}")})


def long_prompts(requests):
    return ({"prompt": filler(100_000, str(number))} for number in range(requests))


def trace(requests):
    for number in range(requests):
        blocks = [0, *range(200 * number + 1, 200 * number + 196)]
        yield {"timestamp": number, "input_length": 100_000, "output_length": 99, "hash_ids": blocks}


def main():
    print("file          requests  size, MB  CPU, s  peak memory, MB")
    sizes = {agent_log: (20, 5000, 10_000), long_prompts: (100, 200), trace: (10_000,)}
    with tempfile.TemporaryDirectory() as folder:
        file, program = Path(folder, "log.jsonl"), Path(folder, "llama-server")
        program.write_text("#!/bin/sh\n")  # nothing is measured, so no build is needed
        program.chmod(0o755)
        for make, requests in ((make, count) for make, counts in sizes.items() for count in counts):
            with file.open("w") as output:
                output.writelines(json.dumps(record) + "\n" for record in make(requests))
            words = ["run", "--build", folder, "--model", "synth:tiny", "--prompts", file, "--dry-run"]
            child = subprocess.Popen([sys.executable, "-m", "forkctl", *words], stdout=subprocess.DEVNULL)
            _, status, used = os.wait4(child.pid, 0)
            if status:
                sys.exit(1)
            seconds = used.ru_utime + used.ru_stime
            print(
                f"{make.__name__:13} {requests:8} {file.stat().st_size / 1e6:9.0f} {seconds:7.1f} "
                f"{used.ru_maxrss / 1e3:16.0f}"
            )


if __name__ == "__main__":
    main()
