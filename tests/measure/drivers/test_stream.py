import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from forkctl.measure.child import CellError
from forkctl.measure.drivers import _stream

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def event(ending="\n\n", **content):
    return f"data: {json.dumps(content, ensure_ascii=False)}{ending}".encode()


@seeded
@given(
    steps=st.lists(st.tuples(st.integers(1, 3), st.text(max_size=4)), min_size=1, max_size=12),
    cuts=st.sets(st.integers(1, 1200), max_size=30),
    ending=st.sampled_from(["\n\n", "\r\n\r\n"]),
)
def test_however_the_bytes_are_cut_each_event_has_the_time_of_its_last_piece(steps, cuts, ending):
    counts = list(itertools.accumulate(step for step, _ in steps))  # a jump is a token that made no event
    data, line_ends = b":\n\n" + event(prompt_progress={}, tokens_predicted=0, tokens=[0]), []
    for count, (_, text) in zip(counts, steps, strict=True):
        data += event(ending, content=text, tokens=[count], tokens_predicted=count)
        line_ends.append(len(data) - len(ending) // 2)
    data += event(stop=True, tokens=[], tokens_predicted=counts[-1])
    edges = [0, *sorted(cut for cut in cuts if cut < len(data)), len(data)]

    generation = _stream.parse((end, data[start:end]) for start, end in itertools.pairwise(edges))

    assert generation.counts == generation.tokens == counts
    assert generation.times_ns == [min(edge for edge in edges if edge >= end) for end in line_ends]


@seeded
@given(
    st.lists(st.sampled_from([b"data:", b"error:", b"\n", b"{}", b"[1]", b"\xff"]) | st.binary(max_size=6))
)
def test_anything_without_a_last_event_fails_the_cell(pieces):
    with pytest.raises(CellError):
        _stream.parse(enumerate(pieces))


@pytest.mark.parametrize("line", [event(error={"message": "full"}), b'error: {"message": "full"}\n\n'])
def test_errors_of_new_and_old_servers(line):
    with pytest.raises(CellError, match="mid-stream: full"):
        _stream.parse([(0, event(tokens_predicted=1) + line)])
