import numpy as np
import pytest

from forkctl.measure.drivers import _common, _load, _loops
from forkctl.measure.execute.greedy import bundled_text


def test_arrivals_have_the_rate_and_the_gaps_of_a_poisson_process():
    due = _load.arrivals(2001, 4, "seed")
    gaps = np.diff(due)
    assert (due[0], due[-1]) == (0, 500) and gaps.std() == pytest.approx(gaps.mean(), rel=0.1)
    assert due == _load.arrivals(2001, 4, "seed") != _load.arrivals(2001, 4, "another")
    assert _load.arrivals(1, 4, "seed") == [0]


def test_a_loop_is_told_from_prose_and_from_a_quotation():
    prose = bundled_text()[:1200]
    assert _loops.repetition([prose, prose + prose]) == 0
    assert _loops.repetition([prose[:300] + 12 * prose[300:370]]) > _loops.FLAGGED
    assert _loops.repetition([200 * [300]]) > 0.9 > _loops.repetition([range(200)]) == 0


@pytest.mark.parametrize(
    ("log", "backend"),
    [
        (
            "load_tensors:   CPU_Mapped model buffer size = 9\nload_tensors:  CUDA0 model buffer size = 9",
            "cuda",
        ),
        ("load_tensors:    CUDA_Host model buffer size = 9", "cpu"),
        ("llm_load_tensors:      ROCm0 buffer size = 9", "hip"),
        ("warning: no usable GPU found, --gpu-layers option will be ignored", "cpu"),
        ("main: loading model", None),
    ],
)
def test_the_back_end_is_where_the_weights_went(log, backend):
    assert _common.backend_in(log) == backend
