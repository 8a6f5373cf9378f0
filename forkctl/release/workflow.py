"""From a BUILD to the files of a release. Whatever can be refused is refused before anything compiles."""

from pathlib import Path

from forkctl.builds import builder
from forkctl.builds.recipe import Overrides
from forkctl.fork import Fork
from forkctl.release import image, package, previous, signing, wheel


def release(
    fork: Fork | None,
    name: str,
    overrides: Overrides,
    output: Path,
    *,
    cuda_runtime: bool,
    force: bool,
    since: str | None,
    key: Path | None,
    with_image: bool,
    with_wheel: bool,
) -> list[Path]:
    if key:
        signing.require_usable(key)
    if with_image:
        image.require_tool()
    planned = builder.plan(fork, name, overrides)
    package.require_fit(planned, force)
    package.require_version(planned, overrides.release)
    version = planned.record.release if planned.record else None
    before = previous.find(fork, since, version)
    build = builder.finish(planned, overrides.jobs)
    return package.package(
        build,
        output,
        cuda_runtime=cuda_runtime,
        force=force,
        with_image=with_image,
        with_wheel=with_wheel,
        key=key,
        since=before,
    )


def python_wheel(fork: Fork | None, name: str, overrides: Overrides, output: Path) -> Path:
    planned = builder.plan(fork, name, overrides)
    wheel.require_match(planned)
    return wheel.make_wheel(builder.finish(planned, overrides.jobs), output)
