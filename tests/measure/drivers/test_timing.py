"""A server of known speed is reported within 3%, or not at all, however its tokens reach the client."""

import json
import random

import pytest

from forkctl.measure.drivers import _stream, _timing

HIDING = (
    "none",
    "first, told",
    "first, untold",
    "middle, told",
    "middle, untold",
    "last, untold",
    "spread, told",
)
GROUPING = ("none", "even", "first alone", "random", "bursts")
CARRYING = ("direct", "by size", "by time", "whole", "whole, slowly", "start", "start, slowly", "lagging")


def answer(draw, hiding, grouping, carrying, counts, tokens=None):
    """The true speed, and the chunks as they arrive after a request at time 0."""
    step, wait = draw.choice((0.002, 0.005, 0.02, 0.05)), draw.choice((0, 0.02, 0.3, 3))
    tokens = tokens or draw.choice((40, 130, 400, 1000))
    unseen = int(tokens * draw.choice((0.05, 0.3, 0.8)))
    start = {"first": 0, "middle": (tokens - unseen) // 2, "last": tokens - unseen}.get(hiding.split(",")[0])
    hidden = set(range(start, start + unseen) if start is not None else ())
    if hiding.startswith("spread") and wait < step * tokens / 50:
        hidden = set(range(1, tokens - 1, 3))
    size, space = draw.choice((2, 5, 20)), draw.choice((" ", ""))
    events, held = [], []
    for i in range(tokens):
        held += [] if i in hidden else [f"{space}t{i}"]
        ends = {"none": True, "first alone": i % size == 0, "random": draw.random() < 1 / size}
        if held and (ends.get(grouping, i % size == size - 1) or i == tokens - 1):
            for text in held if grouping == "bursts" else ["".join(held)]:
                usage = {"usage": {"completion_tokens": i + 1}} if counts == "running" else {}
                events.append([wait + (i + 1) * step, {"choices": [{"delta": {"content": text}}], **usage}])
            held = []
    told = (
        {"completion_tokens_details": {"reasoning_tokens": len(hidden)}} if hiding.endswith(" told") else {}
    )
    usage = {} if counts == "none" else {"usage": {"completion_tokens": tokens, **told}}
    events.append([wait + tokens * step, {"choices": [{"finish_reason": "length"}], **usage}])
    times = carried(draw, carrying, [time for time, _ in events], step)
    chunks, last = [], 0
    for time, (_, event) in zip(times, events, strict=True):
        last = max(last + 2e-5, time + draw.expovariate(1 / 5e-5))
        chunks.append((int(1e9 * last), f"data: {json.dumps(event)}\n\n".encode()))
    return 1 / step, tokens, chunks


def carried(draw, carrying, made, step):
    count, last = draw.choice((8, 20, 45)), len(made) - 1
    drain = draw.choice((0.1, 0.4)) * step if carrying.endswith("slowly") else 0
    if carrying == "by size":
        return [made[min(i // count * count + count - 1, last)] for i in range(len(made))]
    if carrying == "by time":
        return [(time // (count * step * 1.01) + 1) * count * step * 1.01 for time in made]
    if carrying.startswith("whole"):
        return [made[-1] + i * drain + i // count * 0.001 for i in range(len(made))]
    if carrying.startswith("start"):
        return [max(time, made[min(count, last)] + i * drain) for i, time in enumerate(made)]
    return [made[min(i + count, last)] for i in range(len(made))] if carrying == "lagging" else made


def speed(seed, hiding="none", grouping="none", carrying="direct", counts="total", tokens=None):
    """As a share of the truth. A trial shows the driver whether the start of an answer is held back."""
    truth, tokens, chunks = answer(random.Random(seed), hiding, grouping, carrying, counts, tokens)
    found = _timing.pace(_stream.parse_chat(chunks, tokens), 0, holds_back=carrying != "direct")
    return None if isinstance(found, str) else 1e9 * found.tokens / found.ns / truth


def test_a_speed_is_right_or_absent():
    wrong, given = [], 0
    for seed in range(600):
        draw = random.Random(-seed - 1)
        ways = [draw.choice(own[:1] if draw.random() < 0.3 else own) for own in (HIDING, GROUPING, CARRYING)]
        ways.append(draw.choice(("total", "total", "running", "none")))
        if (found := speed(seed, *ways)) is not None:
            given += 1
            wrong += [] if abs(found - 1) <= 0.03 else [(seed, *ways, round(found, 3))]
    assert wrong == [] and given > 120


@pytest.mark.parametrize(
    "ways",
    [
        {},
        {"counts": "none"},
        {"hiding": "first, told"},
        {"grouping": "first alone", "counts": "running"},
        {"grouping": "bursts"},
        {"carrying": "by size"},
    ],
    ids=str,
)
def test_a_common_server_gets_its_speed(ways):
    found = [speed(seed, tokens=1000, **ways) for seed in range(20)]
    assert sum(each is not None for each in found) >= (18 if ways else 20)


def test_llama_servers_own_clock_stands_in_behind_a_buffer():
    events = [
        {
            "choices": [{"delta": {"content": "a"}}],
            "timings": {"predicted_n": n, "predicted_ms": 5.0 * (n - 1)},
        }
        for n in range(1, 41)
    ]
    data = "".join(
        f"data: {json.dumps(e)}\n\n" for e in [*events, {"choices": [{"finish_reason": "length"}]}]
    )
    found = _timing.pace(_stream.parse_chat([(10**9, data.encode())], 40), 0, holds_back=False)
    assert 1e9 * found.tokens / found.ns == pytest.approx(200) and not found.at_once
