"""A program's options: their spellings, values and variables, from its help or, until it is built, its source."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from forkctl.measure import arguments
from forkctl.measure.target import Target
from forkctl.series.source import SourceTree, read_file

_SPELLING = r"--?[A-Za-z][\w.-]*"
# A line of --help: the spellings, then the value's name after one space, or the description after more.
_LINE = re.compile(rf"^ {{0,10}}({_SPELLING}(?:,? +{_SPELLING})*)(?: (\S+))?(?= |$)", re.MULTILINE)
_NEGATED = re.compile(r"--?no-")
_PARSERS = {"llama-server": "common/arg.cpp", "llama-bench": "tools/llama-bench/llama-bench.cpp"}


@dataclass(frozen=True)
class Option:
    flag: str
    spellings: tuple[str, ...]
    """All that set the same thing."""
    value: str | None = None
    """What the help calls its value. Empty for a switch, and None if there is no help to say."""
    opposite: str | None = None
    """The flag that undoes a switch."""
    variable: str | None = None
    """The LLAMA_ARG_* variable that sets it too."""


def find(target: Target, program: str, name: str) -> Option:
    """For a flag without its dashes. An unknown name still gives an option, which the checks then refuse."""
    either, known = (f"-{name}", f"--{name}"), table(target, program)
    return next((known[flag] for flag in either if flag in known), Option(either[len(name) > 4], either))


@functools.lru_cache(maxsize=32)
def table(target: Target, program: str) -> Mapping[str, Option]:
    """By each spelling, and by variable. Empty if the program does not say."""
    if target.recipe:
        return _from_source(target.recipe.source, program)[0]
    is_program = not target.driver and (target.build.bin_dir / program).is_file()
    return from_help((is_program and target.help(program)) or "")


def mentioned(target: Target, program: str) -> frozenset[str]:
    """Every flag in the parser of a program that is not built yet, whether or not its help would list it."""
    return _from_source(target.recipe.source, program)[1] if target.recipe else frozenset()


@functools.cache
def from_help(text: str) -> Mapping[str, Option]:
    lines = list(_LINE.finditer(text))
    found: dict[str, Option] = {}
    for line, end in zip(lines, [*(line.start() for line in lines[1:]), len(text)], strict=False):
        spellings = tuple(re.split(",? +", line[1]))
        named = re.search(r"\(env: (\w+)\)", text[line.end() : end])
        option = Option(spellings[0], spellings, line[2] or "", variable=named and named[1])
        for flag in spellings:
            found.setdefault(flag, replace(option, flag=flag, opposite=_opposite(flag, spellings)))
        if option.variable:
            found.setdefault(option.variable, option)
    return found


def _opposite(flag: str, spellings: tuple[str, ...]) -> str | None:
    # Long spellings tell which way a switch points; `-nkvo` does not.
    long = next((other for other in spellings[spellings.index(flag) :] if other[1] == "-"), flag)
    negated = bool(_NEGATED.match(long))
    return next((s for s in spellings if s[1] == "-" and bool(_NEGATED.match(s)) != negated), None)


@functools.lru_cache(maxsize=32)
def _from_source(source: SourceTree, program: str) -> tuple[Mapping[str, Option], frozenset[str]]:
    code = ((program in _PARSERS and read_file(source, _PARSERS[program])) or b"").decode(errors="replace")
    return from_help("\n".join(help_in(code))), arguments.flags_in_help(code)


def help_in(code: str) -> Iterator[str]:
    """The lines that the parser's --help would print, without their descriptions."""
    definitions = code.split("add_opt(common_arg(")[1:]
    if not definitions:  # llama-bench prints its help line by line
        yield from re.findall(r'printf\("( +-.*?)(?:\\n)?"', code)
    for definition in definitions:
        head = re.search(r'((?:\{\s*"-[^}]*\},\s*)+)(?:"([^"]*)",)?', definition)
        handler = re.search(r"\[[^\]]*\]\s*\(common_params &[^,)]*(?:, *(?:const )?(\w+))?", definition)
        if head and handler:
            value = "" if handler[1] in (None, "bool") else f" {head[2] or 'VALUE'}"
            variable = re.search(r'\.set_env\("(\w+)"\)', definition)
            flags = ", ".join(re.findall(r'"(-[^"]+)"', head[1]))
            yield f"{flags}{value}    " + (f"(env: {variable[1]})" if variable else "")
