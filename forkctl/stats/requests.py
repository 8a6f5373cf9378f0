"""The time of a whole request, in a form in which two cells can be compared."""

import statistics

from forkctl.runs.folder import Run
from forkctl.runs.record import Measurement, Sample, Settings
from forkctl.stats.pairing import Comparison, Pairs, by_cell, is_sound


def seconds(sample: Sample, settings: Settings, length: float) -> float | None:
    """For an answer of `length` tokens. Real answers differ in length, and a cell must not win by ending sooner."""
    streams = [stream for stream in sample.streams if stream.counts.size]
    if tokens := sum(int(stream.counts[-1] - stream.counts[0]) for stream in streams):
        a_token = sum(int(stream.times_us[-1] - stream.times_us[0]) for stream in streams) / tokens
        found = (statistics.fmean(int(s.times_us[0]) for s in streams) + (length - 1) * a_token) / 1e6
    elif "request" in sample.metrics:
        found = sample.metrics["request"]
    elif "generation" in sample.metrics:
        found = (
            sample.metrics.get("ttft", 0) / 1000
            + length * settings.concurrency / sample.metrics["generation"]
        )
    else:
        return None
    if settings.turns == 1 and "prompt" in sample.metrics:  # later turns have read `prompt` tokens already
        found += settings.prompt / sample.metrics["prompt"]
    return found


def speeds(run: Run) -> dict[str, Comparison]:
    """By cell id: how many times as fast as its baseline's its requests are, at the baseline's length."""
    cells, measurements = {cell.id: cell for cell in run.manifest.cells}, by_cell(run)
    lengths = {}
    for name, cell in cells.items():
        streams = (stream for m in measurements[name] if m.sample for stream in m.sample.streams)
        counts = [int(stream.counts[-1]) for stream in streams if stream.counts.size]
        lengths[name] = statistics.fmean(counts) if counts else cell.settings.generate

    # A running server may hide its token times or its speed on prompts. All of its workload must then do without.
    timed = [
        (cells[m.cell].settings.workload, m.sample) for m in run.measurements if m.sample and m.cell in cells
    ]
    untimed = {workload for workload, sample in timed if not sample.streams}
    unprompted = {workload for workload, sample in timed if "prompt" not in sample.metrics}

    def speed(measurement: Measurement) -> float | None:
        cell, sample = cells[measurement.cell], measurement.sample
        if not (sample and is_sound(measurement)):
            return None
        workload = cell.settings.workload
        sample = sample.model_copy(update={"streams": ()}) if workload in untimed else sample
        settings = cell.settings.model_copy(update={"prompt": 0}) if workload in unprompted else cell.settings
        time = seconds(sample, settings, lengths[cell.baseline or cell.id])
        return 1 / time if time else None

    return Pairs(run, value_of=speed).compare()
