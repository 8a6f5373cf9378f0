import math
import struct

import gguf
import numpy as np
import pytest

from forkctl.errors import InputError
from forkctl.models import catalog, synth
from forkctl.models.header import Header, read_header


def test_a_synthetic_model_is_seeded_and_reads_the_same_with_upstreams_reader(small_gguf):
    model = catalog.obtain("synth:tiny", None)
    assert model.path.read_bytes() == small_gguf.read_bytes()
    assert model.facts().synthetic and read_header(model.path).tensors == model.header.tensors
    theirs = gguf.GGUFReader(model.path).tensors
    assert [(t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes) for t in theirs] == [
        (t.name, t.shape, t.type, t.size) for t in model.header.tensors
    ]
    output = gguf.dequantize(theirs[2].data, theirs[2].tensor_type)
    assert not output[:259].any() and np.std(output[259:]) == pytest.approx(2 / math.sqrt(256), rel=0.05)


@pytest.mark.parametrize(("name", "gigabytes", "kind"), [("small", 0.80, "Q8_0"), ("8b", 4.52, "Q4_0")])
def test_the_large_shapes(name, gigabytes, kind):
    header = synth.header_of(name)
    assert sum(tensor.size for tensor in header.tensors) / 1e9 == pytest.approx(gigabytes, abs=0.01)
    assert (list(header.matrix_types), header.head_sizes) == ([kind], {128})


@pytest.mark.parametrize("keep", [0, 3, 20, 1000, 70_000, -1])
def test_a_truncated_file_is_refused(small_gguf, tmp_path, keep):
    (tmp_path / "cut.gguf").write_bytes(small_gguf.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"truncated|not a GGUF"):
        catalog.locate("cut.gguf", tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("synth:smal", "Did you mean `small`"),
        ("hf:only", "OWNER/REPO"),
        ("hf:a/b/../c.gguf", "OWNER/REPO"),
        ("no.gguf", "does not exist"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        catalog.locate(name)


def test_any_part_names_a_split_model(split_model):
    first, second = split_model
    assert catalog.locate(str(second)).path == first
    kernels = catalog.kernels_for([str(second), "synth:8b"], ["q8_0"], None)
    assert (kernels.types, kernels.head_sizes) == (("F16", "F32", "Q4_0", "Q4_K", "Q8_0"), (64, 128))
    second.unlink()
    with pytest.raises(InputError, match=r"00002-of-00002\.gguf does not exist"):
        catalog.locate(str(first))


def test_a_projectors_stated_head_size_is_kept():
    metadata = {"general.architecture": "clip", "clip.vision.attention.head_dim": 128}
    metadata |= {"clip.vision.embedding_length": 1024, "clip.vision.attention.head_count": 12}
    metadata |= {"clip.audio.embedding_length": 1280, "clip.audio.attention.head_count": 20}
    assert Header(metadata, ()).head_sizes == {128, 64}


def test_types_that_only_the_pin_knows_are_named_and_sized(tmp_path):
    def write(*numbers):
        tensors = [struct.pack("<Q1sIQQIQ", 1, b"w", 2, 64, 2, number, 0) for number in numbers]
        (tmp_path / "m.gguf").write_bytes(
            struct.pack("<4sIQQ", b"GGUF", 3, len(numbers), 0) + b"".join(tensors) + bytes(200)
        )
        return str(tmp_path / "m.gguf")

    assert catalog.locate(write(42, 43)).header.matrix_types == {"F8_E4M3": 128, "Q2_0": 36}
    assert {"F8_E4M3", "Q2_0"} < set(catalog.kernels_for([write(42, 43)], [], None).types)
    with pytest.raises(InputError, match=r"type 137.*\nBuild in full"):
        catalog.kernels_for([write(137)], [], None)
