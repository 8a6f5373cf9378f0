"""Keep a llama.cpp fork as a patch series, build it, and measure what is really faster.

`__all__` is the public Python API. Each name is imported when it is first used, so that commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING

from forkctl import aliases

if TYPE_CHECKING:
    from forkctl.analysis.reports import render
    from forkctl.analysis.summary import Summary, summarize
    from forkctl.bench.execute.lanes import choose as choose_devices
    from forkctl.bench.execute.resuming import reopen as reopen_run
    from forkctl.bench.execute.schedule import check_outputs, measure
    from forkctl.bench.plan.experiment import Experiment
    from forkctl.bench.plan.matrix import Matrix
    from forkctl.bench.plan.matrix import load as load_matrix
    from forkctl.build.binaries import Build
    from forkctl.build.builder import obtain as obtain_build
    from forkctl.errors import ForkctlError, InputError
    from forkctl.fork import Fork
    from forkctl.models.catalog import obtain as obtain_model
    from forkctl.runs.folder import Run, RunFolder, load_run
    from forkctl.runs.metrics import METRICS, Metric

__version__ = "0.2.0"
__all__ = [
    "METRICS",
    "Build",
    "Experiment",
    "Fork",
    "ForkctlError",
    "InputError",
    "Matrix",
    "Metric",
    "Run",
    "RunFolder",
    "Summary",
    "check_outputs",
    "choose_devices",
    "load_matrix",
    "load_run",
    "measure",
    "obtain_build",
    "obtain_model",
    "render",
    "reopen_run",
    "summarize",
]

_HOMES = {
    "METRICS": "runs.metrics:METRICS",
    "Build": "build.binaries:Build",
    "Experiment": "bench.plan.experiment:Experiment",
    "Fork": "fork:Fork",
    "ForkctlError": "errors:ForkctlError",
    "InputError": "errors:InputError",
    "Matrix": "bench.plan.matrix:Matrix",
    "Metric": "runs.metrics:Metric",
    "Run": "runs.folder:Run",
    "RunFolder": "runs.folder:RunFolder",
    "Summary": "analysis.summary:Summary",
    "check_outputs": "bench.execute.schedule:check_outputs",
    "choose_devices": "bench.execute.lanes:choose",
    "load_matrix": "bench.plan.matrix:load",
    "load_run": "runs.folder:load_run",
    "measure": "bench.execute.schedule:measure",
    "obtain_build": "build.builder:obtain",
    "obtain_model": "models.catalog:obtain",
    "render": "analysis.reports:render",
    "reopen_run": "bench.execute.resuming:reopen",
    "summarize": "analysis.summary:summarize",
}

if not TYPE_CHECKING:  # or a type checker would take any name for one of the package's

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'forkctl' has no attribute {name!r}")
        module, _, there = _HOMES[name].partition(":")
        return getattr(importlib.import_module(f"forkctl.{module}"), there)


aliases.install()
