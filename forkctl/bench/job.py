"""Everything that a driver needs to measure one cell once."""

import contextlib
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from forkctl.bench import arguments, child, environment, variables
from forkctl.bench.target import Target
from forkctl.host import resources
from forkctl.runs.record import Settings


@dataclass(frozen=True)
class Job:
    settings: Settings
    target: Target
    model: Path
    seed: int = 0
    timeout: float | None = None
    env: dict[str, str | None] = field(default_factory=dict)
    """Besides the cell's own: the device to use, or a profiler."""
    wrapper: tuple[str, ...] = ()
    """A program to start the command with."""
    cancel: threading.Event | None = None

    @property
    def context_needed(self) -> int:
        """By one stream."""
        s = self.settings
        return max(max(s.depth, 1) + s.turns * s.generate + (s.turns - 1) * s.prompt, s.prompt + 64) + 1

    @property
    def context(self) -> int:
        """For one stream: enough that no pad is clipped by the end of the cache."""
        pad = variables.pad_step(self.settings.env.get(variables.PAD) or "0")
        return variables.round_up(self.context_needed, max(pad, variables.CUDA_PAD))

    @property
    def expects_gpu(self) -> bool:
        args = self.settings.args
        declined = arguments.number(args, arguments.GPU_LAYERS) == 0 or "none" in arguments.values(
            args, ("-dev", "--device")
        )
        return self.target.backend == "cuda" and not declined

    def placement(self, program: str) -> list[str]:
        """Flags that keep the work where it was meant to run, unless the cell has its own."""
        args, flags = self.settings.args, []
        if self.target.backend != "cpu" and not arguments.has(args, arguments.GPU_LAYERS):
            flags += ["-ngl", "999"]
        # Without it, a CUDA build that finds no GPU runs on the CPU with a mere warning.
        if (
            self.expects_gpu
            and self.target.takes(program, "--device")
            and not arguments.has(args, arguments.DEVICES)
        ):
            flags += ["--device", "CUDA0"]
        # The default counts the host's cores, whatever the affinity or the cgroup allows.
        cpus = resources.usable_cpus()
        own_threads = arguments.has(args, arguments.THREADS) or "LLAMA_ARG_THREADS" in self.settings.env
        if cpus < (psutil.cpu_count(logical=False) or 0) and not own_threads:
            flags += ["-t", str(cpus)]
        return flags

    def pad(self, program: str, log: str) -> int | None:
        """The step in force, where the log or the settings tell."""
        if logged := re.search(rf"{variables.PAD} = (\d+)", log):
            return int(logged[1])
        if variables.PAD not in self.target.variables(program):
            return variables.UPSTREAM_PAD
        value = self.settings.env.get(variables.PAD)
        return variables.pad_step(value) if value and value != "0" else None

    @contextlib.contextmanager
    def start(self, command: Sequence[str], log_file: Path) -> Iterator[child.Child]:
        if self.cancel and self.cancel.is_set():
            raise child.Cancelled
        env = environment.controlled(self.target.library_path, self.env | self.settings.env)
        # Generous even for a large model on a CPU, which makes a few tokens a second.
        timeout = self.timeout or 300 + self.context_needed * self.settings.concurrency // 2
        slow_to_end = self.wrapper or "CUDA_INJECTION64_PATH" in env
        with child.start(
            [*self.wrapper, *command], env, log_file, timeout, self.cancel, 120 if slow_to_end else 5
        ) as c:
            yield c
