"""Keep a llama.cpp fork as a patch series, build it, and measure what is really faster.

`__all__` is the public Python API. Each name is imported when it is first used, so that commands start quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forkctl.builds.binaries import Build
    from forkctl.builds.builder import obtain as obtain_build
    from forkctl.errors import ForkctlError, InputError
    from forkctl.fork import Fork
    from forkctl.measure.execute.lanes import choose as choose_devices
    from forkctl.measure.execute.resuming import reopen as reopen_run
    from forkctl.measure.execute.schedule import check_outputs, measure
    from forkctl.measure.plan.experiment import Experiment
    from forkctl.measure.plan.matrix import Matrix
    from forkctl.measure.plan.matrix import load as load_matrix
    from forkctl.models.catalog import obtain as obtain_model
    from forkctl.runs.folder import Run, RunFolder, load_run
    from forkctl.runs.metrics import METRICS, Metric
    from forkctl.stats.summary import Summary, summarize
    from forkctl.studies.pages import render

__version__ = "0.3.0"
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
    "Build": "builds.binaries:Build",
    "Experiment": "measure.plan.experiment:Experiment",
    "Fork": "fork:Fork",
    "ForkctlError": "errors:ForkctlError",
    "InputError": "errors:InputError",
    "Matrix": "measure.plan.matrix:Matrix",
    "Metric": "runs.metrics:Metric",
    "Run": "runs.folder:Run",
    "RunFolder": "runs.folder:RunFolder",
    "Summary": "stats.summary:Summary",
    "check_outputs": "measure.execute.schedule:check_outputs",
    "choose_devices": "measure.execute.lanes:choose",
    "load_matrix": "measure.plan.matrix:load",
    "load_run": "runs.folder:load_run",
    "measure": "measure.execute.schedule:measure",
    "obtain_build": "builds.builder:obtain",
    "obtain_model": "models.catalog:obtain",
    "render": "studies.pages:render",
    "reopen_run": "measure.execute.resuming:reopen",
    "summarize": "stats.summary:summarize",
}

if not TYPE_CHECKING:  # or a type checker would take any name for one of the package's
    # `forkctl.measure` is the function. Python binds a subpackage to its name only when it is first imported.
    importlib.import_module("forkctl.measure")
    del measure

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'forkctl' has no attribute {name!r}")
        module, _, there = _HOMES[name].partition(":")
        return getattr(importlib.import_module(f"forkctl.{module}"), there)
