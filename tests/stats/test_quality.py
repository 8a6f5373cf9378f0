import csv
import json
import math
from dataclasses import replace

import pytest

from forkctl.runs.quality import Divergence, Score
from forkctl.runs.record import Output
from forkctl.stats.outputs import judge
from forkctl.stats.quality import Quality
from forkctl.stats.summary import summarize
from forkctl.studies import pages
from tests.stats.runs import cell, run_of


def found(decode, batch=0.0, name="b", yardstick=0.001):
    scores = {
        key: Score()
        if kl is None
        else Score(perplexity=12 + kl, kl=kl, largest_kl=9 * kl, same_top=1 - kl, identical=kl == 0)
        for key, kl in {"decode": decode, "batch": batch}.items()
    }
    yardsticks = {"batch size": yardstick, "flash attention": yardstick / 10}
    return Divergence(
        cell=name, baseline="a", text="a.txt", context=64, tokens=31, scores=scores, yardsticks=yardsticks
    )


@pytest.mark.parametrize(
    ("divergence", "verdict"),
    [
        (found(0.0), "identical"),
        (found(0.0039), "equivalent"),
        (found(0.0041), "worse"),
        (found(0.0, batch=0.0041), "worse"),
        (found(0.0041, yardstick=0.002), "equivalent"),
        (found(0.0001, yardstick=0.000001), "worse"),
        (found(None), "worse"),
        (Divergence(cell="b", baseline="a", text="", context=64, failure="it crashed"), None),
    ],
)
def test_the_verdict_follows_the_worse_pass_and_the_yardstick(divergence, verdict):
    assert Quality(divergence).verdict == verdict


def test_every_format_shows_it():
    run = run_of([cell("a"), cell("b", "a"), cell("c", "a")])
    divergences = [found(0.0, name="a"), found(0.25), found(0.0, batch=None, name="c")]
    summary = summarize(replace(run, divergences={each.cell: each for each in divergences}))
    cells = json.loads(pages.render(summary, "json"))["cells"]
    figures = [[c["quality"][key] for key in ("kl", "perplexity", "same_top", "verdict")] for c in cells]
    assert figures == [[0, 12, 1, "identical"], [0.25, 12.25, 0.75, "worse"], [None, None, None, "worse"]]
    rows = csv.DictReader(pages.render(summary, "csv").splitlines())
    assert [row["quality"] for row in rows] == ["identical", "worse", "worse"]
    for format in ("table", "md", "html"):
        assert "up to 0.0040 is equivalent" in " ".join(pages.render(summary, format).split())


def output(shift=0.0, noise=0.0):
    """The greedy text is always the same. At the probes, `shift` of the probability goes to the second token."""

    def probes(moved):
        return ({1: math.log(0.6 - moved), 2: math.log(0.4 + moved)},) * 32

    return Output(cell="x", tokens=tuple(range(32)), probes=probes(shift), reprobes=probes(shift + noise))


@pytest.mark.parametrize(
    ("own", "base", "more", "status"),
    [
        (output(0.02), output(), {}, "identical"),
        (output(0.09), output(), {}, "differs"),
        (output(0.09), output(noise=0.04), {}, "identical"),
        (output(0.09, noise=0.09), output(), {}, "differs"),
        (output(0.09), output(), {"lossy": True}, "lossy"),
        (output(0.09), output(), {"quality": Quality(found(0.001))}, "identical"),
        (output(), output(), {"quality": Quality(found(0.1))}, "differs"),
    ],
)
def test_the_quick_check_sees_probabilities_move_under_the_same_text(own, base, more, status):
    assert judge(own, base, is_baseline=False, synthetic=False, **more).status == status
