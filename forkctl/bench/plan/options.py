"""Finds how a program spells a flag that was named without its dashes, and whether it takes a value."""

import functools
import re
from dataclasses import dataclass

from forkctl.bench.target import Target
from forkctl.series.source import SourceTree, read_file

_SPELLING = r"--?[A-Za-z][\w.-]*"
# A line of --help: the spellings, then the value's name after one space, or the description after more.
_LINE = re.compile(rf"^ {{0,10}}({_SPELLING}(?:, +{_SPELLING})*)(?: (\S+))?(?= |$)", re.MULTILINE)
_NEGATED = re.compile(r"--?no-")
_PARSERS = ("common/arg.cpp", "tools/llama-bench/llama-bench.cpp")


@dataclass(frozen=True)
class Option:
    flag: str
    spellings: tuple[str, ...]
    """All that set the same thing."""
    value: str | None = None
    """What the help calls its value. Empty for a switch, and None if there is no help to say."""
    opposite: str | None = None
    """The flag that undoes a switch."""


def find(target: Target, program: str, name: str) -> Option:
    """An unknown name still gives an option, which the driver's own checks then refuse."""
    either = (f"-{name}", f"--{name}")
    is_program = not target.recipe and (target.build.bin_dir / program).is_file()
    for line in _LINE.finditer((is_program and target.help(program)) or ""):
        spellings = tuple(re.split(", +", line[1]))
        if flag := next((flag for flag in either if flag in spellings), None):
            # Long spellings tell which way a switch points; `-nkvo` does not.
            long = next((other for other in spellings[spellings.index(flag) :] if other[1] == "-"), flag)
            negated = bool(_NEGATED.match(long))
            others = [
                other for other in spellings if other[1] == "-" and bool(_NEGATED.match(other)) != negated
            ]
            return Option(flag, spellings, line[2] or "", next(iter(others), None))
    source = _parsers(target.recipe.source) if target.recipe else ""
    known = (flag for flag in either if f'"{flag}"' in source)
    return Option(next(known, either[len(name) > 4]), either)


@functools.lru_cache(maxsize=8)
def _parsers(source: SourceTree) -> str:
    return "".join((read_file(source, path) or b"").decode(errors="replace") for path in _PARSERS)
