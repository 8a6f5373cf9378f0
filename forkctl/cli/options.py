"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from forkctl.builds.recipe import Overrides
    from forkctl.fork import Fork
    from forkctl.studies.serve.workflow import Request

ValueT = TypeVar("ValueT")
CommandT = TypeVar("CommandT", bound=Callable[..., Any])


def combine(*options: Callable[[Any], Any]) -> Callable[[CommandT], CommandT]:
    def decorate(function: CommandT) -> CommandT:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def optional_fork() -> "Fork | None":
    """Binaries built elsewhere can be run and measured with no fork."""
    from forkctl.fork import Fork, find_root

    root = find_root(Path.cwd())
    return Fork.load(root) if root else None


def complete_build(_ctx: click.Context, _param: click.Parameter, start: str) -> list[str]:
    from forkctl.fork import find_root

    root = find_root(Path.cwd())
    names = [file.stem for file in (root / "builds").glob("*.yaml")] if root else []
    return [name for stem in sorted(names) for name in (stem, f"{stem}:stock") if name.startswith(start)]


toolchain_options = combine(
    click.option(
        "--cuda-arch",
        multiple=True,
        metavar="ARCH",
        envvar="FORKCTL_CUDA_ARCH",
        show_envvar=True,
        help="CUDA architectures, such as 89 or 86,120a. Default: the profile's, or this machine's GPUs.",
    ),
    click.option(
        "-D", "cmake", multiple=True, metavar="NAME=VALUE", help="A CMake option, over the profile's."
    ),
    click.option(
        "-j",
        "--jobs",
        type=click.IntRange(1),
        help="Compilers at once. Default: what cores and memory allow.",
    ),
)


class BuildCommand(click.Command):
    """Takes `--for A B`, which click has no form for, as `--for A --for B`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        words: list[str] = []
        for word in args[:end]:
            words += ["--for", word] if words[-2:-1] == ["--for"] and _is_model(word) else [word]
        return super().parse_args(ctx, words + args[end:])


def _is_model(word: str) -> bool:
    from forkctl.models import catalog

    return word.endswith(".gguf") or catalog.is_name(word)


build_options = combine(
    toolchain_options,
    click.option(
        "--for",
        "models",
        multiple=True,
        metavar="MODEL...",
        help="Build lean: only the CUDA kernels for these models.",
    ),
    click.option(
        "--kv-type",
        "kv_types",
        multiple=True,
        metavar="TYPE",
        help="A KV cache type to keep in a lean build.",
    ),
)


def overrides(
    fork: "Fork | None",
    cuda_arch: tuple[str, ...],
    cmake: tuple[str, ...],
    jobs: int | None,
    models: tuple[str, ...] = (),
    kv_types: tuple[str, ...] = (),
) -> "Overrides":
    from forkctl.builds.profiles import option_name
    from forkctl.builds.recipe import Overrides

    options = {}
    for item in cmake:
        name, equals, value = item.partition("=")
        try:
            options[option_name(name.partition(":")[0])] = value
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="-D") from None
        if not equals:
            raise click.BadParameter(f"write {name}=VALUE", param_hint="-D")
    if kv_types and not models:
        raise click.UsageError("--kv-type belongs to a lean build: add --for MODEL.")
    lean = None
    if models:
        from forkctl.models.catalog import kernels_for

        lean = kernels_for(models, listed(*kv_types), fork)
    return Overrides(cuda_arch, options, lean, jobs)


serving_options = combine(
    click.argument("flags", nargs=-1, metavar="[-- FLAGS]", type=click.UNPROCESSED),
    click.option(
        "--build",
        metavar="BUILD",
        shell_complete=complete_build,
        help="A profile, a folder, or a release's archive or address. "
        "Default: the fork that you are in, else an installed wheel of programs, else forkctl's own fork.",
    ),
    click.option("--untuned", is_flag=True, help="Leave out what `tune` confirmed."),
    click.option("--force", is_flag=True, help="Go on although the model is larger than the memory."),
    toolchain_options,
)


def serving_request(
    model: str, flags: tuple[str, ...], build: str | None, untuned: bool, force: bool, **toolchain: Any
) -> "Request":
    from forkctl.studies.serve.workflow import Request

    if flags and not flags[0].startswith("-"):
        raise click.UsageError(f"Give one MODEL. `{flags[0]}` is no flag of llama-server's.")
    fork = optional_fork()
    return Request(model, flags, fork, build, overrides(fork, **toolchain), not untuned, force)


output_folder = click.option(
    "-o",
    "--output",
    default="dist",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to put it. Default: dist.",
)


def listed(*typed: str | None) -> list[str]:
    """The names in options that hold lists with commas."""
    return [name.strip() for text in typed if text for name in text.split(",")]


def parsed(parse: Callable[[str], ValueT], typed: str | None, option: str) -> ValueT | None:
    try:
        return None if typed is None else parse(typed)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=option) from None
