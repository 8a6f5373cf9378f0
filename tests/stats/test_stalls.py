import numpy as np
import pytest

from forkctl.runs.record import Sample, Stream
from forkctl.stats.stalls import analyse, describe
from tests.stats.runs import stream, waits


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sample(*streams, **fields):
    return Sample(tokens_per_second=500, streams=streams, **fields)


@pytest.mark.parametrize("start", [0, 13, 24576])
@pytest.mark.parametrize("pad", [256, None])
def test_the_padding_boundary_is_named(rng, start, pad):
    latency = analyse([sample(stream(waits(rng, 2048, start, 256), start), pad=pad) for _ in range(3)])
    assert describe(latency).startswith("2 slow tokens every 256, 6.7 ms each time, 1.")
    assert "of the run: the padding boundary." in describe(latency)
    assert set(latency.stalls.positions % 256) == {1, 2}
    assert latency.p50_ms == pytest.approx(2, rel=0.01)
    assert latency.p99_ms < 2.3 < 6 < latency.p999_ms <= latency.max_ms < 7  # not the prompt's 300


@pytest.mark.parametrize(("period", "offset"), [(100, 0), (256, 77), (512, 0), (37, 5), (64, 0)])
def test_another_period_is_told_from_the_boundary(rng, period, offset):
    latency = analyse([sample(stream(waits(rng, 4096, pad=period, offset=offset)), pad=256)])
    assert (latency.period.tokens, latency.period.slow_tokens) == (period, 2)
    assert "not the padding boundary" in describe(latency)


def test_a_pad_that_had_no_effect_is_exposed(rng):
    latency = analyse([sample(stream(waits(rng, 5000, pad=256)), pad=4096)])
    assert "upstream's padding boundary, although the pad is 4096" in describe(latency)


def test_one_boundary_a_stream_is_enough_when_rounds_agree(rng):
    latency = analyse([sample(stream(waits(rng, 2048, 3000, 4096), 3000), pad=4096) for _ in range(4)])
    assert (latency.period.tokens, latency.period.boundary, latency.period.hits) == (4096, True, 4)


def test_slow_opening_tokens_are_no_boundary(rng):
    latency = analyse([sample(stream(waits(rng, 2048, 24576, 4096), 24576), pad=4096) for _ in range(6)])
    assert (latency.period, latency.stalls.ms.size) == (None, 12)


def test_one_place_that_is_always_slow_is_no_period(rng):
    times = [waits(rng) + 5 * (np.arange(2048) == 1025) for _ in range(8)]
    assert analyse([sample(stream(t), pad=256) for t in times]).period is None


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.1])
@pytest.mark.parametrize(("rounds", "concurrency"), [(1, 1), (4, 1), (1, 8)])
def test_plain_noise_has_no_period(rng, rate, rounds, concurrency):
    for _ in range(20):
        times = [
            waits(rng, noise=0.1) + (rng.random(2048) < rate) * rng.exponential(5, 2048)
            for _ in range(rounds)
        ]
        assert (
            analyse([sample(*[stream(t)] * concurrency, pad=256) for t in times], concurrency).period is None
        )


def test_the_period_is_found_among_other_stalls(rng):
    times = [waits(rng, pad=256) + (rng.random(2048) < 0.02) * rng.exponential(5, 2048) for _ in range(3)]
    latency = analyse([sample(stream(t), pad=256) for t in times])
    assert (latency.period.tokens, latency.period.boundary) == (256, True)
    assert "Other stalls take" in describe(latency)


def test_a_rising_step_time_is_no_stall(rng):
    assert describe(analyse([sample(stream(waits(rng, 8192) * np.linspace(1, 4, 8192)))])) == "No stalls."


@pytest.mark.parametrize("delay_ms", [1.5, 9])
def test_late_reading_loses_no_time(rng, delay_ms):
    arrivals = np.cumsum(waits(rng))
    arrivals[100::100] += delay_ms
    assert (
        describe(analyse([sample(stream(np.diff(np.maximum.accumulate(arrivals), prepend=0)))]))
        == "No stalls."
    )


@pytest.mark.parametrize("pad", [None, 256])
def test_tokens_without_an_event_are_no_stalls(rng, pad):
    latency = analyse([sample(stream(waits(rng, pad=pad), keep=rng.random(2048) > 0.2)) for _ in range(3)])
    assert (latency.period and latency.period.tokens) == pad
    assert latency.p50_ms == pytest.approx(2, rel=0.02)
    assert latency.lost_share == pytest.approx(0.012 if pad else 0, abs=0.002)


def speculate(rng, pad):
    """Steps of 1 to 8 tokens, which take longer the more they verify."""
    times, position, penalties = [300.0], 0, []
    while position < 2048:
        size = rng.choice([1, 1, 3, 8])
        if pad and position and (position + size - 1) // pad > (position - 1) // pad:
            penalties = [2.5, 4.2]
        step = (2 + 0.3 * size) * rng.normal(1, 0.03) + (penalties.pop() if penalties else 0)
        times += [step] + [0.02] * (size - 1)
        position += size
    return sample(stream(times), speculative=True, pad=256)


def test_speculative_bursts_are_steps(rng):
    quiet = analyse([speculate(rng, None) for _ in range(3)])
    assert describe(quiet) == "No stalls."
    assert quiet.p50_ms > 2
    period = analyse([speculate(rng, 256) for _ in range(3)]).period
    assert (period.tokens, period.boundary, period.slow_tokens) == (256, True, 2)
    assert period.lost_ms == pytest.approx(6.7, rel=0.1)


def test_turns_shorter_than_the_period_still_show_it(rng):
    turns = [stream(waits(rng, 100, start, 256), start) for start in range(0, 8000, 170)]
    assert analyse([sample(*turns, pad=256)]).period.tokens == 256


def test_streams_that_share_a_cache_reach_its_boundary_sooner(rng):
    period = analyse([sample(*[stream(waits(rng, pad=64, offset=20))] * 4, pad=256)], concurrency=4).period
    assert (period.tokens, period.boundary, period.lost_ms) == (64, True, pytest.approx(6.7, rel=0.05))


@pytest.mark.parametrize("speculative", [False, True])
@pytest.mark.parametrize(
    ("counts", "times", "timed"),
    [
        ([], [], False),
        ([1], [5], False),
        ([1, 1], [5, 9], False),
        ([1, 2], [5, 5], True),
        ([1, 2, 3], [9, 9, 9], True),
    ],
)
def test_the_shortest_streams(counts, times, timed, speculative):
    latency = analyse([sample(Stream(start=0, counts=counts, times_us=times), speculative=speculative)])
    assert (latency and describe(latency)) == ("No stalls." if timed else None)
