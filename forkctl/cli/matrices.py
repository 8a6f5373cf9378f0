"""What `run` and `profile` share: from their options to an experiment and its folder."""

import contextlib
import itertools
import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from forkctl.cli import options
from forkctl.text import printable

if TYPE_CHECKING:
    from forkctl.declaration import Declared
    from forkctl.fork import Fork
    from forkctl.measure.plan.experiment import Experiment

_LEFT_OUT = (
    "There is no NVIDIA GPU here, so this is matrices/{0.cpu}.yaml. Left out: the CUDA build and what is "
    "compared on it, which are in matrices/{0.gpu}.yaml."
)
_AXES = {
    "driver": "server, bench or python.",
    "model": "A GGUF path, OWNER/REPO[:QUANT] on Hugging Face, or synth:NAME.",
    "build": "PROFILE[:stock][@REF] (a ref's code is run here), a folder or archive of binaries, or a server's URL.",
    "depth": "Tokens in the context before the timed generation.",
    "generate": "Tokens to generate.",
    "prompt": "Tokens of the prompt test, and of each later turn; 0 for none.",
    "concurrency": "Streams at once.",
    "turns": "Turns on one growing context.",
    "prompts": "Real prompts: chat, code, agent or a file. Default: filler.",
    "rate": "Requests a second, arriving at random. Default: back to back.",
    "graphs": "CUDA graphs: on, off or on,off.",
    "args": "One set of extra flags, such as --args='-t 4'.",
    "env": "NAME=A,B; the value null means not set.",
    "request": "FIELD=A,B: a field of each request, such as top_k=0,40.",
    "flag": "NAME=A,B: a flag as an axis, such as ub=256,512.",
}


def _complete(_ctx: click.Context, _param: click.Parameter, start: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from forkctl.fork import find_root

    root = find_root(Path.cwd())
    names = [file.stem for file in (root / "matrices").glob("*.yaml")] if root else []
    return [name for name in sorted(names) if name.startswith(start)] or [CompletionItem(start, type="file")]


matrix_options = options.combine(
    click.argument("matrix", required=False, shell_complete=_complete),
    click.option(
        "-o",
        "--output",
        metavar="RUN",
        type=click.Path(path_type=Path),
        help="Default: a new folder in results/.",
    ),
    *(click.option(f"--{key}", multiple=True, metavar="VALUES", help=text) for key, text in _AXES.items()),
    click.option(
        "--one-at-a-time/--all-combinations",
        default=None,
        help="Change one setting of the baseline in each cell.",
    ),
    click.option(
        "--compare-models/--no-compare-models", default=None, help="Compare the models with the first."
    ),
    click.option("--requests", metavar="N", help="Conversations in one measurement."),
    click.option("--timeout", metavar="TIME", help="The limit for one measurement, such as 10m."),
    click.option("--seed", metavar="N", help="For the order of cells and for sampling. Default: random."),
    click.option(
        "--lean/--no-lean", default=None, help="Compile only the CUDA kernels for the matrix's models."
    ),
    options.toolchain_options,
    click.option("--dry-run", is_flag=True, help="Check the matrix, and show its cells and their commands."),
    click.option("--force", is_flag=True, help="Go on although a check says that the result would mislead."),
    click.option("--gpus", metavar="LIST", help="GPUs to use, such as 0,1 or all. Each takes whole rounds."),
)


def experiment_from(
    name: str | None, force: bool, slurm: bool, cuda_arch: Any, cmake: Any, jobs: Any, **keys: Any
) -> tuple["Experiment", str]:
    """Also gives a name for the run. `keys` are the matrix's keys, as typed on the command line."""
    from forkctl.declaration import UNDECLARED, DefaultMatrices
    from forkctl.host import gpu
    from forkctl.measure.plan import matrix, prompts
    from forkctl.measure.plan.experiment import Experiment

    fork = options.optional_fork()
    on_gpu = bool(gpu.devices() or (slurm and cuda_arch))
    declared = fork.variables if fork else UNDECLARED
    given = {key: _typed(key, value, declared) for key, value in keys.items() if value not in (None, ())}
    notes: tuple[str, ...] = ()
    if name is None and not given.keys() & _AXES.keys():
        defaults = fork.default_matrices if fork else DefaultMatrices()
        name = defaults.gpu if on_gpu else defaults.cpu
        notes = () if name == defaults.gpu else (_LEFT_OUT.format(defaults),)
    file = _find(name, fork) if name else None
    base = file.parent if file else Path.cwd()
    if base != Path.cwd():  # a path on the command line is relative to the working directory, not the file
        for key in given.keys() & {"model", "build"}:
            given[key] = [str(Path(v).absolute()) if _is_path(v, fork) else v for v in given[key]]
        if fork and "build" in given:
            given["build"] = [_anchored(build, fork) for build in given["build"]]
        if "prompts" in given:
            given["prompts"] = [
                v if v in (None, *prompts.BUILT_IN) else str(Path(v).expanduser().absolute())
                for v in given["prompts"]
            ]
    if "flag" in given:
        given["flags"] = given.pop("flag")
    overrides = options.overrides(fork, cuda_arch, cmake, jobs)
    loaded = matrix.load(file, given, on_gpu, declared)
    return Experiment(loaded, fork, base, overrides, force, slurm, notes), file.stem if file else "run"


def _exists(text: str) -> bool:
    return os.access(text, os.F_OK)  # Path.exists raises for text that is too long to be a name


def _anchored(build: str, fork: "Fork") -> str:
    """With the path of the repository in `PROFILE@PATH#REF` made absolute."""
    from dataclasses import replace

    from forkctl.builds import builder, profiles

    if builder.is_profile(fork, build) and (name := profiles.parse_name(fork, build)).ref:
        return str(replace(name, ref=name.ref.anchored(Path.cwd())))
    return build


def _is_path(value: str, fork: "Fork | None") -> bool:
    return _exists(value) and not (fork and (fork.profiles_dir / f"{value}.yaml").exists())


def _typed(key: str, value: Any, declared: "Declared") -> Any:
    from forkctl.measure import variables

    for item in value if key in _AXES and key not in ("args", "model", "build", "prompts") else ():
        if re.search(r"\d,0\d\d\b", item):
            raise click.BadParameter(
                f"commas make a list; write `{item}` without separators", param_hint=f"--{key}"
            )
    if key == "env":
        env: dict[str, list[str | None]] = {}
        for item in value:
            name, equals, text = item.partition("=")
            if not equals:
                raise click.BadParameter(f"write {name}=VALUE, or {name}=A,B for an axis", param_hint="--env")
            parts = (
                [text]
                if variables.holds_commas(name, declared) and "null" not in text
                else text.strip("[]").split(",")
            )
            env.setdefault(name, []).extend(None if p.strip() in ("null", "~") else p.strip() for p in parts)
        return env
    if key in ("request", "flag"):
        return _named_axes(key, value)
    if key == "args":
        return list(value)
    if key in _AXES:
        parts = [part.strip() for item in value for part in ([item] if _exists(item) else item.split(","))]
        return [None if part == "null" and key in ("prompts", "rate") else part for part in parts]
    return value


def _named_axes(key: str, items: tuple[str, ...]) -> dict[str, list[str | None]]:
    from forkctl.measure.plan import flags, request

    axes: dict[str, list[str | None]] = {}
    for item in items:
        name, equals, text = item.partition("=")
        try:
            if not equals:
                raise ValueError(f"write {name}=VALUE, or {name}=A,B for an axis")
            axes.setdefault(name, []).extend((request if key == "request" else flags).split(name, text))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint=f"--{key}") from None
    return axes


