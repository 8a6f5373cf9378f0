"""Judges each cell's greedy output: a cell that is fast because it computes the wrong thing must not win."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from forkctl.runs.record import Cell, Manifest, Output
from forkctl.stats.quality import Quality
from forkctl.stats.risks import cache_types

# A quantised KV cache or another back end moves each log-probability by up to a few tenths.
ROUNDING_GAP = 0.6
LARGEST_SHIFT = 1.5
# The probes are few, so they get more room than `quality` gives. The least limit is for another back end's rounding.
PROBE_TOLERANCE = 8
LEAST_PROBE_LIMIT = 0.005
_FEWEST_PROBES = 8
_LEAST = -100  # the server writes the lowest float for the logarithm of 0
_LONGEST_LOOP = 4
_SHORTEST_JUDGED = 16

Likeliest = Mapping[int, float | None]
Status = Literal["reference", "identical", "rounding", "lossy", "unchecked", "differs", "garbage"]


@dataclass(frozen=True)
class OutputCheck:
    status: Status
    detail: str = ""

    @property
    def flagged(self) -> bool:
        return self.status in ("differs", "garbage")


def is_lossy(cell: Cell, manifest: Manifest) -> bool:
    """Whether its KV cache has other types than its baseline's, so that other probabilities are no fault."""
    baselines = (other for other in manifest.cells if other.id == cell.baseline)
    return any(cache_types(other.settings) != cache_types(cell.settings) for other in baselines)


def judge(
    output: Output | None,
    baseline: Output | None,
    *,
    is_baseline: bool,
    synthetic: bool,
    lossy: bool = False,
    quality: Quality | None = None,
) -> OutputCheck:
    """`quality` is the thorough check against the same baseline, if the run has one. It outranks the probes."""
    check = _greedy(output, baseline, is_baseline, synthetic)
    if is_baseline or check.flagged or output is None or baseline is None:
        return check
    fault = quality.fault if quality and quality.verdict else _drift(output, baseline)
    if fault and lossy:
        return OutputCheck("lossy", f"with its cache types {fault}")
    return OutputCheck("differs", fault) if fault else check


def _drift(output: Output, baseline: Output) -> str | None:
    """A wrong setting can move every probability, and still leave the text as it was, or at a near tie."""
    kl = _mean_kl(baseline.probes, output.probes)
    limit = max(LEAST_PROBE_LIMIT, PROBE_TOLERANCE * (_mean_kl(baseline.probes, baseline.reprobes) or 0))
    if kl is None or kl <= limit:
        return None
    return f"its KL divergence is about {kl:.3f}, and rounding explains up to {limit:.3f}"


def _mean_kl(base: Sequence[Likeliest], own: Sequence[Likeliest]) -> float | None:
    """Estimated from the likeliest tokens. One that is missing from a list is at most as likely as its last."""
    found = []
    for pair in zip(base, own, strict=False):
        log_p, log_q = (
            {token: v for token, v in step.items() if v is not None and _LEAST < v <= 0} for step in pair
        )
        if log_p and log_q:
            least = min(log_q.values())
            changes = {token: log_q.get(token, min(least, value)) - value for token, value in log_p.items()}
            terms = (math.exp(log_p[token]) * (math.expm1(x) - x) for token, x in changes.items())
            found.append(sum(terms) / sum(map(math.exp, log_p.values())))
    return statistics.fmean(found) if len(found) >= _FEWEST_PROBES else None


def _greedy(
    output: Output | None, baseline: Output | None, is_baseline: bool, synthetic: bool
) -> OutputCheck:
    if output is None or output.unchecked:
        return OutputCheck("unchecked", (output and output.unchecked) or "no output was recorded")
    if not _finite(output):
        return OutputCheck("garbage", "its probabilities are not finite")
    if not output.tokens:
        return OutputCheck("garbage", "it decoded no tokens")
    if is_baseline:
        return OutputCheck("reference")
    if baseline is None or baseline.unchecked or not baseline.tokens or not _finite(baseline):
        return OutputCheck("unchecked", "the baseline has no sound output")
    check = _against(output, baseline)
    # After a fair departure, random weights may well fall into a loop.
    excused = synthetic and check.status in ("rounding", "unchecked")
    if _loops(output.tokens) and not _loops(baseline.tokens) and not excused:
        return OutputCheck("garbage", "it repeats a few tokens, and the baseline does not")
    return check


def _against(output: Output, baseline: Output) -> OutputCheck:
    if shift := _shift(output, baseline):
        return OutputCheck("differs", shift)
    step = _shared(output.tokens, baseline.tokens)
    if step == len(output.tokens) == len(baseline.tokens):
        return OutputCheck("identical")
    if step in (len(output.tokens), len(baseline.tokens)):
        return OutputCheck(
            "differs", f"it has {len(output.tokens)} tokens, the baseline {len(baseline.tokens)}"
        )
    where = f"it departs from the baseline at token {step + 1}"
    # Probabilities come from a second decode, and hold only while that took the same path.
    for witness in (baseline, output):
        if len(witness.candidates) > step and _shared(_path(witness), output.tokens) >= step:
            candidates = witness.candidates[step]
            own, base = candidates.get(output.tokens[step]), candidates.get(baseline.tokens[step])
            if own is None or base is None:
                return OutputCheck("differs", f"{where}, outside the {len(candidates)} likeliest tokens")
            status: Status = "rounding" if abs(own - base) <= ROUNDING_GAP else "differs"
            return OutputCheck(status, f"{where}, across a log-probability gap of {abs(own - base):.2f}")
    return OutputCheck("unchecked", f"{where}, where no probabilities show whether that is rounding")


def _shift(output: Output, baseline: Output) -> str | None:
    """Wrong probabilities spoil sampling even where the likeliest token stays the same."""
    comparable = _shared(_path(output), _path(baseline)) + 1
    for step, (own, base) in enumerate(
        zip(output.candidates[:comparable], baseline.candidates, strict=False)
    ):
        for token in (*list(own)[:1], *list(base)[:1]):
            here, there = own.get(token), base.get(token)
            if here is not None and there is not None and abs(here - there) > LARGEST_SHIFT:
                return f"a log-probability at token {step + 1} is {abs(here - there):.1f} from the baseline's"
    return None


def _finite(output: Output) -> bool:
    steps = (*output.candidates, *output.probes)
    return all(value is not None and math.isfinite(value) for step in steps for value in step.values())


def _path(output: Output) -> list[int]:
    return [next(iter(step), -1) for step in output.candidates]


def _shared(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of the common beginning."""
    differing = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _loops(tokens: Sequence[int]) -> bool:
    return len(tokens) >= _SHORTEST_JUDGED and len(set(tokens[len(tokens) // 4 :])) <= _LONGEST_LOOP
