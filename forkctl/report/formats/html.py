"""One offline page, with pictures."""

from forkctl.report import answer, provenance
from forkctl.report.charts import depth, latency, load, profile, quality, ratios
from forkctl.report.document import Block, Heading, Picture
from forkctl.report.page import Page
from forkctl.report.writers import html
from forkctl.runs.metrics import METRICS
from forkctl.stats import words
from forkctl.stats.summary import Summary


def render(page: Page) -> str:
    summary = page.summary
    blocks = page.answer() + page.recommendation(after_answer=True) + page.pictures()
    blocks += _section("Speed against quality", list(quality.draw(summary)))
    blocks += _section("Change against the baseline", _ratios(summary) + _other_ratios(summary))
    blocks += _section("Throughput against latency", list(load.draw(summary)))
    blocks += _section("Latency against context position", _latency(summary))
    blocks += _section("Speed against depth", list(depth.draw(summary)))
    blocks += _section("Where a decode step's time goes", _profile(summary))
    blocks += page.results() + page.method()
    return html.write(provenance.title(summary), [*blocks, Heading("How to repeat"), *page.how_to_repeat()])


def _section(title: str, pictures: list[Picture]) -> list[Block]:
    return [Heading(title), *pictures] if pictures else []


def _ratios(summary: Summary) -> list[Picture]:
    margin = summary.manifest.margin
    rows = [
        ratios.Row(group.title, cell.marked_label, cell.main_speed.versus)
        for group in summary.groups
        for cell in group.cells
        if cell.main_speed.versus
    ]
    caption = (
        "Dots are the changes, bars their 95% intervals (cut off at the edge), and ticks the single rounds. "
        f"Within the grey band of {margin * 100:g}%, speeds count as the same."
    )
    if len(rows) > ratios.MOST_ROWS:
        caption += f" These are the {ratios.MOST_ROWS} largest of {len(rows):,} changes; the tables have all."
    svg = ratios.draw(rows, margin)
    return [Picture(svg, caption)] if svg else []


def _other_ratios(summary: Summary) -> list[Picture]:
    rows = [
        ratios.Row(
            words.capital(metric.title) + (f" ({title})" if len(summary.groups) > 1 else ""),
            cell.marked_label,
            measure.versus,
            measure.verdict,
        )
        for name, metric in METRICS.items()
        for group, title in zip(summary.groups, answer.titles(summary), strict=True)
        for cell in group.cells
        if name != group.workload.main_speed and (measure := cell.metrics.get(name)) and measure.versus
        if measure.verdict in ("better", "worse")
    ]
    caption = "The other metrics, where they are shown to differ. The tables have all."
    svg = ratios.draw(rows, summary.manifest.margin, of="the metric")
    return [Picture(svg, caption)] if svg else []


def _latency(summary: Summary) -> list[Picture]:
    caption = "The time of each token. The line is the measurement of median speed."
    svg = latency.draw([group for group in summary.groups if not group.baseline.about_prompts])
    return [Picture(svg, caption)] if svg else []


def _profile(summary: Summary) -> list[Picture]:
    caption = "From a separate, profiled process, which runs a little more slowly."
    if len(summary.run.profiles) > profile.MOST_ROWS:
        caption += f" These are the first {profile.MOST_ROWS} cells; the tables have all."
    svg = profile.draw(summary)
    return [Picture(svg, caption)] if svg else []
