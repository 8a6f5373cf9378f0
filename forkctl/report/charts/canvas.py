"""One look for every picture, whatever the user's matplotlib settings."""

import contextlib
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import matplotlib
from matplotlib.figure import Figure

from forkctl.report import private
from forkctl.report.document import Picture
from forkctl.text import printable

LineT = TypeVar("LineT", bound=Sized)

WIDTH_INCHES = 7.0
_BOTTOM_INCHES = 0.5
# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#767676"
SERIES = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", RED, "#000000", GREY)
MARKERS = "osD^vPX*"
BY_VERDICT = {"faster": GREEN, "better": GREEN, "slower": RED, "worse": RED, "same": BLUE, "undecided": GREY}
MOST_PICTURES = 4

_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "forkctl",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


@contextlib.contextmanager
def canvas(height: float, *, left: float = 0.65, top: float = 0.3) -> Iterator[Figure]:
    """In inches. Fixed margins cost a third of what a layout engine does. Call `svg_of` within it."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        figure = Figure(figsize=(WIDTH_INCHES, height))
        figure.subplots_adjust(left / WIDTH_INCHES, _BOTTOM_INCHES / height, 0.97, 1 - top / height)
        yield figure


def svg_of(figure: Figure) -> str:
    output = io.StringIO()
    figure.savefig(
        output, format="svg", dpi=120, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    svg = output.getvalue()
    svg = re.sub(r"(?m)^ +", "", svg[svg.index("<svg") :])
    return re.sub(r"<(?:path|use) [^>]*>", lambda tag: re.sub(r"(\.\d\d)\d+", r"\1", tag[0]), svg)


def as_change(ratio: float, _tick: object) -> str:
    """For an axis of ratios."""
    change = round((ratio - 1) * 100, 3)
    return f"{change:+g}%" if change else "0"


def sweeps(
    families: Mapping[str, dict[str, LineT]], picture: Callable[[dict[str, LineT]], str]
) -> Iterator[Picture]:
    """Each family has a caption, and lines by their labels. It is drawn if a line has several points."""
    swept = {caption: lines for caption, lines in families.items() if any(len(s) > 1 for s in lines.values())}
    for caption, lines in list(swept.items())[:MOST_PICTURES]:
        if len(lines) > len(SERIES):
            caption += f" The first {len(SERIES)} of {len(lines)} settings."
        if len(swept) > MOST_PICTURES:
            caption += f" One of the first {MOST_PICTURES} of {len(swept)} workloads."
        yield Picture(picture(dict(list(lines.items())[: len(SERIES)])), caption)


def fit(text: str, width: int = 90, lines: int = 1) -> str:
    """Shortens it in the middle, as labels tend to differ at their ends."""
    text, room = printable(private.in_text(text)), width * lines
    if len(text) > room:
        text = f"{text[: room // 2 - 1]}…{text[-(room // 2) :]}"
    wrapped = textwrap.wrap(text, width, break_on_hyphens=False)
    if len(wrapped) > lines:
        wrapped = [text[i : i + width] for i in range(0, len(text), width)]
    return "\n".join(wrapped)
