"""From a BUILD on the command line to finished binaries."""

import contextlib
import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from forkctl import storage
from forkctl.builds import archive, components, download, editor, names, sources, strangers, web_ui
from forkctl.builds.binaries import RECORD, Build, BuildRecord
from forkctl.builds.profiles import Profile, architectures, is_on, load_profile, parse_name, profile_files
from forkctl.builds.recipe import Overrides, Recipe, make_recipe
from forkctl.builds.toolchain import compilers
from forkctl.builds.workspace import Workspace
from forkctl.errors import ForkctlError, InputError, suggest
from forkctl.fork import Fork
from forkctl.host import resources
from forkctl.series.checkout.repository import Checkout
from forkctl.series.source import SourceTree
from forkctl.typed import resolve_path

log = logging.getLogger(__name__)

_NO_OVERRIDES = Overrides()
_LICENCES = ("LICENSE", "licenses/*", "vendor/**/LICENSE*")


def plan(
    fork: Fork | None, name: str, overrides: Overrides = _NO_OVERRIDES, base: Path = Path()
) -> Build | Recipe:
    """The build if it exists, else the recipe for it. `name` is a profile, or a path relative to `base`."""
    profiles = profile_files(fork) if fork else {}
    if fork is None or not is_profile(fork, name, base):
        path = download.archive_at(name) if download.is_address(name) else resolve_path(name, base)
        if path.exists():
            return Build.open(path if path.is_dir() else archive.unpacked(path), name)
        if "@" in name:
            name = names.BuildName.parse(name).profile  # the rest may hold a token
        if "/" in name or name.endswith(archive.SUFFIXES):
            raise InputError(f"There is no build at {path}.", "Check the path.")
        if fork is None:
            raise InputError(
                f"`{name}` is not a folder, and there is no fork.yaml here to make it a profile.",
                "Run `forkctl init` to start a fork, or name a folder of binaries.",
            )
        raise InputError(f"There is no build profile or folder `{name}`.", suggest(name, profiles))
    return _plan_profile(fork, *_profile_and_source(fork, name, base), overrides)


def at_hand(fork: Fork, name: str, overrides: Overrides = _NO_OVERRIDES) -> list[Build]:
    """The finished builds of a profile as it stands, lean or not and with any toolchain. It needs no compiler."""
    profile, source = _profile_and_source(fork, name, Path())
    return [
        build
        for build in finished_builds(fork)
        if (record := build.record) and record.profile == name and record.tree == source.tree
        for theirs in [replace(overrides, lean=record.lean, web_ui=record.web_ui)]
        if make_recipe(fork, profile, source, theirs, like=record).id == record.id
    ]


def _profile_and_source(fork: Fork, name: str, base: Path) -> tuple[Profile, SourceTree]:
    profile, parsed = load_profile(fork, name), parse_name(fork, name)
    anchored = replace(parsed, ref=parsed.ref and parsed.ref.anchored(base))
    return profile, sources.source_of(fork, profile, anchored)


def is_profile(fork: Fork, name: str, base: Path = Path()) -> bool:
    """Whether the BUILD starts with a profile, and so is no path."""
    profiles = profile_files(fork)
    if name.partition(":")[0] in profiles:
        return True
    return names.profile_in(name) in profiles and not os.access(resolve_path(name, base), os.F_OK)


def obtain(fork: Fork | None, name: str, overrides: Overrides = _NO_OVERRIDES, base: Path = Path()) -> Build:
    """Builds it, or finds it built."""
    return finish(plan(fork, name, overrides, base), overrides.jobs)


def build_source(fork: Fork, source: SourceTree, profile: str = "cpu") -> Build:
    """Builds any source tree with one of the fork's profiles."""
    return finish(_plan_profile(fork, load_profile(fork, profile), source, _NO_OVERRIDES))


def finish(planned: Build | Recipe, jobs: int | None = None) -> Build:
    if isinstance(planned, Build):
        return planned
    folder = planned.folder
    with storage.locked(folder, f"the build {planned.name}"):
        if not (folder / RECORD).exists():
            _make(planned, jobs)
            _offer(planned)
    return Build.open(folder, planned.name)


def expected(planned: Build | Recipe) -> Build:
    """What `finish` would give. Its folder may not exist yet."""
    return (
        planned if isinstance(planned, Build) else Build(planned.name, planned.folder / "bin", planned.record)
    )


def finished_builds(fork: Fork) -> list[Build]:
    """The most recently used first."""
    records = sorted(fork.builds_dir.glob(f"[!.]*/{RECORD}"), key=lambda file: -file.parent.stat().st_mtime)
    return [
        Build(record.profile, file.parent / "bin", record)
        for file in records
        for record in [BuildRecord.read(file)]
    ]


def _plan_profile(fork: Fork, profile: Profile, source: SourceTree, overrides: Overrides) -> Build | Recipe:
    recipe = make_recipe(fork, profile, source, overrides)
    folder = recipe.folder
    if not (folder / RECORD).exists() and not _adopt(recipe):
        _preflight(recipe)
        return recipe
    if os.access(folder, os.W_OK):
        folder.touch()  # `clean` keeps the builds in use
    return Build.open(folder, recipe.name)


def _listing(recipe: Recipe) -> Path:
    """A link to this build in whichever fork made it last. Its name covers all that the record holds."""
    fork = recipe.fork
    same = storage.digest(recipe.id, recipe.name, recipe.foreign, fork.name, fork.upstream.url)
    return storage.cache_dir() / "finished" / same


