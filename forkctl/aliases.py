"""Keeps every module and name of an earlier release importable at the path that it had then."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# Old path: new path. `module:name` is one function, class or constant. A package's row covers its modules. If
# the old path is still in use, as when a module became a package, what it lacks is looked up at the new one.
MOVED = {
    "forkctl.bench.cells": "forkctl.bench.plan.cells",
    "forkctl.bench.checks": "forkctl.bench.plan.checks",
    "forkctl.bench.experiment": "forkctl.bench.plan.experiment",
    "forkctl.bench.experiment:filling": "forkctl.bench.execute.resuming:filling",
    "forkctl.bench.experiment:reopen": "forkctl.bench.execute.resuming:reopen",
    "forkctl.bench.folder": "forkctl.runs.folder",
    "forkctl.bench.greedy": "forkctl.bench.execute.greedy",
    "forkctl.bench.lanes": "forkctl.bench.execute.lanes",
    "forkctl.bench.machine": "forkctl.bench.execute.machine",
    "forkctl.bench.matrix": "forkctl.bench.plan.matrix",
    "forkctl.bench.models": "forkctl.models",
    "forkctl.bench.record": "forkctl.runs.record",
    "forkctl.bench.schedule": "forkctl.bench.execute.schedule",
    "forkctl.bench.slurm": "forkctl.bench.execute.slurm",
    "forkctl.bench.smoke": "forkctl.bench.execute.smoke",
    "forkctl.bench.variables:PAD": "forkctl.declaration:RELEASED_PAD",
    "forkctl.bench.variables:PIN": "forkctl.declaration:RELEASED_PIN",
    "forkctl.bench.worker": "forkctl.bench.execute.worker",
    "forkctl.cli.matrices:CPU_MATRIX": "forkctl.declaration:RELEASED_CPU_MATRIX",
    "forkctl.cli.matrices:GPU_MATRIX": "forkctl.declaration:RELEASED_GPU_MATRIX",
    "forkctl.build.compilers": "forkctl.build.toolchain.compilers",
    "forkctl.build.cuda": "forkctl.build.toolchain.cuda",
    "forkctl.build.cuda:obtain_toolkit": "forkctl.build.toolchain.choice:obtain_toolkit",
    "forkctl.build.cuda_wheels": "forkctl.build.toolchain.bundled",
    "forkctl.build.doctor": "forkctl.build.toolchain.doctor",
    "forkctl.build.gpu": "forkctl.host.gpu",
    "forkctl.build.package": "forkctl.build.release.package",
    "forkctl.build.verify": "forkctl.build.release.verify",
    "forkctl.build.resources": "forkctl.host.resources",
    "forkctl.series.checkout": "forkctl.series.checkout.repository",
    "forkctl.series.journal": "forkctl.series.checkout.journal",
    "forkctl.series.mail": "forkctl.series.patches.mail",
    "forkctl.series.merge": "forkctl.series.patches.merge",
    "forkctl.series.move": "forkctl.series.checkout.move",
    "forkctl.series.naming": "forkctl.series.patches.naming",
    "forkctl.series.patches": "forkctl.series.patches.quilt",
    "forkctl.series.pin": "forkctl.series.upstream.pin",
    "forkctl.series.pypi": "forkctl.series.upstream.pypi",
    "forkctl.series.remote": "forkctl.series.upstream.remote",
    "forkctl.series.stack": "forkctl.series.patches.stack",
    "forkctl.series.state": "forkctl.series.checkout.state",
    "forkctl.series.store": "forkctl.series.upstream.store",
    "forkctl.series.upstream": "forkctl.series.upstream.fetching",
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        if not name.startswith("forkctl."):
            return None
        package, _, last = name.rpartition(".")
        parent = sys.modules[package].__name__
        # Under a moved package the file exists too, but loading it again would make a second module.
        spec = PathFinder.find_spec(name, path) if parent == package else None
        if spec:
            if spec.origin and (name in MOVED or _names_moved_from(name)):
                spec.loader = _Forwarding(name, spec.origin)
            return spec
        if name in MOVED:
            return ModuleSpec(name, _Alias(MOVED[name]))  # type: ignore[arg-type]
        if parent != package and PathFinder.find_spec(name, path):
            return ModuleSpec(name, _Alias(f"{parent}.{last}"))  # type: ignore[arg-type]
        return None


class _Alias:
    """Makes the old path the very same module as the new one, so that its classes and state are shared."""

    def __init__(self, new: str) -> None:
        self._new = new

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        module = sys.modules[placeholder.__name__] = importlib.import_module(self._new)
        if names := _names_moved_from(placeholder.__name__):
            _forward(module, names, None)


class _Forwarding(SourceFileLoader):
    """Loads a module that is still there, and has lost some of its names."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward(module, _names_moved_from(self.name), MOVED.get(self.name))


def _names_moved_from(module: str) -> dict[str, str]:
    return {old.partition(":")[2]: new for old, new in MOVED.items() if old.startswith(f"{module}:")}


def _forward(module: ModuleType, names: dict[str, str], rest: str | None) -> None:
    def find(name: str) -> Any:
        if name in names:
            home, _, new_name = names[name].partition(":")
            return getattr(importlib.import_module(home), new_name)
        # `from package import submodule` asks here first, and must not set off the import of another.
        is_submodule = PathFinder.find_spec(name, vars(module).get("__path__", [])) is not None
        if rest and not name.startswith("__") and not is_submodule:
            return getattr(importlib.import_module(rest), name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find
