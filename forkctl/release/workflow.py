"""From a BUILD to the files of a release. Whatever can be refused is refused before anything compiles."""

from pathlib import Path

from forkctl.builds import builder
from forkctl.builds.recipe import Overrides
from forkctl.errors import InputError
from forkctl.fork import Fork
from forkctl.release import image, package, previous, signing, wheel


def release(
    fork: Fork | None,
    name: str,
    overrides: Overrides,
    output: Path,
    wanted: package.Wanted,
    since: str | None,
) -> list[Path]:
    if wanted.key:
        signing.require_usable(wanted.key)
    if wanted.image:
        image.require_tool()
    planned = builder.plan(fork, name, overrides)
    version = package.require_fit(planned, wanted).release
    if overrides.release not in (None, version):
        raise InputError(
            f"{planned.name} was not built as {overrides.release}, so its programs would give another version.",
            "Package its profile instead, which compiles only the new version into it.",
        )
    before = previous.find(fork, since, version)
    return package.package(builder.finish(planned, overrides.jobs), output, wanted, before)


def python_wheel(fork: Fork | None, name: str, overrides: Overrides, output: Path) -> Path:
    planned = builder.plan(fork, name, overrides)
    wheel.require_match(planned)
    return wheel.make_wheel(builder.finish(planned, overrides.jobs), output)