def _offer(recipe: Recipe) -> None:
    link = _listing(recipe)
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    with contextlib.suppress(FileExistsError):  # another fork was as quick
        link.symlink_to(recipe.folder)


def _adopt(recipe: Recipe) -> bool:
    """Copies the build from another fork, if one has it."""
    link, folder = _listing(recipe), recipe.folder
    if not (link / RECORD).exists():
        return False
    with storage.locked(folder, f"the build {recipe.name}"), contextlib.suppress(OSError):
        if not (folder / RECORD).exists():
            with storage.staged(folder) as staging:
                shutil.copytree(link, staging, symlinks=True, dirs_exist_ok=True)
            _offer(recipe)
    return (folder / RECORD).exists()


def _preflight(recipe: Recipe) -> None:
    cards = len(architectures(recipe.options))
    if recipe.foreign:
        strangers.require_confinement()
    compilers.check_cxx(recipe.toolchain.cxx)
    if recipe.web_ui:
        web_ui.locate(recipe.source)
    resources.require_disk(storage.cache_dir(), (2 + cards) * resources.GIB // 2, "The build")
    resources.require_disk(recipe.folder.parent, (1 + cards) * resources.GIB // 10, "The build")


def _make(recipe: Recipe, jobs: int | None) -> None:
    for name in compilers.HIDDEN_INPUTS:
        if os.environ.get(name) and name != "SOURCE_DATE_EPOCH":
            log.warning("%s is ignored, since a build must record its flags: put them in the profile.", name)
    jobs = jobs or resources.compile_jobs(
        bool(recipe.toolchain.toolkit), resources.usable_cpus(), resources.usable_memory()
    )
    ui = web_ui.obtain(recipe.source, recipe.foreign) if recipe.web_ui else None
    workspace, folder = Workspace(recipe), recipe.folder
    log_file = folder.with_name(f"{folder.name}.log")
    with workspace.held():
        workspace.compile(jobs, log_file, ui)
        if recipe.source.git_dir == (checkout := Checkout(recipe.fork.checkout)).git.git_dir:
            editor.write_commands(workspace, checkout)
        shutil.rmtree(folder, ignore_errors=True)  # one without a record was never finished
        with storage.staged(folder) as staging:
            workspace.collect(lambda: _copy_results(workspace, staging), staging)
            strangers.drop_outward_links(staging / "bin")
            _check_features(recipe, Build(recipe.name, staging / "bin", None))
            _copy_patches(recipe, staging / "patches")
            if ui:
                _add_web_ui_notices(ui, staging)
            log_file.rename(staging / "build.log")
            storage.write_atomically(staging / RECORD, recipe.record.model_dump_json(indent=2) + "\n")


def _copy_results(workspace: Workspace, folder: Path) -> None:
    """With its licences and patches, the folder can be packaged after the fork has moved on."""
    source = workspace.source
    # A folder in bin/ could pass for another build, with a record of its own.
    inner = [path.name for path in workspace.bin_dir.iterdir() if path.is_dir() and workspace.recipe.foreign]
    shutil.copytree(workspace.bin_dir, folder / "bin", symlinks=True, ignore=lambda _folder, _names: inner)
    _gather_libraries(workspace, folder / "bin")
    (folder / "licenses").mkdir()
    for file in (file for pattern in _LICENCES for file in source.glob(pattern) if file.is_file()):
        parts = [part for part in file.relative_to(source).parts if part != "licenses"]
        shutil.copyfile(file, folder / "licenses" / "-".join(["llama.cpp", *parts]))
    components.write(folder, components.vendored(source))


def _gather_libraries(workspace: Workspace, bin_dir: Path) -> None:
    """ik_llama.cpp and early llama.cpp leave them beside their sources, and $ORIGIN looks beside the programs."""
    if not any(bin_dir.glob("lib*")):
        for folder in Build(workspace.recipe.name, workspace.bin_dir, None).library_dirs:
            for library in folder.glob("lib*.so*"):
                shutil.copy2(library, bin_dir, follow_symlinks=False)


def _check_features(recipe: Recipe, build: Build) -> None:
    if not recipe.toolchain.toolkit:
        return
    if build.backend != "cuda":
        raise ForkctlError(
            f"The build {recipe.name} came out without CUDA.", "Add ggml-cuda to its `targets`."
        )
    if is_on(recipe.options.get("GGML_CUDA_GRAPHS", "ON")) and not build.has_cuda_graphs():
        raise ForkctlError(
            f"The build {recipe.name} came out without CUDA graphs.",
            "Set GGML_CUDA_GRAPHS to ON in its profile, or to OFF if that is what you want.",
        )


def _copy_patches(recipe: Recipe, patches: Path) -> None:
    patches.mkdir()
    for patch in recipe.source.patches:
        (patches / patch.name).parent.mkdir(parents=True, exist_ok=True)
        (patches / patch.name).write_bytes(patch.whole())
    (patches / "series").write_text("".join(f"{patch.name}\n" for patch in recipe.source.patches))


def _add_web_ui_notices(ui: web_ui.WebUi, folder: Path) -> None:
    components.write(folder, [*components.read(folder), *components.read(ui.folder)])
    shutil.copyfile(ui.folder / web_ui.LICENCES, folder / "licenses" / web_ui.LICENCES)
