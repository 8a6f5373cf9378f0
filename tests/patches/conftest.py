"""The builds under test, harnesses linked to them, and kinds of model that the synthetic shapes lack."""

import functools
import math
from dataclasses import replace

import pytest

from forkctl.builds import builder
from forkctl.fork import Fork
from forkctl.models import synth
from forkctl.models.header import Header, Tensor
from tests.patches.harness import Harnesses
from tests.patches.serving import GPU_BUILDS
from tests.real import ROOT

_SMALL_SETTINGS = {
    "attention.sliding_window": 48,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 2,
    "ssm.inner_size": 256,
}


@pytest.fixture(scope="session")
def builds(request):
    if GPU_BUILDS:
        return [builder.obtain(Fork.load(ROOT), name) for name in GPU_BUILDS.split(",")]
    return [request.getfixturevalue(name) for name in ("cpu_build", "stock_build")]


@pytest.fixture(scope="session")
def harnesses(builds, tmp_path_factory):
    return Harnesses(builds[0], tmp_path_factory.mktemp("harness"))


@pytest.fixture(scope="session")
def compile_harness(harnesses):
    return functools.cache(harnesses.compile)


@pytest.fixture(scope="session")
def plan_harness(compile_harness):
    return compile_harness("plan_harness", "-w", "-rdynamic", "-Iggml/src", "-Iggml/src/ggml-cuda")


@pytest.fixture(scope="module")
def sliding_model(tmp_path_factory):
    """synth:tiny as a Gemma 2, every other layer of which attends to a window."""
    tiny = synth.header_of("tiny")
    metadata = {key.replace("llama.", "gemma2."): value for key, value in tiny.metadata.items()}
    metadata |= {"general.architecture": "gemma2", "gemma2.attention.sliding_window": 128}
    norms = [
        Tensor(f"blk.{layer}.post_{name}_norm.weight", (256,), "F32", 1024)
        for layer in range(2)
        for name in ("attention", "ffw")
    ]
    path = tmp_path_factory.mktemp("sliding") / "model.gguf"
    synth.write(path, Header(metadata, (*(t for t in tiny.tensors if t.name != "output.weight"), *norms)))
    return path


@pytest.fixture(scope="module")
def recurrent_model(tmp_path_factory):
    """synth:tiny as an LFM2, whose first layer keeps a convolution's state in place of attention."""
    tiny = synth.header_of("tiny")
    metadata = {key.replace("llama.", "lfm2."): value for key, value in tiny.metadata.items()}
    heads = metadata["lfm2.attention.head_count_kv"]
    metadata |= {"general.architecture": "lfm2", "lfm2.shortconv.l_cache": 3}
    metadata["lfm2.attention.head_count_kv"] = [0, heads]
    shapes = {
        "token_embd_norm": (256,),
        "blk.0.shortconv.conv": (3, 256),
        "blk.0.shortconv.in_proj": (256, 768),
        "blk.0.shortconv.out_proj": (256, 256),
        "blk.1.attn_q_norm": (128,),
        "blk.1.attn_k_norm": (128,),
    }
    added = [Tensor(f"{name}.weight", shape, "F32", 4 * math.prod(shape)) for name, shape in shapes.items()]
    gone = ("output_norm", *(f"blk.0.attn_{name}" for name in ("q", "k", "v", "output")))
    kept = [tensor for tensor in tiny.tensors if tensor.name.removesuffix(".weight") not in gone]
    path = tmp_path_factory.mktemp("recurrent") / "model.gguf"
    synth.write(path, Header(metadata, (*kept, *added)))
    return path


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    """Makes a popular architecture at the size of synth:tiny, with a window of 48 tokens if it has one."""
    folder = tmp_path_factory.mktemp("shrunk")

    def make(name, layers=2, small=_SMALL_SETTINGS):
        shape, path = synth.SHAPES[name], folder / f"{name}.gguf"
        settings = {key: small.get(key, value) for key, value in shape.settings.items()}
        sizes = {
            "layers": layers,
            "width": 256,
            "heads": 2,
            "kv_heads": 1,
            "feed_forward": 256,
            "vocabulary": 4096,
        }
        if shape.experts:
            sizes |= {"experts": 4, "experts_used": 2, "expert_width": 256}
        if not path.exists():
            synth.write(path, synth.describe(name, replace(shape, settings=settings, **sizes)))
        return path

    return make


@pytest.fixture(scope="session")
def cuda_device(harnesses):
    """The environment in which a server finds a CUDA0."""
    return {} if GPU_BUILDS else harnesses.lazy_device()
