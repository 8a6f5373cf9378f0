"""A setting as the programs that serve it want it: flags and variables, a llama-swap entry, or a preset."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Self

from forkctl import userfile
from forkctl.builds.binaries import Build
from forkctl.errors import InputError
from forkctl.measure import arguments
from forkctl.runs.record import Manifest
from forkctl.studies.tune.record import Pick

_ALSO_A_FLAG = re.compile(
    r"seed|temperature|top_[kp]|min_p|typical_p|top_n_sigma|repeat_last_n|(repeat|presence|frequency)_penalty|mirostat"
    r"|xtc_(probability|threshold)|dry_(multiplier|base|allowed_length|penalty_last_n)"
)


@dataclass(frozen=True)
class Server:
    program: tuple[str, ...]
    model: str
    args: list[str]
    """All but the model."""
    env: dict[str, str]
    """The setting's variables, and those without which the program would not start as it was measured."""
    request: dict[str, object]
    """The fields that each request had."""

    @classmethod
    def of(cls, pick: Pick, manifest: Manifest) -> Self:
        """Read from the command that the report shows, so that the two cannot differ."""
        words = shlex.split(pick.usage, comments=True)
        _, _, model, *args = words[words.index("--") + 1 :]
        env = {
            name: value for word in words[: words.index("forkctl")] for name, value in [word.split("=", 1)]
        }
        facts = next(iter(manifest.builds.values()))
        program: tuple[str, ...] = (f"{facts.bin_dir}/llama-server",)
        if facts.backend == "cuda" and ("CUDA_VISIBLE_DEVICES" in env or manifest.machine.gpus[1:]):
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi counts
        if os.access(program[0], os.X_OK):
            build = Build.open(Path(facts.bin_dir), facts.label)
            if build.record and build.record.foreign:  # someone else's code stays confined
                program = ("forkctl", "exec", facts.bin_dir, "--", "llama-server")
            elif (libraries := build.library_path()) != facts.bin_dir:
                env.setdefault("LD_LIBRARY_PATH", libraries)
        fields = manifest.cells[0].settings.request
        return cls(
            program, model, args, env, {name: value for name, value in fields.items() if value is not None}
        )

    @property
    def command(self) -> list[str]:
        return [*self.program, "-m", self.model, *self.args]

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.-]+", "-", PurePath(self.model).stem)


def llama_swap(server: Server) -> str:
    entry: dict[str, object] = {"cmd": f"{shlex.join(server.command)} --port ${{PORT}}"}
    if server.env:
        entry["env"] = [f"{name}={value}" for name, value in server.env.items()]
    if server.request:
        entry["filters"] = {"setParams": server.request}
    return userfile.as_yaml({"models": {server.name: entry}})


def preset(server: Server) -> str:
    """For `llama-server --models-preset`."""
    lines, keys = [f"[{server.name}]"], set()
    for flag, *values in arguments.grouped(
        ["--model", server.model, *server.args, *_as_flags(server.request)]
    ):
        if len(values) > 1 or flag in keys or re.search(r"[;#\r\n]", "".join(values)):
            raise InputError(
                f"A preset cannot hold `{shlex.join([flag, *values])}`: it takes one value a flag, without ; or #.",
                "Use the command, or --format llama-swap.",
            )
        keys.add(flag)
        lines.append(f"{flag.lstrip('-')} = {values[0] if values else 'true'}")
    if server.env:
        variables = shlex.join(f"{name}={value}" for name, value in server.env.items())
        lines.insert(0, f"; A preset sets no variables. Start llama-server with: {variables!a}")
    return "\n".join(lines) + "\n"


def _as_flags(request: dict[str, object]) -> Iterator[str]:
    for name, value in request.items():
        if not _ALSO_A_FLAG.fullmatch(name):
            raise InputError(
                f"A preset cannot set the field `{name}` of a request.", "Use --format llama-swap."
            )
        yield from ("--temp" if name == "temperature" else f"--{name.replace('_', '-')}", str(value))


FORMATS = {"llama-swap": llama_swap, "preset": preset}
