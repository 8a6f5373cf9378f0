"""The kernels for many tokens against the CPU back end. `make gpu-test` runs these."""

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
    assert operations_passed(builds[0], OPERATIONS, "-j", "4", env=CARDS[card]) > 240


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("card", ["this card", "portable"])
def test_no_kernel_leaves_its_memory(builds, card):
    sanitizer = ("compute-sanitizer", "--error-exitcode", "1")
    assert operations_passed(builds[0], OPERATIONS, "-j", "4", env=CARDS[card], prefix=sanitizer) > 240


@pytest.mark.parametrize(
    ("path", "switch"),
    [
        ("batch-products", "GGML_CUDA_BATCH"),
        ("prompt-attention", "GGML_CUDA_BATCH_ATTENTION"),
        ("prompt-delta-net", "GGML_CUDA_BATCH_DELTA_NET"),
    ],
)
@pytest.mark.parametrize("value", ["1", "0"])
def test_the_log_says_whether_they_ran(builds, shrunk, tmp_path, path, switch, value):
    model = shrunk("qwen35-9b" if path == "prompt-delta-net" else "qwen3-8b")
    with serve(builds[0], model, tmp_path, *PLACEMENT, env=FORCED | {switch: value}) as (client, server):
        client.post("/completion", {"prompt": list(range(300, 340)), "n_predict": 4, "ignore_eos": True})
        said = dict(fast_paths(server.log))[path]
    if said == "off (it needs a Hopper GPU)":
        pytest.skip(said)
    assert said == ("on" if value == "1" else f"off ({switch}=0)")


def test_upstreams_products_of_an_input_whose_mean_is_not_zero(builds):
    """Only these show an error that all the weights of a block share."""
    assert operations_passed(builds[0], "MUL_MAT", "-p", r"src1=\[0,1\]", env=FORCED) > 20
