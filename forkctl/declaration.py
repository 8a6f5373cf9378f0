"""What fork.yaml may declare about the fork's patches: their variables, and the matrices to run by default."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

import pydantic

from forkctl import userfile
from forkctl.typed import as_list


class Variable(userfile.Section):
    """An environment variable that the fork's patches read."""

    kind: Literal["switch", "presence", "count", "pad", "cpus", "text"]
    """`switch` is 0 or 1, and `presence` is on whenever it is set. `pad` is the step to which the attended KV
    length is padded. `cpus` is `auto`, `off` or a list of CPUs."""
    default: str | None = None
    """The value that it has when it is not set. None if that depends on the machine or the model."""
    values: Annotated[tuple[str, ...], pydantic.BeforeValidator(as_list)] = ()
    """The settings worth trying, besides leaving it unset."""
    description: str = ""
    needs_gpu: bool = False
    """Its values can pay only on a GPU, so a search on the CPU leaves it out."""
    lossy: bool = False
    """Its values can change the output by more than rounding, so a search has `quality` judge them."""


def _checked(typed: object) -> object:
    """`NAME: switch` is short for `NAME: {kind: switch}`, and a key with nothing under it declares none."""
    if not isinstance(typed, dict):
        return {} if typed is None else typed
    for name in typed:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"`{name}` is not the name of a variable")
    return {name: {"kind": value} if isinstance(value, str) else value for name, value in typed.items()}


def _one_pad(variables: dict[str, Variable]) -> dict[str, Variable]:
    if sum(variable.kind == "pad" for variable in variables.values()) > 1:
        raise ValueError("only one variable can be of the kind `pad`")
    return variables


Declared = Mapping[str, Variable]
Variables = Annotated[
    dict[str, Variable], pydantic.BeforeValidator(_checked), pydantic.AfterValidator(_one_pad)
]


# What a fork.yaml or a run without a declaration is taken to have, since release 0.1.0 had these built in.
UNDECLARED = {
    "LLAMA_KV_PAD_MIN": Variable(kind="pad"),
    "LLAMA_PIN_HOT_THREAD": Variable(kind="cpus", default="auto"),
    "LLAMA_SYSFS_ROOT": Variable(kind="text"),
}


class DefaultMatrices(userfile.Section):
    """What `forkctl run` measures when it is given no matrix: names in matrices/."""

    gpu: str = "pad-graphs"
    cpu: str = "cpu"
