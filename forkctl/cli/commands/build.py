import json
from typing import Any

import click

from forkctl.cli import options


@click.command("build", cls=options.BuildCommand, short_help="Build a profile, or find it built.")
@click.argument("names", nargs=-1, metavar="[BUILD]...", shell_complete=options.complete_build)
@options.build_options
@click.option("--json", "as_json", is_flag=True, help="Print a list of {name, bin_dir, label, record}.")
def command(names: tuple[str, ...], as_json: bool, models: tuple[str, ...], **choices: Any) -> None:
    """Build each BUILD, or find it built, and print its folder of programs.

    A BUILD starts with a profile in builds/. The default is `cuda` on a machine with an NVIDIA GPU or with
    --cuda-arch, and `cpu` elsewhere. The code of a ref is confined: it gets none of your files, keys or network.

    \b
      cuda                  the fork
      cuda:stock            the pin, without the patches
      cuda:upto=PATCH       the series as far as that patch
      cuda:without=PATCH    the series without it
      cuda:with=REF         the series and the change that REF makes
      cuda[:stock]@REF      on another ref: pull/N/head, a tag, pypi:VERSION or URL#REF

    \b
    Examples:
      forkctl build cpu
      forkctl build cuda cuda:stock --cuda-arch 90 --for synth:small synth:8b
    """
    from forkctl.builds import builder
    from forkctl.host import gpu

    fork = options.optional_fork()
    overrides = options.overrides(fork, models=models, **choices)
    names = names or ("cuda" if overrides.cuda_architectures or models or gpu.devices() else "cpu",)
    plans = [builder.plan(fork, name, overrides) for name in names]  # mistakes show before any compiling
    builds = [builder.finish(plan, overrides.jobs) for plan in plans]
    if as_json:
        items = [
            {
                "name": build.name,
                "bin_dir": str(build.bin_dir),
                "label": build.label,
                "record": build.record and build.record.model_dump(mode="json"),
            }
            for build in builds
        ]
        click.echo(json.dumps(items, indent=2))
        return
    for build in builds:
        click.echo(f"{build.label}: {build.bin_dir}")
