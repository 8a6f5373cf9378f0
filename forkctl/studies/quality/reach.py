"""How far into the context a text must be scored for a cell's settings to be in force."""

from collections.abc import Sequence

from forkctl.measure import variables
from forkctl.measure.job import Job
from forkctl.stats import risks
from forkctl.studies.quality import perplexity
from forkctl.studies.quality.sample import CONTEXT, LONGEST_CHOSEN

QUANTISED_CACHE = 4096
"""Its error grows with the number of tokens that it holds."""
_BEYOND = 256
_PLAIN_TYPES = {"f16", "bf16", "f32"}


def context(jobs: Sequence[Job]) -> int:
    """The least that passes every job's micro-batch, window and pad, within what the models were trained for."""
    headers = [job.header for job in jobs if job.header]
    most = min([LONGEST_CHOSEN, *(size for header in headers for size in header.numbers("context_length"))])
    needs = [CONTEXT]
    for job in jobs:
        batch = perplexity.micro_batch(job)
        needs += [min(batch, most), _pad(job) + _BEYOND]
        if not _PLAIN_TYPES.issuperset(risks.cache_types(job.settings)):
            needs.append(min(QUANTISED_CACHE, most))
        # A window's cache holds a micro-batch more than the window before it wraps around.
        windows = job.header.numbers("attention.sliding_window") if job.header else []
        needs += [variables.round_up(window + batch + _BEYOND, _BEYOND) for window in windows]
    return max((need for need in needs if need <= most), default=most)


def out_of_reach(own: Job, base: Job, context: int) -> list[str]:
    """The settings in which the two differ, and which a chunk of this size does not bring into force."""
    sizes = {
        "the micro-batch": [perplexity.micro_batch(job) for job in (own, base)],
        "the pad": [_pad(job) for job in (own, base)] if own.chosen_pad != base.chosen_pad else [0, 0],
    }
    return [name for name, pair in sizes.items() if pair[0] != pair[1] and context < max(pair) > CONTEXT]


def _pad(job: Job) -> int:
    name = variables.pad_variable(job.declared)
    if job.chosen_pad and job.chosen_pad != "0":
        return variables.pad_step(job.chosen_pad)
    chooses = (
        name
        and job.expects_gpu
        and name in job.target.variables("llama-server" if job.target.recipe else perplexity.PROGRAM)
    )
    return variables.CUDA_PAD if chooses else variables.UPSTREAM_PAD
