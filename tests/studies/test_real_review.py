"""A pull request to a local copy of real llama.cpp."""

import pytest

from forkctl.fork import Fork
from forkctl.series.source import source_tree
from tests.builds.history import History
from tests.real import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("user_cache", "stock_build")]

EDITED = "ggml/src/ggml-cpu/vec.cpp"
SWIGLU = "void ggml_vec_swiglu_f32(const int n, float * y, const float * x, const float * g) {\n"


def test_a_pull_request_that_swaps_two_operands_does_harm(forkctl, real_model, tmp_path):
    pin, upstream, fork = source_tree(Fork.load(ROOT), ()), History(tmp_path / "upstream"), tmp_path / "fork"
    upstream.path.mkdir()
    upstream.git("init", "-q")
    upstream.git("fetch", "-q", "--depth=1", pin.git_dir, pin.upstream_commit)
    upstream.git("checkout", "-q", "-B", "master", "FETCH_HEAD")
    text = (upstream.path / EDITED).read_text()
    upstream.branch("pull/1/head", {EDITED: text.replace(SWIGLU, SWIGLU + "    auto t = x; x = g; g = t;\n")})
    forkctl("init", fork, "--empty", "--upstream", upstream.path, "--ref", "master")

    workload = ["--model", real_model, "--generate", 8, "--prompt", 0, "--args=-t 1", "--rounds", 2]
    workload += ["--seed", 1]  # a broken model may sample half a character
    skips = ["--skip", "op-tests", "--skip", "op-speed", "--skip", "quality"]
    page = forkctl("review", "pull/1/head", "--build", "cpu", *workload, *skips, cwd=fork, status=1).stdout

    assert (
        "The change does harm." in page and "The output is worse" in page and "| Generation speed |" in page
    )
