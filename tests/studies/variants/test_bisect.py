import numpy as np
import pytest

from forkctl.errors import ForkctlError
from forkctl.measure.execute.worker import Worker
from forkctl.studies.bisect import search as regression
from scripts import simulate_bisect

LINE = [str(number) for number in range(17)]


def search(speed_of, percent=5, noise=lambda _: 0.002):
    def measure(commit, _settled):
        draw = np.random.default_rng(int(commit))
        speed = speed_of(int(commit))
        return speed * np.exp(draw.normal(0, noise(int(commit)), 60)) if speed else "it does not build"

    return regression.search(LINE, percent, 60, measure, lambda _: None)


@pytest.mark.parametrize("percent", [3, 5, 10])
def test_a_loss_is_found_even_if_it_is_just_the_one_named(percent):
    assert search(lambda n: 0.9 if n >= 11 else 1, percent).suspects == ["11"]


def test_a_small_loss_before_the_large_one_is_not_blamed():
    assert search(lambda n: (0.97 if n >= 3 else 1) * (0.9 if n >= 11 else 1)).suspects == ["11"]


def test_noise_and_commits_that_do_not_build_leave_a_range():
    assert search(lambda n: None if n in (9, 10) else 0.9 if n >= 10 else 1).suspects == ["9", "10", "11"]
    noisy = search(lambda n: 0.9 if n >= 11 else 1, noise=lambda n: 0.5 if n == 10 else 0.002)
    assert noisy.suspects == ["9", "10", "11", "12"] and noisy.steps[-1].verdict == "undecided"


def test_a_bad_commit_that_is_not_slower_is_refused():
    with pytest.raises(ForkctlError, match="not 5% slower"):
        search(lambda n: 0.99)


def test_it_seldom_blames_a_wrong_commit():
    counts, _ = simulate_bisect.simulate(60, "heavy tails", 0.03, 0.1, percent=5)
    assert counts["wrong"] <= 3 and counts["found"] >= 45


@pytest.mark.slow
def test_it_skips_what_does_not_build_and_goes_on_after_a_kill(call, upstream, fork_root, monkeypatch):
    make = (upstream.path / "make.sh").read_text()
    upstream.commit({"notes": "1"})
    upstream.commit({"make.sh": "exit 1\n"}, "Break the build")
    upstream.commit({"make.sh": make})
    culprit = upstream.commit({"costs/new": "1\n"}, "Do more")
    upstream.commit({"notes": "2"})
    measured, measure = [], Worker.measure

    def dying(worker, *args):
        measured.append(worker.folder.path.name)
        if len(measured) == 11:
            raise KeyboardInterrupt
        return measure(worker, *args)

    monkeypatch.setattr(Worker, "measure", dying)
    call("bisect", "pin", "master", "--slower", 10, status=130)
    upstream.commit({"costs/new": "0\n"}, "Move the branch")
    result = call("bisect", "pin", "master", "--slower", 10)

    assert result.stdout.startswith(f"{culprit} Do more\nIts speed against pin: -20.0%")
    assert "skip" in result.stderr and "(Break the build)" in result.stderr
    assert len(measured) == 8 * len(set(measured)) + 1 and len(list(fork_root.glob("results/*"))) == 1
