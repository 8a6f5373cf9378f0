"""Numbers and users' text, as every report shows them."""

import math

from forkctl.stats.pairing import Comparison

UNKNOWN = "unknown"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def figure(value: float | None, digits: int = 3) -> str:
    """At least `digits` significant digits, and no exponent."""
    if value is None or not math.isfinite(value):
        return UNKNOWN
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def whole(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def share(fraction: float | None) -> str:
    if fraction is None:
        return UNKNOWN
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def change(ratio: float) -> str:
    return ">+999%" if ratio >= 11 else f"{ratio - 1:+.1%}"


def interval(comparison: Comparison) -> str:
    if comparison.low is None or comparison.high is None:
        return "no interval"
    return f"{change(comparison.low)} to {change(comparison.high)}"


def factor(ratio: float, like: float | None = None) -> str:
    """Three digits, and four where three would hide a small change. Or as many decimals as `like` gets."""
    like = like or ratio
    decimals = len(figure(like, 4 if 1 <= like < 1.1 else 3).partition(".")[2])
    return f"{ratio:,.{decimals}f}"


def times(ratio: float) -> str:
    return f"{factor(ratio)} times"


def span(comparison: Comparison) -> str:
    """The interval, as factors."""
    if comparison.low is None or comparison.high is None:
        return "no interval"
    if comparison.high > 100 * comparison.low:
        return "a vast interval"
    return f"{factor(comparison.low, comparison.ratio)} to {factor(comparison.high, comparison.ratio)}"


def size(byte_count: float) -> str:
    return f"{byte_count / 2**30:.1f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MiB"


def some(items: list[str], most: int = 4) -> str:
    """The first few, and how many more there are."""
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def listed(items: list[str]) -> str:
    """As in `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
