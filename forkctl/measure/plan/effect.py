"""Finds the settings that would not take effect, so that a cell would not run what its label says."""

import collections
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from forkctl.errors import did_you_mean
from forkctl.measure import arguments, drivers, variables
from forkctl.measure.drivers import Problem, bench, server
from forkctl.measure.job import Job
from forkctl.measure.plan import files, options, values
from forkctl.measure.plan.cells import Plan
from forkctl.measure.plan.options import Option

_DEFAULT_BATCH = "2048"
_ONE_CHOICE = re.compile(r"TYPE|MODE|<t>|\[on\|.*|<\w+\|.*|\{.*")
_GPU_ONLY = (*arguments.GPU_LAYERS, "-ts", "-sm", "-mg", "-ncmoe", "-cmoe")
_SENT_IN_REQUESTS = {"--seed": "seed", "--n-predict": "generate"}
_FLAGS_OF_FIELDS = {
    "temperature": "--temp",
    "typical_p": "--typical",
    "dynatemp_exponent": "--dynatemp-exp",
    "mirostat_eta": "--mirostat-lr",
    "mirostat_tau": "--mirostat-ent",
    "n_keep": "--keep",
    "n_cache_reuse": "--cache-reuse",
    "reasoning_budget_tokens": "--reasoning-budget",
}
"""Any other field of a request is spelt like its flag."""


@dataclass(frozen=True)
class _Setting:
    name: str
    """A flag or a variable."""
    value: str | None
    option: Option

    def __str__(self) -> str:
        if not self.name.startswith("-"):
            return f"{self.name}={self.value}"
        return self.name if self.value is None else f"{self.name} {self.value}"


def check(plan: Plan) -> Iterator[Problem | str]:
    """A lost setting is refused if it tells cells apart, or is a variable that no cell gets. Otherwise it is a
    default that some cells replace, and the report only says so."""
    jobs = [job for job in plan.jobs if not job.target.driver]
    distinct = {
        (s.driver, s.build, s.args, *s.env.items(), *job.request): job for job in jobs for s in [job.settings]
    }
    cells_with: collections.Counter[str] = collections.Counter()
    lost_in: collections.Counter[str] = collections.Counter()
    lost: dict[tuple[str, Problem], None] = {}
    for job in distinct.values():
        known = options.table(job.target, drivers.of(job).PROGRAM)
        given = list(_settings(job, known))
        cells_with.update({str(setting) for setting in given})
        yield from _misread(job, given, known)
        yield from _taken_by_driver(job, given)
        yield from _cached_all_the_same(job, given)
        own = {str(setting): problem for setting, problem in _lost(plan, job, given)}
        lost_in.update(own.keys())
        lost |= dict.fromkeys(own.items())
    for setting, problem in lost:
        useless = not setting.startswith("-") and lost_in[setting] == len(distinct)
        yield problem if useless or cells_with[setting] < len(distinct) else problem.cause
    yield from _unknown_to_source(jobs)


def _settings(job: Job, known: Mapping[str, Option]) -> Iterator[_Setting]:
    """In the order in which llama.cpp reads them, so that a later one wins."""
    for name, value in job.settings.env.items():
        if value is not None and (option := known.get(name) or known.get(name.replace("_ARG_NO_", "_ARG_"))):
            yield _Setting(name, value, option)
    args = job.settings.args
    for word, after in zip(args, [*args[1:], None], strict=False):
        if word.startswith("-") and (option := known.get(word.replace("_", "-"))):
            ends = after is None or (arguments.is_flag(after) and (after in known or not option.value))
            yield _Setting(word, None if ends else after, option)


def _misread(job: Job, given: Sequence[_Setting], known: Mapping[str, Option]) -> Iterator[Problem]:
    sweeps = drivers.of(job).PROGRAM == bench.PROGRAM
    for setting in given:
        option, is_flag = setting.option, setting.name.startswith("-")
        # The bench driver respells -fa, and ik_llama.cpp's help leaves out values that may be given.
        if (sweeps and setting.name in arguments.FLASH_ATTENTION) or (job.target.is_ik and not option.value):
            continue
        if setting.value is None:
            if option.value and not job.target.is_ik:
                yield Problem(f"{setting.name} needs a value.", f"Write `{setting.name} {option.value}`.")
        elif is_flag and not option.value:
            other = f", or {option.opposite} for the opposite" if option.opposite else ""
            yield Problem(f"`{setting}`: this flag takes no value.", f"Write {setting.name} alone{other}.")
        elif not variables.acts_by_presence(setting.name) and (
            problem := values.of_option(setting.name, setting.value, option, sweeps)
        ):
            yield problem
    for name, value in job.settings.env.items():
        if value and name not in known and (problem := values.of_variable(name, value)):
            yield problem
    for name, file in files.read_by(job.settings):
        if not (file.startswith("/") and os.access(file, os.R_OK)):
            yield Problem(f"{name}: there is no file {file}.", "Paths are relative to the matrix's file.")


