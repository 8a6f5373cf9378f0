"""A setting as the programs that serve it want it: flags and variables, a llama-swap entry, or a preset."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Self

from forkctl import userfile
from forkctl.errors import InputError
from forkctl.measure import arguments
from forkctl.runs.record import Manifest
from forkctl.studies.tune.record import Pick


@dataclass(frozen=True)
class Server:
    program: str
    model: str
    args: list[str]
    """All but the model."""
    env: dict[str, str]

    @classmethod
    def of(cls, pick: Pick, manifest: Manifest) -> Self:
        """Read from the command that the report shows, so that the two cannot differ."""
        words = shlex.split(pick.usage, comments=True)
        _, _, model, *args = words[words.index("--") + 1 :]
        env = {
            name: value for word in words[: words.index("forkctl")] for name, value in [word.split("=", 1)]
        }
        build = next(iter(manifest.builds.values()))
        return cls(f"{build.bin_dir}/llama-server", model, args, env)

    @property
    def command(self) -> list[str]:
        return [self.program, "-m", self.model, *self.args]

    @property
    def name(self) -> str:
        return re.sub(r"[^\w.-]+", "-", PurePath(self.model).stem)


def grouped(args: Sequence[str]) -> list[tuple[str, ...]]:
    """Each flag with its values."""
    starts = [index for index, word in enumerate(args) if arguments.flags([word])]
    return [tuple(args[start:end]) for start, end in zip(starts, [*starts[1:], len(args)], strict=False)]


def llama_swap(server: Server) -> str:
    entry: dict[str, object] = {"cmd": f"{shlex.join(server.command)} --port ${{PORT}}"}
    if server.env:
        entry["env"] = [f"{name}={value}" for name, value in server.env.items()]
    return userfile.as_yaml({"models": {server.name: entry}})


def preset(server: Server) -> str:
    """For `llama-server --models-preset`."""
    lines, keys = [f"[{server.name}]"], set()
    for flag, *values in grouped(["--model", server.model, *server.args]):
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


FORMATS = {"llama-swap": llama_swap, "preset": preset}
