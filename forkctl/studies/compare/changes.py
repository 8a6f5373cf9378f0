"""The change in each test from OLD to NEW, and how far the evidence carries."""

import math
import statistics
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl.errors import InputError
from forkctl.runs.folder import MANIFEST, load_run
from forkctl.stats import intervals, words
from forkctl.stats.pairing import Comparison
from forkctl.stats.summary import summarize
from forkctl.studies.compare import identity, llama_bench, runs
from forkctl.studies.compare.matching import Match, match
from forkctl.studies.compare.results import Process, Result, Side
from forkctl.text import printable

MARGIN = 0.01
PROCESS_NOISE = 0.02
"""The standard deviation between processes that is assumed where there is only one."""


@dataclass(frozen=True)
class Change:
    match: Match
    found: Comparison

    @property
    def one_process(self) -> bool:
        return min(len(self.match.old.processes), len(self.match.new.processes)) == 1


@dataclass(frozen=True)
class Changes:
    old: Side
    new: Side
    changes: tuple[Change, ...]
    noise: float

    @property
    def machine_differences(self) -> dict[str, tuple[str, str]] | None:
        """None if a side does not record its machine."""
        old, new = self.old.machine, self.new.machine
        shared = [name for name in old if name in new]
        return {name: (old[name], new[name]) for name in shared if old[name] != new[name]} if shared else None


def compare(old: Path, new: Path, noise: float = PROCESS_NOISE, same_model: bool = False) -> Changes:
    """Each path is a run's folder, or each is a file of llama-bench output.

    With `same_model`, the models of two files are paired although their rows describe them differently.
    """
    paths = [path.parent if path.name == MANIFEST else path for path in (old, new)]
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Give two runs, or two files of llama-bench output.")
    folders = [path for path in paths if path.is_dir()]
    if len(folders) == 1:
        raise InputError(
            f"{folders[0]} is a folder and the other is a file. Give two runs or two files.",
            f"`forkctl report {folders[0]} --format llama-bench` makes a file of a run.",
        )
    if not folders:
        return compare_sides(llama_bench.read(old), llama_bench.read(new), noise, same_model)
    if same_model:
        raise InputError("--same-model is for files of llama-bench output.", "A run names its models itself.")
    before, after = (summarize(load_run(folder)) for folder in folders)
    names = runs.variables(before, after)
    return compare_sides(runs.side_of(before, names), runs.side_of(after, names), noise)


def compare_sides(old: Side, new: Side, noise: float = PROCESS_NOISE, same_model: bool = False) -> Changes:
    old, new = identity.aligned(old, new, same_model)
    if not all(process.timed for result in (*old.results, *new.results) for process in result.processes):
        old, new = _by_mean_of_rates(old), _by_mean_of_rates(new)
    matches = match(old.results, new.results)
    if not matches:
        notes = [f"  {printable(note)}" for note in old.notes + new.notes]
        raise InputError(
            "\n".join(["The two have no test in common.", _contents(old), _contents(new), *notes]),
            _remedy(old, new),
        )
    alpha = intervals.error_rate(len(matches))
    return Changes(old, new, tuple(_change(found, alpha, noise) for found in matches), noise)


def _by_mean_of_rates(side: Side) -> Side:
    """Held against Markdown's mean of rates, a true speed would seem slower."""

    def stated(process: Process) -> Process:
        return replace(process, tokens_per_second=process.mean_of_rates or process.tokens_per_second)

    results = (replace(result, processes=tuple(map(stated, result.processes))) for result in side.results)
    return replace(side, results=tuple(results))


def _remedy(old: Side, new: Side) -> str:
    if {result.test for result in old.results} & {result.test for result in new.results}:
        if any(result.sparse for result in (*old.results, *new.results)):
            return (
                "Their settings differ, or a Markdown row could stand for several rows of the other side, "
                "since it omits defaults and file names. Measure the same settings, with `-o json`."
            )
        return "Their settings or model files differ. Measure the same ones on both sides."
    workloads = [{r.test.rpartition(", ")[2] for r in side.results if r.model} for side in (old, new)]
    if workloads[0] & workloads[1]:
        return "The models differ in type or size. If two builds describe one file so, add --same-model."
    return "Measure the same model, workload and settings on both sides."


def _contents(side: Side) -> str:
    tests = list(dict.fromkeys(f"[{result.test}]" for result in side.results))
    return printable(f"  {side.name}: {words.some(tests, 3) or 'no finished measurement'}")


def _change(found: Match, alpha: float, noise: float) -> Change:
    (old, old_parts), (new, new_parts) = _log_speed(found.old, noise), _log_speed(found.new, noise)
    width = intervals.unpaired_width([*old_parts, *new_parts], alpha)
    return Change(found, Comparison.from_logs(new - old, width, MARGIN))


def _log_speed(result: Result, noise: float) -> tuple[float, list[tuple[float, float]]]:
    """The mean, and the parts of its variance with their degrees of freedom."""
    logs = [math.log(process.tokens_per_second) for process in result.processes]
    if len(logs) > 1:
        # Rounded figures can be equal by chance, but processes differ at least as their repetitions imply.
        least = statistics.fmean(process.spread**2 / process.repetitions for process in result.processes)
        return statistics.fmean(logs), [(max(statistics.variance(logs), least) / len(logs), len(logs) - 1)]
    only = result.processes[0]
    return logs[0], [(noise**2, math.inf), (only.spread**2 / only.repetitions, max(only.repetitions - 1, 1))]
