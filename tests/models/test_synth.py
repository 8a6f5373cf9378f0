import hashlib
import re
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest

from forkctl.errors import InputError
from forkctl.models import catalog, synth
from forkctl.models.header import read_header
from tests.real import greedy, serve

PUBLISHED = [name for name, shape in synth.SHAPES.items() if not shape.plain]


def narrow(name, path, layers=None, threads=None):
    """The architecture at its full depth, in some tens of megabytes."""
    shape = synth.SHAPES[name]
    heads = max(2, 256 // shape.head_size)
    sizes = {"width": 256, "heads": heads, "kv_heads": heads // 2, "feed_forward": 256, "vocabulary": 4096}
    if shape.experts:
        sizes |= {"experts": 4, "experts_used": 2, "expert_width": 256}  # llama-quantize has rules for 8
    if "ssm.state_size" in shape.settings:
        delta_net = {"ssm.group_count": 1, "ssm.time_step_rank": 2, "ssm.inner_size": 256}
        sizes["settings"] = shape.settings | delta_net
    synth.write(path, synth.describe(name, replace(shape, layers=layers or shape.layers, **sizes)), threads)
    return path


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_released_shapes_keep_their_bytes(tmp_path):
    """The digests are of files that release 217af84 wrote. The second has tensors of several pieces."""
    synth.write(tmp_path / "a", synth.header_of("tiny"))
    assert digest(tmp_path / "a") == "3c0ec7aba3a1b23f7d3cf3a827526713b48046db76479dc03d18ca0ecddadcc2"
    shape = replace(synth.SHAPES["8b"], layers=1, vocabulary=12_000, feed_forward=512)
    synth.write(tmp_path / "a", synth.describe("8b", shape), threads=3)
    assert digest(tmp_path / "a") == "8b0730297e5064ca4c2085a7a997ea7be96d0f0227021339d70106185b2702d3"
    assert synth.path_of("8b").name == "synth-8b-v1.gguf"


def test_the_bytes_do_not_depend_on_the_threads(tmp_path):
    shape = replace(synth.SHAPES["qwen2-1.5b"], layers=1, vocabulary=12_000)
    for threads in (1, 5):
        synth.write(tmp_path / str(threads), synth.describe("x", shape), threads)
    assert digest(tmp_path / "1") == digest(tmp_path / "5")


@pytest.mark.parametrize(
    ("name", "billions", "types", "head_sizes"),
    [
        ("llama-1b", 1.24, {"Q4_K", "Q6_K"}, (64,)),
        ("qwen2-1.5b", 1.54, {"IQ4_XS", "Q5_K", "Q6_K"}, (128,)),
        ("qwen3-8b", 8.19, {"Q4_K", "Q6_K"}, (128,)),
        ("gemma3-4b", 3.88, {"Q4_K", "Q6_K"}, (256,)),
        ("qwen35-9b", 9.20, {"Q4_K", "Q6_K"}, (256,)),
        ("qwen36-27b", 27.32, {"Q4_K", "Q6_K"}, (256,)),
        ("qwen3-30b-a3b", 30.53, {"Q4_K", "Q6_K"}, (128,)),
        ("qwen36-35b-a3b", 35.51, {"Q4_K", "Q6_K"}, (256,)),
        ("gpt-oss-20b", 20.91, {"MXFP4", "Q8_0"}, (64,)),
        ("gemma4-26b-a4b", 25.23, {"Q4_0", "Q6_K"}, (256, 512)),
    ],
)
def test_a_shape_has_its_models_parameters_and_a_lean_build_its_kernels(name, billions, types, head_sizes):
    tensors = synth.header_of(name).tensors
    assert sum(np.prod(tensor.shape) for tensor in tensors) / 1e9 == pytest.approx(billions, abs=0.005)
    for model in (f"synth:{name}", f"synth:{name}:3"):
        kernels = catalog.kernels_for([model], [], None)
        assert (set(kernels.types) - {"F16", "F32"}, kernels.head_sizes) == (types, head_sizes)


def test_a_model_of_fewer_layers():
    model = catalog.obtain("synth:tiny:1", None)
    assert model.path.name == "synth-tiny-1-v1.gguf" and model.facts().synthetic
    assert read_header(model.path).numbers("block_count") == [1]
    assert synth.path_of("tiny:2") == synth.path_of("tiny")


@pytest.mark.parametrize("name", ["tiny:0", "tiny:3", "tiny:", "tiny:x", "tiny:1:1", "gemma4-26b-a4b:1"])
def test_a_bad_number_of_layers(name):
    with pytest.raises(InputError, match="cannot have"):
        catalog.locate(f"synth:{name}")


@pytest.mark.parametrize("name", PUBLISHED)
def test_weights_have_the_size_that_keeps_activations_steady(name, tmp_path):
    """Upstream's reader and dequantiser are the reference for every block format."""
    path = narrow(name, tmp_path / "m.gguf", layers=3)
    values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    for tensor, data in values.items():
        assert np.isfinite(data).all() and (data.size == 1 or np.ptp(data) > 0), tensor
        if re.search(r"(attn_k|attn_v|ffn_up|ffn_up_exps)\.weight", tensor):
            assert np.std(data) * 16 == pytest.approx(1, abs=0.12), tensor
            assert abs(np.mean(data)) * 16 < 0.06, tensor
    output = values.get("output.weight", values["token_embd.weight"])
    assert len(np.unique(output, axis=0)) == len(output)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_llama_cpp_writes_varied_text_at_full_depth(name, stock_build, tmp_path):
    with serve(stock_build, narrow(name, tmp_path / "m.gguf"), tmp_path, "-c", "256") as (client, _):
        tokens = greedy(client, "hello there", 32)
    assert len(set(tokens)) > 20 and min(tokens) >= 259


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLISHED if name != "qwen2-1.5b"])
def test_the_types_are_those_that_llama_quantize_chooses(name, stock_build, tmp_path):
    path = narrow(name, tmp_path / "m.gguf")
    command = [stock_build.program("llama-quantize"), "--dry-run", "--allow-requantize"]
    done = subprocess.run(
        [*command, path, synth.SHAPES[name].type], capture_output=True, text=True, check=True
    )
    lines = re.findall(r"\] +(\S+) +- \[.*type = +(\w+), size(?:.*\((\w+)\))?", done.stdout + done.stderr)
    chosen = {tensor: (new or old).upper() for tensor, old, new in lines}
    assert chosen == {tensor.name: tensor.type for tensor in read_header(path).tensors}
