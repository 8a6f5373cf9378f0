"""Running many tiny models through logits_harness.cpp, and judging what they put out."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np

JOBS = min(len(os.sched_getaffinity(0)), 16)

# Rounding differs between any two sets of kernels, and now and then it changes the choice of an expert. So a
# scenario is judged by its median row, against the scenario of the same model in which stock does worst.
TIMES_STOCK = 4
# The CPU rounds a product's input to 8 bits, and stock's kernels copy that, whereas the batch products keep 16. This
# alone puts the tiny qwen35moe up to 0.0023 from the CPU, which is over four times as far as stock can be.
ALWAYS_RIGHT = 3e-3


def collect(harness, library_folder, models, folder, placement, env):
    """The logits of each MODEL.SCENARIO that ran. A crash loses only the rest of that model."""
    env = os.environ | {"LD_LIBRARY_PATH": f"{library_folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"} | env
    env["GGML_NO_BACKTRACE"] = "1"  # a debugger would print it among the models' names

    def work(share):
        while share:
            result = subprocess.run(
                [harness, folder, placement, *share], env=env, capture_output=True, text=True
            )
            begun = len(result.stdout.splitlines())
            assert begun, result.stderr
            if result.returncode:
                print(f"{share[begun - 1].stem} crashed ({placement}): {result.stderr[-400:]}")
            share = share[begun:]

    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(work, [models[job::JOBS] for job in range(JOBS)]))
    values = {path.name: np.fromfile(path, np.float32) for path in folder.iterdir()}
    return {name: floats[1:].reshape(-1, int(floats[0])) for name, floats in values.items()}


def error(rows, reference):
    """The median of the rows' normalised mean squared errors. Tokens that a model rules out are skipped."""
    usable = np.isfinite(reference)
    with np.errstate(all="ignore"):
        squares = np.where(usable, rows.astype(float) - reference, 0) ** 2
        errors = squares.sum(axis=1) / (np.where(usable, reference, 0).astype(float) ** 2).sum(axis=1)
    return float(np.median(errors)) if np.isfinite(errors).all() else np.inf


def faults(fork, stock, cpu):
    """The cases that stock runs, and in which the fork strays much further from the CPU, with its error.

    That is infinite where the fork does not run, or gives a value that is not finite.
    """
    stocks = {case: error(stock[case], cpu[case]) for case in stock.keys() & cpu.keys()}
    stocks = {case: value for case, value in stocks.items() if np.isfinite(value)}
    limits = {}
    for case, value in stocks.items():
        model = case.rpartition(".")[0]
        limits[model] = max(limits.get(model, ALWAYS_RIGHT), TIMES_STOCK * value)

    forks = {case: error(fork[case], cpu[case]) if case in fork else np.inf for case in sorted(stocks)}
    return {case: value for case, value in forks.items() if value > limits[case.rpartition(".")[0]]}


def lasting_faults(judge, names):
    """The faults that stay with other tokens. `judge(names, **env)` gives the faults of the models that match.

    Where two experts nearly tie in a prompt, rounding chooses between them, and every later row differs. That happens
    in about one case of a hundred, and depends on the tokens, whereas a wrong kernel is wrong for any.
    """
    found = judge(names)
    models = {case.rpartition(".")[0] for case in found}
    again = {case for model in sorted(models) for case in judge(model, TOKEN_SEED="8")}
    return {case: value for case, value in found.items() if case in again or value == np.inf}


def differing(one, other):
    """The cases whose logits are not the same bit for bit."""
    both = one.keys() & other.keys()
    return sorted((one.keys() ^ other.keys()) | {c for c in both if one[c].tobytes() != other[c].tobytes()})