def _taken_by_driver(job: Job, given: Sequence[_Setting]) -> Iterator[Problem]:
    by_variable = [setting for setting in given if not setting.name.startswith("-")]
    if not by_variable:
        return
    driver = drivers.of(job)
    passed = set(arguments.flags(driver.command(job))) - set(arguments.flags(job.settings.args))
    for setting in by_variable:
        if flag := next((s for s in setting.option.spellings if s in passed or s in driver.OWN_FLAGS), None):
            yield Problem(
                f"{setting.name} sets {flag}, which the {job.settings.driver} driver sets itself.",
                "Remove it." if flag in driver.OWN_FLAGS else "Give it as a flag, in `args` or `flags`.",
            )


def _cached_all_the_same(job: Job, given: Sequence[_Setting]) -> Iterator[Problem]:
    """Even if every cell has the setting: a server with it would read each turn anew, and be far slower."""
    if job.traffic or job.settings.turns == 1 or "cache_prompt" in job.request:
        return
    for setting in [setting for setting in given if "--cache-prompt" in setting.option.spellings][-1:]:
        if not _is_on(setting):
            cause = f"`{setting}` is only a default, and each later turn asks for the prompt cache."
            yield Problem(cause, "Use `request` with the field cache_prompt.")


def _lost(plan: Plan, job: Job, given: Sequence[_Setting]) -> Iterator[tuple[_Setting, Problem]]:
    last: dict[str, _Setting] = {}
    for setting in given:
        option = setting.option
        earlier = last.get(option.spellings[0])
        last |= dict.fromkeys(option.spellings, setting)
        if earlier and _replaces(setting, earlier):
            yield earlier, Problem(f"`{setting}` overrides `{earlier}`.", "Give each setting in one place.")
    micro, batch = last.get("-ub"), last["-b"].value if "-b" in last else _DEFAULT_BATCH
    if micro and f"{micro.value}{batch}".isdecimal() and int(micro.value or 0) > int(batch or 0) > 0:
        fix = f"Add `-b {micro.value}`."
        yield micro, Problem(f"llama.cpp cuts `{micro}` down to the batch size of {batch}.", fix)
    if all(target.backend == "cpu" for target in plan.targets.values()) and "--rpc" not in last:
        for setting in filter(None, map(last.get, _GPU_ONLY)):
            yield (
                setting,
                Problem(f"`{setting}` does nothing in a CPU build.", "Use a GPU build, or remove it."),
            )
    if drivers.of(job).PROGRAM == server.PROGRAM:
        for flag, key in _SENT_IN_REQUESTS.items():
            if flag in last:
                cause = f"`{last[flag]}` is only a default, and each request brings its own."
                yield last[flag], Problem(cause, f"Use the key `{key}`.")
        yield from _replaced_by_requests(job, last)


def _replaced_by_requests(job: Job, last: Mapping[str, _Setting]) -> Iterator[tuple[_Setting, Problem]]:
    for field in (*job.request, *(job.traffic.field_names if job.traffic else ())):
        if setting := last.get(_FLAGS_OF_FIELDS.get(field, f"--{field.replace('_', '-')}")):
            cause = f"`{setting}` is only a default, and the request's `{field}` overrides it."
            yield setting, Problem(cause, "Give each setting in one place.")
    sent_by_driver = () if job.traffic else ("cache_prompt", "ignore_eos")
    for field in sent_by_driver:
        if field not in job.request and (setting := last.get(f"--{field.replace('_', '-')}")):
            cause = f"`{setting}` is only a default, and each request brings its own."
            yield setting, Problem(cause, f"Use `request` with the field {field}.")


def _replaces(later: _Setting, earlier: _Setting) -> bool:
    """Some options, such as --lora, add up. Others have two spellings, or only one state."""
    option = later.option
    if option.value:
        single = values.is_number(option) or _ONE_CHOICE.fullmatch(option.value) or option.flag in files.DRAFT
        return bool(single) and later.value != earlier.value
    return _is_on(later) != _is_on(earlier)


def _is_on(switch: _Setting) -> bool:
    if switch.name.startswith("-"):
        return not (switch.option.opposite and not switch.option.opposite.startswith("--no-"))
    negated = switch.name != switch.option.variable
    return not negated and switch.value in ("1", "on", "true", "enabled")


def _unknown_to_source(jobs: Sequence[Job]) -> Iterator[Problem]:
    """A built program is asked by its driver. Here a flag is refused only if no cell's program can have it."""
    unknown: dict[str, frozenset[str]] = {}
    possible: set[str] = set()
    for target, program, args in {(j.target, drivers.of(j).PROGRAM, j.settings.args) for j in jobs}:
        mentioned = options.mentioned(target, program)
        for flag in arguments.flags(args):
            if mentioned and flag not in mentioned:
                unknown[flag] = mentioned
            else:
                possible.add(flag)
    for flag in sorted(unknown.keys() - possible):
        fix = "Write a space in place of `=`." if "=" in flag else did_you_mean(flag, unknown[flag])
        yield Problem(f"No program of the matrix has a flag {flag}.", fix or "Remove it.")
