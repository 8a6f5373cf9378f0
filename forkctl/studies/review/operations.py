"""Runs upstream's test-backend-ops on the two builds of a review, for correctness and for speed."""

import contextlib
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl import progress
from forkctl.builds import elf
from forkctl.measure.child import CellError
from forkctl.measure.execute.lanes import Lane
from forkctl.measure.execute.worker import Worker
from forkctl.measure.job import Job
from forkctl.runs.folder import RunFolder
from forkctl.studies.review.record import OperationTests, OperationTimes, Review

TESTER, EXPORTER = PROGRAMS = ("test-backend-ops", "test-export-graph-ops")
ROUNDS = 6
MOST_SUSPECTS = 8
RETRIES = 5
MOST_RETRIED = 40
"""More failures than this are no chance."""

_TIME_LIMIT = 3 * 3600
_DEVICES = {"cuda": "CUDA0", "cpu": "CPU"}
_CASE = r"  ([A-Z]\w*\(.*\)): "
_RESULT = re.compile(rf"^(.*?){_CASE}(?:\x1b\[[\d;]*m)?(OK|FAIL)", re.MULTILINE)
# For a model's cases upstream leaves its guard tensors unset, and fails a case if they happen to hold a NaN.
# glibc can hand out zeroed memory. On a GPU such a failure says nothing, so the case is not counted.
_ZEROED_MEMORY: dict[str, str | None] = {"MALLOC_PERTURB_": "255"}
_UNSET_MEMORY = re.compile(r"(\[(NONE|SET_ROWS)\] NaN at index \d+ \(\w+=-?nan \w+=-?nan\) ?)+")
_TIME = re.compile(rf"{_CASE} *\d+ runs - +(\d+\.\d+) us/run")


@dataclass(frozen=True)
class _Side:
    name: str
    jobs: Sequence[Job]
    """One for each model."""
    logs: Path
    scratch: Path

    def run(self, program: str, args: Sequence[str], log_name: str) -> tuple[str, str | None]:
        """Its output, and the cause if it failed."""
        job = self.jobs[0]
        job = replace(job, env=job.env | _ZEROED_MEMORY) if args[0] == "test" else job
        if not (path := job.target.build.bin_dir / program).is_file():
            raise CellError(f"the build {self.name} has no {program}")
        log_file = self.logs / f"ops-{self.name.split()[0]}-{log_name}.log"
        with job.start([str(path), *args], log_file) as child:
            try:
                child.wait()
            except CellError as error:
                return child.log, f"{error.message} (log: logs/{log_file.name})"
            return child.log, None

    def try_cases(self, mode: str, selection: Sequence[str], log_name: str) -> tuple[str, str | None]:
        device = _DEVICES.get(self.jobs[0].target.backend)
        return self.run(TESTER, [mode, *(["-b", device] if device else []), *selection], log_name)

    def model_cases(self) -> list[str]:
        """The operations in the models' graphs. Each build lists its own, since a change may renumber them."""
        whole, one = self.scratch / f"{self.name}.txt", self.scratch / "model.txt"
        if not whole.exists():
            lines: list[str] = []
            for job in self.jobs:
                _, failure = self.run(
                    EXPORTER, ["-m", str(job.model), "-c", "1024", "-o", str(one)], "export"
                )
                if failure:
                    raise CellError(f"{EXPORTER} {failure}")
                lines += one.read_text(errors="replace").splitlines(keepends=True)
            whole.write_text("".join(dict.fromkeys(lines)))
        return ["--test-file", str(whole)]


