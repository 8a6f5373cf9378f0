"""From the user's options to a search that is ready to start."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from forkctl.errors import InputError
from forkctl.measure import arguments
from forkctl.measure.drivers import server
from forkctl.measure.job import Job
from forkctl.measure.plan.axes import PLAIN_AXES
from forkctl.measure.plan.experiment import Experiment
from forkctl.runs.folder import RunFolder
from forkctl.studies.tune import space
from forkctl.studies.tune.need import Need
from forkctl.studies.tune.record import Dimension, Tuning

BUDGET_SECONDS = 600
CONTEXT = 4096
_CACHE_RAM = ("--cache-ram", "-cram")
_ONLY_WITH_CUDA = ("peak_vram", "energy")


@dataclass(frozen=True)
class Request:
    experiment: Experiment
    """Its `flags` and `env` with several values are dimensions. Everything else in it is fixed."""
    need: Need
    context: int | None = None
    only: Sequence[str] = ()
    without: Sequence[str] = ()

    def plan(self) -> Tuning:
        """Compiles and measures nothing."""
        matrix = self.experiment.matrix
        several = [key for key in (*PLAIN_AXES, "args") if len(getattr(matrix, key)) > 1]
        if several := several + [name for name, values in matrix.request.items() if len(values) > 1]:
            raise InputError(
                f"`{several[0]}` has several values, and a search is for one model, build and workload.",
                "Give one. To search a flag's values, write them as `--flag ub=256,512`.",
            )
        plan, _ = self.fixed().plan()
        job = plan.jobs[0]
        if job.target.driver:
            raise InputError(
                f"{job.settings.build} is running already, so its flags cannot be changed.",
                "Name a build that forkctl can start.",
            )
        for name in (self.need.objective, *(limit.metric for limit in self.need.limits)):
            if name in _ONLY_WITH_CUDA and not job.expects_gpu:
                raise InputError(
                    f"`{name}` is measured only for a CUDA build on a GPU.", "Use one, or leave it out."
                )
        need = self.need.model_copy(update={"context": self._context(job)})
        own = self._own_dimensions()
        if bounded := self._must_bound_prompt_cache(job, own):
            job = replace(
                job,
                settings=job.settings.model_copy(update={"args": (*job.settings.args, "--cache-ram", "0")}),
            )
        dimensions, notes = space.derive(job, need, own, self.only, self.without)
        if bounded:
            notes.append(
                "The prompt cache is off, since it would outgrow the limit on RAM. --cache-ram gives it a size."
            )
        if job.header is None:
            notes.append("The model is not here yet. Once it is, the search may gain dimensions.")
        elif not dimensions:
            raise InputError(
                " ".join(["Nothing is left to search.", *notes]),
                "One value fixes a setting. Give several to search it, as in `--flag fa=on,off`, or widen --only.",
            )
        budget = matrix.budget or BUDGET_SECONDS
        return Tuning(
            need=need,
            base=job.settings,
            space=tuple(dimensions),
            notes=tuple(notes),
            budget_seconds=budget,
            checks_output=matrix.check_output,
        )

    def create(self, path: Path, command: Sequence[str]) -> RunFolder:
        """Makes whichever model or build is missing. The binaries then say which flags they take."""
        self.plan()
        folder = self.fixed().create(path, command)
        self.plan().save(path)
        return folder

    def fixed(self, **axes: dict[str, list[str | None]]) -> Experiment:
        """With each of the user's dimensions left out, but for those in `axes`."""
        matrix = self.experiment.matrix
        changes = {
            key: {name: values for name, values in getattr(matrix, key).items() if len(values) == 1}
            | axes.get(key, {})
            for key in ("flags", "env")
        }
        return replace(self.experiment, matrix=matrix.model_copy(update=changes | {"budget": None}))

    def _must_bound_prompt_cache(self, job: Job, own: Sequence[Dimension]) -> bool:
        """It fills over many more conversations than a measurement has. Filler is measured without it anyway."""
        searched = any(arguments.has(choice.args, _CACHE_RAM) for each in own for choice in each.choices)
        return bool(
            job.settings.prompts
            and any(limit.metric == "peak_ram" for limit in self.need.limits)
            and job.target.takes(server.PROGRAM, "--cache-ram")
            and not (searched or job.sets(_CACHE_RAM, "LLAMA_ARG_CACHE_RAM"))
        )

    def _own_dimensions(self) -> list[Dimension]:
        """Each goes through the checks of a matrix, against a baseline that lacks it."""
        found = []
        for key in ("flags", "env"):
            for name, values in getattr(self.experiment.matrix, key).items():
                if len(values) > 1:
                    plan, _ = self.fixed(**{key: {name: list(dict.fromkeys([None, *values]))}}).plan()
                    baseline, *others = (job.settings for job in plan.jobs)
                    found.append(space.of_cells(name, baseline, others))
        return found

    def _context(self, job: Job) -> int:
        matrix = self.experiment.matrix
        if job.sets(server.CONTEXT, "LLAMA_ARG_CTX_SIZE") or any(
            arguments.has(args, server.CONTEXT) for args in matrix.every_args
        ):
            if self.context:
                raise InputError("--context and -c both set the context.", "Keep --context.")
            return 0
        trained = min(job.header.numbers("context_length"), default=None) if job.header else None
        if self.context and trained and self.context > trained:
            raise InputError(
                f"{job.settings.model} has {trained:,} tokens of context, and the need is {self.context:,}.",
                f"The nearest that works is --context {trained}.",
            )
        return max(self.context or min(CONTEXT, trained or CONTEXT), job.context)