def _find(name: str, fork: "Fork | None") -> Path:
    from forkctl.errors import InputError, suggest
    from forkctl.fork import Fork

    path = Path(name).expanduser()
    if path.is_file():
        return path.absolute()
    if "/" in name and not name.startswith("matrices/"):
        raise InputError(f"There is no matrix at {path}.", "Check the path.")
    files = {file.stem: file for file in (fork or Fork.find(Path.cwd())).matrices_dir.glob("*.y*ml")}
    if path.stem not in files:
        hint = (
            suggest(path.stem, files) if files else "Write one, or give its keys as options, such as --model."
        )
        raise InputError(f"There is no matrix `{name}`, here or in matrices/.", hint)
    return files[path.stem]


def run_path(output: Path | None, fork: "Fork | None", name: str) -> Path:
    """A default name is taken at once, since another run may start while this one is still building."""
    from forkctl.runs.folder import refuse_occupied

    if output:
        refuse_occupied(output)
        return output
    stem = (fork.results_dir if fork else Path("results")) / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    made = [] if stem.parent.exists() else [stem.parent]
    for number in itertools.count():
        path = Path(f"{stem}-{number}" if number else stem)
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            if not os.path.lexists(path):  # it is results/ that is no folder
                raise
    if context := click.get_current_context(silent=True):
        context.call_on_close(lambda: _remove_if_empty([path, *made]))
    return path


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def gpu_list(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def own_command() -> list[str]:
    return ["forkctl", *(word.encode(errors="backslashreplace").decode() for word in sys.argv[1:])]


def show_plan(experiment: "Experiment") -> None:
    from forkctl.measure.plan.experiment import command_line

    plan, notes = experiment.plan()
    for index, cell in enumerate(plan.cells):
        s = cell.settings
        role = (
            f"skipped: {cell.skipped}"
            if cell.skipped
            else f"against {cell.baseline}"
            if cell.baseline
            else "baseline"
        )
        workload = f"{s.driver}, {s.model}, depth {s.depth}, generate {s.generate}"
        workload += "".join(
            f", {key} {getattr(s, key)}" for key in ("concurrency", "turns") if getattr(s, key) > 1
        )
        workload += "".join(f", {key} {getattr(s, key)}" for key in ("prompts", "rate") if getattr(s, key))
        click.echo(printable(f"{cell.id}  {workload}, {plan.targets[s.build].build.label}  ({role})"))
        if not cell.skipped:
            click.echo(f"    {printable(command_line(plan, index))}")
    click.echo(f"\n{sum(not cell.skipped for cell in plan.cells)} cells, rounds: {plan.matrix.rounds}.")
    for name, target in plan.targets.items():
        if target.recipe:
            click.echo(f"{printable(name)} has to be built first; its flags are checked then.")
    for note in notes:
        click.echo(printable(note))
