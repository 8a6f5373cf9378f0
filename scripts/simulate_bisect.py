"""How often `bisect --slower` blames a wrong commit, on invented histories whose culprit is known.

python scripts/simulate_bisect.py [--histories 1000]
"""

import argparse
import collections

import numpy as np

from forkctl.errors import ForkctlError
from forkctl.studies.bisect import search as regression

COMMITS, MOST_ROUNDS, BROKEN = 200, 60, 0.05
NOISES = {
    "normal": lambda draw, size: draw.normal(size=size),
    "heavy tails": lambda draw, size: draw.standard_t(3, size=size) / 3**0.5,
    "rare stalls": lambda draw, size: draw.normal(size=size) - 8 * (draw.random(size) < 0.05),
}


def one_history(draw, noise, spread, loss, percent):
    """`spread` is the noise of one measurement. Gives the outcome, and the rounds that it took."""
    culprit, steps = int(draw.integers(1, COMMITS + 1)), []
    broken = {n for n in range(1, COMMITS) if draw.random() < BROKEN}

    def measure(commit, _settled):
        """Rounds past the look that settles a commit are never read, so they may as well be given."""
        if int(commit) in broken:
            return "it does not build"
        errors = spread * (noise(draw, MOST_ROUNDS) - noise(draw, MOST_ROUNDS))
        return np.exp(errors) * (1 - loss * (int(commit) >= culprit))

    line = [str(number) for number in range(COMMITS + 1)]
    try:
        suspects = regression.search(line, percent, MOST_ROUNDS, measure, steps.append).suspects
    except ForkctlError:
        outcome = "refused"
    else:
        outcome = (
            "wrong" if not loss or str(culprit) not in suspects else "range" if suspects[1:] else "found"
        )
    return outcome, sum(len(step.found.pairs) for step in steps if step.found)


def simulate(histories, noise, spread, loss, percent):
    draw = np.random.default_rng(1)
    results = [one_history(draw, NOISES[noise], spread, loss, percent) for _ in range(histories)]
    return collections.Counter(outcome for outcome, _ in results), np.mean([rounds for _, rounds in results])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--histories", type=int, default=1000)
    histories, outcomes = parser.parse_args().histories, ("found", "range", "refused", "wrong")
    print(f"{'noise':18}{'loss':>5}", *(f"{name:>8}" for name in (*outcomes, "rounds")))
    for noise in NOISES:
        for spread, loss in ((0.01, 0.1), (0.03, 0.1), (0.06, 0.1), (0.03, 0)):
            counts, rounds = simulate(histories, noise, spread, loss, percent=5)
            shares = (f"{counts[name] / histories:8.1%}" for name in outcomes)
            print(f"{noise:12}{spread:4.0%}  {loss:5.0%}", *shares, f"{rounds:8.0f}", flush=True)


if __name__ == "__main__":
    main()
