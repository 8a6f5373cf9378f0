"""The flags and variables with which the exam's servers compute as the one that `serve` would start."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from forkctl.host import gpu
from forkctl.measure import arguments, privacy
from forkctl.measure.drivers.server import CONTEXT, OWN_FLAGS, PROGRAM
from forkctl.measure.plan import options
from forkctl.measure.target import Target
from forkctl.studies.serve import given
from forkctl.studies.serve.workflow import Server

# They decide where a model comes from, who can reach a server and what it logs, and not what it computes.
_LEFT_OUT = (*OWN_FLAGS, *given.ALIAS, *given.REPOSITORY, *given.HUB_FILE)
_LEFT_OUT_FAMILIES = re.compile(r"--(api|ssl|log)-.*|-l?v|--verbos(e|ity)")
_SURELY_FITS = 0.8


def flags(server: Server, target: Target, typed: Sequence[str]) -> list[str]:
    """A run inherits no variable and no config.ini, so what those set is spelt as flags too."""
    inherited = _as_flags(given.Given(()).pairs, options.table(target, PROGRAM))
    found = [
        word
        for group in arguments.grouped([*inherited, *server.speed.args, *typed])
        for flag in arguments.flags(group[:1])
        if flag not in _LEFT_OUT and not _LEFT_OUT_FAMILIES.fullmatch(flag)
        for word in group
    ]
    return [*found, *(_placement(server, found) if target.backend == "cuda" else ())]


def variables(server: Server, target: Target, declared: Mapping[str, object]) -> dict[str, str]:
    read = {*declared, *target.variables(PROGRAM)}
    return server.speed.env | {
        name: value
        for name, value in sorted(os.environ.items())
        if name in read and value and not name.startswith("LLAMA_ARG_") and not privacy.looks_secret(name)
    }


def _as_flags(pairs: Sequence[tuple[str, str]], table: Mapping[str, options.Option]) -> Iterator[str]:
    for name, value in pairs:
        spellings = (name.replace("_ARG_NO_", "_ARG_"), name, f"-{name}", f"--{name}")
        if found := next((spelling for spelling in spellings if spelling in table), None):
            option = table[table[found].flag]
            is_on = value in ("1", "on", "true", "enabled") and (found == name or "_ARG_NO_" not in name)
            if option.value:
                yield from (option.flag, value)
            elif flag := option.flag if is_on else option.opposite:
                yield flag


def _placement(server: Server, flags: Sequence[str]) -> Iterator[str]:
    """A run keeps to one GPU and to all layers unless it is told, and a server does not."""
    cards, header = gpu.devices(), server.model.header
    if not cards:
        yield from ("--device", "none")
        return
    if cards[1:] and not arguments.has(flags, arguments.DEVICES):
        yield from ("-sm", "layer")
    room = _SURELY_FITS * sum(card.free_memory() for card in cards)
    tight = arguments.has(flags, CONTEXT) or (header and header.weights > room)
    if tight and not arguments.has(flags, (*arguments.FIT, *arguments.GPU_LAYERS)):
        yield from ("--fit", "on")
