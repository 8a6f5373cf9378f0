"""The products of many tokens against the CPU back end. `make gpu-test` runs these."""

import shutil

import pytest

from tests.patches.serving import PLACEMENT, fast_paths, on_gpu, operations_passed
from tests.real import serve

pytestmark = [pytest.mark.slow, on_gpu]

OPERATIONS = "BATCH_PRODUCTS,BATCH_EXPERTS,BATCH_HEADS,BATCH_ATTENTION,BATCH_DELTA_NET"
FORCED = {"GGML_CUDA_BATCH": "1"}
CARDS = {
    "this card": FORCED,
    "portable": FORCED | {"GGML_CUDA_STREAM_PORTABLE": "1"},
    "few multiprocessors": FORCED | {"GGML_CUDA_STREAM_SMS": "3"},
}


@pytest.mark.parametrize("card", CARDS)
def test_every_pattern_type_and_size(builds, card):
    assert operations_passed(builds[0], OPERATIONS, "-j", "4", env=CARDS[card]) > 130


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("card", ["this card", "portable"])
def test_no_kernel_leaves_its_memory(builds, card):
    sanitizer = ("compute-sanitizer", "--error-exitcode", "1")
    assert operations_passed(builds[0], OPERATIONS, "-j", "4", env=CARDS[card], prefix=sanitizer) > 130


@pytest.mark.parametrize(("value", "state"), [("1", "on"), ("0", "off (GGML_CUDA_BATCH=0)")])
def test_the_log_says_whether_they_ran(builds, shrunk, tmp_path, value, state):
    env = {"GGML_CUDA_BATCH": value}
    with serve(builds[0], shrunk("qwen3-8b"), tmp_path, *PLACEMENT, env=env) as (client, server):
        client.post("/completion", {"prompt": list(range(300, 340)), "n_predict": 4, "ignore_eos": True})
        assert dict(fast_paths(server.log))["batch-products"] == state


def test_upstreams_products_of_an_input_whose_mean_is_not_zero(builds):
    """Only these show an error that all the weights of a block share."""
    assert operations_passed(builds[0], "MUL_MAT", "-p", r"src1=\[0,1\]", env=FORCED) > 20
