"""Invented runs whose truth is known, for the tests and the report benchmark."""

from pathlib import Path

import numpy as np

from forkctl.runs.folder import Run, RunFolder
from forkctl.runs.record import (
    BuildFacts,
    Cell,
    Gpu,
    Machine,
    Manifest,
    Measurement,
    ModelFacts,
    Sample,
    Settings,
    Stream,
)

MACHINE = Machine(
    host="box",
    system="Linux 6.8",
    cpu="Some CPU",
    cpus=16,
    memory_bytes=2**37,
    gpus=(Gpu(name="Some GPU", uuid="GPU-1", memory_bytes=2**36, capability="9.0"),),
    driver="580.1",
)


def cell(name, baseline=None, skipped=None, usage=None, **settings):
    defaults = {"driver": "server", "model": "synth:small", "depth": 0, "generate": 2048, "build": "cuda"}
    return Cell(
        id=name,
        baseline=baseline,
        skipped=skipped,
        usage=f"llama-server --alias {name}" if usage is None else usage,
        settings=Settings(**defaults | {"env": {"CELL": name}} | settings),
    )


def manifest(cells, **changes):
    fields = {
        "forkctl": "0.1.0",
        "created": "2026-01-02T03:04:05Z",
        "command": ("forkctl", "run", "matrix.yaml"),
        "matrix": {"driver": "server", "depth": [0, 24576]},
        "seed": 1,
        "rounds": 6,
        "cells": tuple(cells),
        "builds": {
            c.settings.build: BuildFacts(
                label=f"{c.settings.build} (lean)",
                fingerprint="b1",
                bin_dir="/bin",
                backend="cuda",
                upstream_commit="f5e6915c28f1",
                patches=("pad.patch",),
            )
            for c in cells
        },
        "models": {
            c.settings.model: ModelFacts(
                path="/models/small.gguf",
                fingerprint="m1",
                synthetic=True,
                size_bytes=800_000_000,
                parameters=750_000_000,
                description="llama, Q8_0",
            )
            for c in cells
        },
        "machine": MACHINE,
    }
    return Manifest(**fields | changes)


def measurement(name, round, rate, sitting="a", sample=None, **fields):
    """A rate of None is a failure."""
    if rate is None:
        fields = {"failure": "out of memory", "log": f"logs/{name}.log"} | fields
    else:
        fields["sample"] = Sample(tokens_per_second=rate, **sample or {})
    return Measurement(cell=name, round=round, sitting=sitting, started=1.7e9 + round, seconds=1, **fields)


def run_of(cells, measurements=(), outputs=(), profiles=(), **changes):
    return Run(
        Path("example"),
        manifest(cells, **changes),
        tuple(measurements),
        {output.cell: output for output in outputs},
        {profile.cell: profile for profile in profiles},
    )


def run_with(rates, outputs=(), profiles=(), **changes):
    """From each cell's rate in each round. The first cell is the baseline."""
    base = next(iter(rates))
    cells = [cell(name, None if name == base else base) for name in rates]
    measurements = [measurement(name, i, rate) for name in rates for i, rate in enumerate(rates[name])]
    changes.setdefault("rounds", max(map(len, rates.values())))
    return run_of(cells, measurements, outputs, profiles, **changes)


def noisy(rng, speeds, rounds, noise=0.01):
    """Rates for `run_with`, which drift together by far more than their noise."""
    drift = rng.normal(0, 0.08, rounds)
    return {
        name: (speed * np.exp(drift + rng.normal(0, noise, rounds))).tolist()
        for name, speed in speeds.items()
    }


def waits(rng, tokens=2048, start=0, pad=None, ms=2.0, noise=0.03, offset=0):
    """The time of each token. At a boundary of `pad`, two take 4.2 and 2.5 ms more."""
    times = ms * np.exp(rng.normal(0, noise, tokens))
    if pad:
        phase = (start + np.arange(tokens) - offset) % pad
        times += 4.2 * (phase == 1) + 2.5 * (phase == 2)
    times[0] = 300  # prompt processing
    return times


def stream(times, start=0, keep=slice(None)):
    arrivals = (np.cumsum(times) * 1000).round()
    return Stream(start=start, counts=np.arange(1, len(times) + 1)[keep], times_us=arrivals[keep])


def pad_run(pads=(256, 1024, 4096), depths=(0, 24576), rounds=6, tokens=2048, seed=0, **changes):
    """Larger pads stall less often and are a little slower. One token in 500 is slow by chance."""
    rng = np.random.default_rng(seed)
    cells, measurements = [], []
    for depth in depths:
        for pad in pads:
            name, base = f"d{depth}-p{pad}", f"d{depth}-p{pads[0]}"
            env = {"LLAMA_KV_PAD_MIN": str(pad)}
            cells.append(cell(name, None if name == base else base, depth=depth, generate=tokens, env=env))
            for round in range(rounds):
                ms = (2 + depth / 16000 + pad / 30000) * rng.normal(1, 0.01)
                times = waits(rng, tokens, depth, pad, ms) + (rng.random(tokens) < 0.002) * rng.exponential(
                    2, tokens
                )
                sample = {
                    "streams": (stream(times, depth),),
                    "pad": pad,
                    "prompt_tokens_per_second": rng.normal(20000, 200) if depth else None,
                }
                measurements.append(measurement(name, round, 1000 / times[1:].mean(), sample=sample))
    return run_of(cells, measurements, rounds=rounds, **changes)


def save(run, path):
    folder = RunFolder.create(path, run.manifest)
    for record in (*run.measurements, *run.outputs.values(), *run.profiles.values()):
        folder.save(record)
    return path
