"""The passes of a profile, with a trace written here, since CUPTI needs a GPU."""

import contextlib
import json

import pytest

from forkctl.measure.execute import lanes
from forkctl.measure.job import Job
from forkctl.stats.summary import summarize
from forkctl.studies import pages
from forkctl.studies.profile import profiler, tracer


@pytest.fixture
def profiled(faulty_run, monkeypatch):
    """The last request reads its prompt for half of the time to its first token, and the one before fills the past."""
    real = profiler._traced
    monkeypatch.setattr(tracer, "library", lambda: "unused")

    def run(dropped=0, **keys):
        @contextlib.contextmanager
        def traced(job, log_file, whole_graphs):
            with real(job, log_file, whole_graphs) as (file, sample):
                times = {"ttft": 100, "request": 0.11}
                kernels = [(1, 990, 0), (1020, 1070, 1), (1101, 1110, 2)]
                lines = ["n 0 earlier", "n 1 reading", "n 2 decoding"]
                lines += [f"k {start * 10**6} {end * 10**6} {name}" for start, end, name in kernels]
                file.write_text("\n".join([*lines, f"end {dropped if job.settings.generate == 2 else 0}"]))
                asked.append((job.settings.depth, job.settings.turns))
                yield file, sample.with_metrics(times)

        asked, folder = [], faulty_run(**keys)
        monkeypatch.setattr(Job, "expects_gpu", property(lambda job: "FORKCTL_TRACE" not in job.env))
        monkeypatch.setattr(profiler, "_traced", traced)
        profiler.profile(folder, folder.manifest.cells, lanes.Lane())
        return summarize(folder.read()), asked

    return run


def test_the_prompt_is_traced_without_what_comes_before_and_after(profiled):
    summary, asked = profiled(prompt=200, turns=2)
    assert asked == [(0, 2), (0, 2), (200, 1)]
    prompt = json.loads(pages.render(summary, "json"))["cells"][0]["profile"]["prompt"]
    assert [(kernel["name"], kernel["ms_per_token"]) for kernel in prompt["kernels"]] == [("reading", 0.25)]
    assert "| 200 | 1.00 | 50.0 | 50.0 |" in pages.render(summary, "md")
    assert (summary.run.path / prompt["timeline"]).exists()


def test_no_prompt_is_traced_where_the_cell_has_none(profiled):
    summary, asked = profiled(prompt=0)
    assert len(asked) == 2 and "for the prompt" not in pages.render(summary, "md")


def test_a_failed_prompt_leaves_the_generations_profile(profiled):
    page = pages.render(profiled(dropped=3, prompt=200)[0], "md")
    assert "no profile of the prompt: CUPTI dropped 3" in page and "GPU, for each token" in page
