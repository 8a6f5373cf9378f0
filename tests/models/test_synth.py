import hashlib
import itertools
import os
import re
import subprocess
from collections import Counter
from dataclasses import replace

import gguf
import numpy as np
import pytest

from forkctl.errors import InputError
from forkctl.models import catalog, synth
from forkctl.models.header import read_header
from forkctl.models.synth import blocks, writer
from tests.real import greedy, serve

PUBLISHED = [name for name, shape in synth.SHAPES.items() if not shape.plain]
WITH_MTP = ["qwen35-9b", "qwen36-27b", "qwen36-35b-a3b", "qwen38-flash-next"]
QUANTIZERS = [mix for mix in synth.MIXES if mix != "ROTATING" and not mix.startswith("UD-")]


def narrow(name, path, layers=None, **changes):
    """The architecture at its full depth, in some tens of megabytes."""
    shape = synth.SHAPES[name]
    heads = max(2, 256 // shape.head_size)
    sizes = {"width": 256, "heads": heads, "kv_heads": heads // 2, "feed_forward": 256, "vocabulary": 4096}
    if shape.experts:
        sizes |= {"experts": 4, "experts_used": 2, "expert_width": 256}  # llama-quantize has rules for 8
    if "ssm.state_size" in shape.settings:
        delta_net = {"ssm.group_count": 1, "ssm.time_step_rank": 2, "ssm.inner_size": 256}
        sizes["settings"] = shape.settings | delta_net
    synth.write(path, synth.describe(name, replace(shape, layers=layers or shape.layers, **sizes | changes)))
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
        ("gemma4-e4b", 7.46, {"Q4_K", "Q6_K", "BF16"}, (256, 512)),
        ("glm47-flash", 29.94, {"Q4_K", "Q6_K", "Q5_0"}, (256, 576)),
        ("nemotron-30b-a3b", 31.58, {"Q4_K", "Q5_0", "Q8_0"}, (128,)),
    ],
)
def test_a_shape_has_its_models_parameters_and_a_lean_build_its_kernels(name, billions, types, head_sizes):
    tensors = synth.header_of(name).tensors
    assert sum(np.prod(tensor.shape) for tensor in tensors) / 1e9 == pytest.approx(billions, abs=0.005)
    for model in (f"synth:{name}", f"synth:{name}:13"):
        kernels = catalog.kernels_for([model], [], None)
        assert (set(kernels.types) - {"F16", "F32"}, kernels.head_sizes) == (types, head_sizes)


def test_a_model_of_fewer_layers():
    model = catalog.obtain("synth:tiny:1", None)
    assert model.path.name == "synth-tiny-1-v1.gguf" and model.facts().synthetic
    assert read_header(model.path).numbers("block_count") == [1]
    assert synth.path_of("tiny:2") == synth.path_of("tiny")


@pytest.mark.parametrize(
    "name",
    [
        "tiny:0",
        "tiny:3",
        "tiny:",
        "tiny:x",
        "tiny:1:1",
        "gemma4-26b-a4b:1",
        "nemotron-30b-a3b:2",
        "tiny@BF16:3",
    ],
)
def test_a_bad_number_of_layers(name):
    with pytest.raises(InputError, match="cannot have"):
        catalog.locate(f"synth:{name}")


def test_other_types_have_one_spelling_and_a_file_of_their_own():
    assert synth.path_of("qwen3-8b@ud-q2_k_xl:3").name == "synth-qwen3-8b-UD-Q2_K_XL-3-v2.gguf"
    assert synth.path_of("qwen3-8b@Q4_K_M:36") == synth.path_of("qwen3-8b")
    assert synth.path_of("qwen35-9b").name != "synth-qwen35-9b-v2.gguf"  # 0.2.0's, which has no MTP block
    model = catalog.obtain("synth:tiny@IQ2_XS:1", None)
    assert model.facts().synthetic and read_header(model.path).tensors == model.header.tensors
    assert set(model.header.matrix_types) == {"IQ2_XS", "Q2_K", "Q5_K"}


@pytest.mark.parametrize("name", ["tiny@", "tiny@Q9_K", "tiny@BF16@F16", "tiny@../x:1"])
def test_unknown_types_are_refused_with_the_known_ones(name):
    with pytest.raises(InputError, match="cannot have the types") as refusal:
        catalog.locate(f"synth:{name}")
    assert "UD-Q4_K_XL" in refusal.value.fix


@pytest.mark.parametrize(
    ("mix", "published"),
    [
        ("UD-Q4_K_XL", "Q5_K 191 Q8_0 110 IQ4_XS 70 Q4_K 69 Q6_K 56 IQ4_NL 6 Q3_K 3 IQ3_S 1"),
        (
            "UD-Q2_K_XL",
            "Q8_0 98 Q4_K 21 IQ4_XS 19 Q6_K 6 Q5_K 2 IQ3_XXS 112 IQ2_S 67 IQ3_S 57 IQ2_XXS 48 IQ2_XS 34 "
            "IQ1_S 20 Q2_K 16 Q3_K 5 IQ1_M 1",
        ),
    ],
)
def test_a_dynamic_mix_has_the_types_of_unsloths_27b_and_they_change_by_layer(mix, published):
    tensors = synth.header_of(f"qwen36-27b@{mix}").tensors
    counts = Counter(tensor.type for tensor in tensors if tensor.type != "F32")
    assert counts == {kind: int(count) for kind, count in re.findall(r"(\S+) (\d+)", published)}
    assert len({tensor.type for tensor in tensors if tensor.name.endswith("ffn_up.weight")}) > 3


