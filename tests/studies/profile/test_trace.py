import gzip
import json

import pytest

from forkctl.measure.child import CellError
from forkctl.studies.profile.trace import Trace

# Loading, then three steps of 1000 ns: without a graph, captured as two graphs, and replayed.
TRACE = """\
n 0 void mul_mat_vec_q<(ggml_type)8, 1>(void const*, float*)
n 1 cudaStreamBeginCapture_v10000
n 2 cudaGraphLaunch_v10000
n 3 cudaStreamSynchronize_v3020
n 4 CUDA graph
n 5 rms_norm_f32(float const*)
n 6 copy
a 100 110 1
k 200 900 0
k 1100 1400 0
k 1300 1500 5
a 1450 1510 3
a 2000 2010 1
a 2100 2110 1
a 2200 2210 2
g 2300 2800 4
a 2400 2810 3
a 3400 3410 2
g 3500 4000 4
c 4100 4200 6
"""


def test_only_the_generation_counts(tmp_path):
    (tmp_path / "trace").write_text(TRACE + "end 0\n")
    trace = Trace.read(tmp_path / "trace", 3000e-9)
    assert (trace.calls("BeginCapture"), trace.steps_with_capture(), trace.calls("cudaGraphLaunch")) == (
        2,
        1,
        2,
    )
    assert trace.busy_ns() == 400 + 500 + 500
    assert [(k.name, k.ms_per_token) for k in trace.kernels(1)] == [
        ("mul_mat_vec_q", 300e-6),
        ("rms_norm_f32", 100e-6),
    ]
    trace.write_timeline(tmp_path / "timeline.json.gz")
    slices = json.loads(gzip.decompress((tmp_path / "timeline.json.gz").read_bytes()))["traceEvents"]
    assert [s["dur"] for s in slices if s["name"] == "CUDA graph"] == [0.5, 0.5]


@pytest.mark.parametrize("ending", ["", "end 3\n"])
def test_an_incomplete_trace_gives_no_counts(tmp_path, ending):
    (tmp_path / "trace").write_text(TRACE + ending)
    with pytest.raises(CellError, match="CUPTI"):
        Trace.read(tmp_path / "trace", 1)