@dataclass(frozen=True)
class Operations:
    review: Review
    before: _Side
    after: _Side
    margin: float

    def test(self) -> OperationTests:
        try:
            with progress.task("Testing the operations"):
                return self._test()
        except CellError as error:
            return OperationTests(missing=error.message)

    def time(self) -> OperationTimes:
        try:
            with progress.task("Timing the operations") as update:
                return self._time(update)
        except CellError as error:
            return OperationTimes(missing=error.message)

    @property
    def _chosen(self) -> list[str]:
        typed = {"-o": self.review.ops, "-p": self.review.op_params}
        return [word for flag, value in typed.items() if value for word in (flag, value)]

    def _test(self) -> OperationTests:
        build = self.after.jobs[0].target.build
        on_cpu = build.backend == "cpu"
        if on_cpu and not any(elf.contains(f, b"cpu_set_use_ref") for f in self._code_of_tester()):
            raise CellError("this CPU build has no second implementation to be compared with")
        # A lean build aborts at the first kernel that it lacks, and the CPU is slow and compared only with itself.
        by_model = not self._chosen and (on_cpu or build.is_lean())
        scope = "the models' operations" if by_model else f"upstream's cases {' '.join(self._chosen)}".strip()
        scope += ", against the CPU's reference code" if on_cpu else ", against the CPU"

        def results(side: _Side, only: Sequence[str] = ()) -> tuple[dict[str, bool], str | None]:
            selection = [
                *(side.model_cases() if by_model else self._chosen),
                *(["-o", ",".join(only)] if only else []),
            ]
            log, failure = side.try_cases("test", selection, "retry" if only else "test")
            found: dict[str, bool] = {}
            every = _RESULT.findall(log)
            for complaints, case, result in every:
                if not (by_model and _UNSET_MEMORY.fullmatch(complaints)):
                    found[case] = found.get(case, True) and result == "OK"
            explained = re.search(r"\d+ tests passed", log) and any(result == "FAIL" for *_, result in every)
            return found, None if explained else failure

        after, crash = results(self.after)
        before, crash_before = results(self.before) if crash or not all(after.values()) else ({}, None)
        wrong = [case for case, passed in after.items() if not passed]
        new = [case for case in wrong if before.get(case, True)]
        sporadic: list[str] = []
        if suspects := wrong if len(wrong) <= MOST_RETRIED else new if len(new) <= MOST_RETRIED else []:
            # Upstream draws new random inputs each time, and a few cases are close to their bound.
            tries = [
                [results(side, suspects)[0] for side in (self.before, self.after)] for _ in range(RETRIES)
            ]
            old = {case: sum(not found.get(case, True) for found, _ in tries) for case in suspects}
            own = {case: sum(not found.get(case, False) for _, found in tries) for case in suspects}
            sporadic = [case for case in suspects if not own[case]]
            new = [case for case in suspects if own[case] > 2 * old[case]]
        if not new and crash and crash_before:
            raise CellError(f"{TESTER} stops on both builds: {crash}")
        if not after and not crash:
            raise CellError(f"{TESTER} ran no case")
        return OperationTests(
            scope=scope,
            passed=len(after) - len(wrong) + len(sporadic),
            failed=(*new, *([f"{TESTER} {crash}"] if crash and not crash_before else [])),
            failed_before=tuple(case for case in wrong if case not in (*new, *sporadic)),
            sporadic=tuple(sporadic),
        )

    def _code_of_tester(self) -> list[Path]:
        build = self.after.jobs[0].target.build
        if not (build.bin_dir / TESTER).is_file():
            raise CellError(f"the build {self.after.name} has no {TESTER}")
        return build.code_of(TESTER)

    def _time(self, update: progress.Update) -> OperationTimes:
        """A case takes a second, so one pass picks the suspects. Only the later rounds count, being unbiased."""

        def times(side: _Side, only: Sequence[str], name: str) -> dict[str, float]:
            selection = [*(self._chosen or side.model_cases()), *(["-o", ",".join(only)] if only else [])]
            log, failure = side.try_cases("perf", selection, name)
            if failure:
                raise CellError(f"{TESTER} {failure}")
            return {case: float(time) for case, time in _TIME.findall(log) if float(time)}

        def pairs(only: Sequence[str], round: int) -> dict[str, tuple[float, float]]:
            order = (self.after, self.before) if round % 2 else (self.before, self.after)
            found = {side.name: times(side, only, f"perf-{round}") for side in order}
            old, new = found[self.before.name], found[self.after.name]
            update(round + 1, ROUNDS + 1, "")
            return {case: (old[case], new[case]) for case in old if case in new}

        changes = {case: abs(math.log(new / old)) for case, (old, new) in pairs((), 0).items()}
        if not changes:
            raise CellError(f"{TESTER} timed no case on both builds")
        suspects = sorted(
            (c for c in changes if changes[c] > self.margin), key=changes.__getitem__, reverse=True
        )
        kept = suspects[:MOST_SUSPECTS]
        rounds = [pairs(kept, round) for round in range(1, ROUNDS + 1)] if kept else []
        microseconds = {case: tuple(found[case] for found in rounds if case in found) for case in kept}
        return OperationTimes(timed=len(changes), suspects=len(suspects), microseconds=microseconds)


@contextlib.contextmanager
def prepared(folder: RunFolder, lane: Lane, review: Review) -> Iterator[Operations]:
    manifest, worker = folder.manifest, Worker(folder)
    with lane.held(worker.cancel), tempfile.TemporaryDirectory(prefix="forkctl-") as scratch:

        def side(name: str, build: str) -> _Side:
            cells = {cell.settings.model: cell for cell in manifest.cells if cell.settings.build == build}
            jobs = [replace(worker.job(cell, lane), timeout=_TIME_LIMIT) for cell in cells.values()]
            return _Side(name, jobs, folder.path / "logs", Path(scratch))

        before, after = manifest.builds
        yield Operations(
            review, side("without the change", before), side("with the change", after), manifest.margin
        )