def test_gemmas_later_layers_share_a_cache_also_when_it_is_cut():
    shared = [
        synth.header_of(f"gemma4-e4b:{n}").metadata["gemma4.attention.shared_kv_layers"]
        for n in (2, 7, 12, 42)
    ]
    assert shared == [0, 1, 6, 18]


@pytest.mark.parametrize("kind", [*blocks._FORMATS, "F16", "BF16"])
def test_random_blocks_have_the_deviation_that_was_asked_for(kind):
    number = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[number]
    data = np.random.default_rng(0).integers(0, 256, (2**18 // weights, size), np.uint8)
    blocks.set_scales(data, kind, 0.01)
    values = gguf.dequantize(data, number).astype(np.float64)
    assert values.std() == pytest.approx(0.01, rel=0.1) and abs(values.mean()) < 2e-4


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


def writes_varied_text(build, path, *flags):
    with serve(build, path, path.parent, "-c", "256", *flags) as (client, _):
        tokens = greedy(client, "hello there", 32)
    return len(set(tokens)) > 20 and min(tokens) >= 259


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_llama_cpp_writes_varied_text_at_full_depth(name, stock_build, tmp_path):
    assert writes_varied_text(stock_build, narrow(name, tmp_path / "m.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers", "mix"),
    [
        ("qwen36-27b", 64, "UD-Q2_K_XL"),
        ("qwen36-35b-a3b", 8, "UD-Q4_K_XL"),
        ("gemma4-e4b", 2, "IQ3_XXS"),
        ("glm47-flash", 2, "Q3_K_M"),
        ("nemotron-30b-a3b", 3, "IQ1_M"),
        ("qwen38-flash-next", 2, "BF16"),
    ],
)
def test_llama_cpp_writes_varied_text_when_cut_and_in_other_types(name, layers, mix, stock_build, tmp_path):
    assert writes_varied_text(stock_build, narrow(name, tmp_path / "m.gguf", layers, type=mix))


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_MTP)
def test_llama_cpp_drafts_with_the_mtp_block(name, stock_build, tmp_path):
    flags = ["-c", "256", "--spec-type", "draft-mtp", "--spec-draft-n-max", "3", "--spec-synth-len", "3.0"]
    with serve(stock_build, narrow(name, tmp_path / "m.gguf", 5), tmp_path, *flags) as (client, _):
        answer = client.post(
            "/completion", {"prompt": "hello", "n_predict": 48, "ignore_eos": True, "seed": 1}
        )
    assert answer["timings"]["draft_n"] > answer["timings"]["draft_n_accepted"] > 16
    assert len(set(answer["content"])) > 10


def chosen_by_llama_quantize(build, path, mix):
    """Only the mixes that cannot be made without an importance matrix get one."""
    command = [build.program("llama-quantize"), "--dry-run", "--allow-requantize"]
    if mix.startswith(("IQ1", "IQ2", "IQ3_XXS")):
        matrix = gguf.GGUFWriter(path.with_name("importance.gguf"), "imatrix")
        matrix.add_array("imatrix.datasets", ["none"])
        for key in ("chunk_count", "chunk_size"):
            matrix.add_uint32(f"imatrix.{key}", 1)
        for name in ("in_sum2", "counts"):
            matrix.add_tensor(f"unused.{name}", np.ones((1, 1), np.float32))
        matrix.write_header_to_file()
        matrix.write_kv_data_to_file()
        matrix.write_tensors_to_file()
        matrix.close()
        command += ["--imatrix", path.with_name("importance.gguf")]
    done = subprocess.run([*command, path, mix], capture_output=True, text=True, check=True)
    lines = re.findall(r"\] +(\S+) +- \[.*type = +(\w+), size(?:.*\((\w+)\))?", done.stdout + done.stderr)
    return {tensor: (new or old).upper() for tensor, old, new in lines}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_types_are_those_that_llama_quantize_chooses(name, stock_build, tmp_path):
    """At the real sizes, which decide where blocks of 256 fit. The file is a header and a hole."""
    header = synth.describe(name, replace(synth.SHAPES[name], type="BF16", vocabulary=4096))
    offsets = [0, *itertools.accumulate(writer._aligned(tensor.size) for tensor in header.tensors)]
    path = tmp_path / "m.gguf"
    os.truncate(path, writer._aligned(path.write_bytes(writer._encode(header, offsets[:-1]))) + offsets[-1])
    for mix in set(QUANTIZERS) - {"F16"}:
        ours = {tensor.name: tensor.type for tensor in synth.header_of(f"{name}@{mix}").tensors}
        assert chosen_by_llama_quantize(stock_build, path, mix) == ours, mix
    path.unlink()
