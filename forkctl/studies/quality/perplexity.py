"""Runs llama-perplexity with a cell's settings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forkctl.measure import arguments
from forkctl.measure.child import CellError
from forkctl.measure.job import Job
from forkctl.studies.quality.dump import Dump, ends_before_the_text
from forkctl.studies.quality.sample import TextSample

PROGRAM = "llama-perplexity"

TOKEN_BY_TOKEN = ("-b", "1", "-ub", "1")
"""As in a generation: each token is a decode call of its own, and takes the kernels for a batch of one."""

_BATCH = ("-b", "--batch-size")
# It takes these too, but they would undo its layout of the cache or keep the logits from it.
_SERVING_FLAGS = (
    *("-c", "--ctx-size", "-np", "--parallel", "-fitc", "--fit-ctx", "-bs", "--backend-sampling"),
)
_SERVING_VARIABLES = ("LLAMA_ARG_CTX_SIZE", "LLAMA_ARG_N_PARALLEL", "LLAMA_ARG_BACKEND_SAMPLING")


def without_serving(job: Job) -> tuple[Job, tuple[str, ...]]:
    """The job without what only a server can use, such as slots and drafts. Also names what was left out."""
    kept: list[str] = []
    left_out: list[str] = []
    words = kept
    for word in job.settings.args:
        for flag in arguments.flags([word]):
            words = left_out if _only_serves(job, flag) else kept
        words.append(word)
    env = {name: value for name, value in job.settings.env.items() if value is not None}
    dropped = [name for name in _SERVING_VARIABLES if env.pop(name, None) is not None]
    settings = job.settings.model_copy(update={"args": tuple(kept), "env": env})
    return replace(job, settings=settings), (*arguments.flags(left_out), *dropped)


def _only_serves(job: Job, flag: str) -> bool:
    """A flag that neither program takes stays, and fails the cell: it may have been meant to change the result."""
    has_server = job.target.recipe or (job.target.build.bin_dir / "llama-server").exists()
    return flag in _SERVING_FLAGS or bool(
        not job.target.takes(PROGRAM, flag) and has_server and job.target.takes("llama-server", flag)
    )


def other_attention(job: Job) -> tuple[str, str]:
    """The flag that turns flash attention off, or on if the cell has it off."""
    values = [
        job.settings.env.get("LLAMA_ARG_FLASH_ATTN") or "auto",
        *arguments.values(job.settings.args, arguments.FLASH_ATTENTION),
    ]
    return "-fa", "on" if values[-1].lower() in ("off", "0", "false", "disabled") else "off"


def command(job: Job, sample: TextSample, text: Path, dump: Path, last: Sequence[str] = ()) -> list[str]:
    """`last` are pairs of flag and value that replace the cell's own."""
    words = [str(job.target.program(PROGRAM)), "-m", str(job.model), "-f", str(text)]
    words += ["--kl-divergence-base", str(dump), "-c", str(sample.context), "--chunks", str(sample.chunks)]
    if "-b" not in last:  # with more it would score several chunks as one batch, or abort
        last = ["-b", str(min(_batch(job) or sample.context, sample.context)), *last]
    if (
        job.target.takes(PROGRAM, "--fit")
        and not job.target.is_ik
        and not job.sets(arguments.FIT, "LLAMA_ARG_FIT")
    ):
        words += ["--fit", "off"]
    own = arguments.without(job.settings.args, _BATCH)
    return [*words, *job.placement(PROGRAM), *own, *last]


def _batch(job: Job) -> int | None:
    variable = ("-b", job.settings.env.get("LLAMA_ARG_BATCH") or "")
    return arguments.number((*variable, *job.settings.args), _BATCH)


def run(job: Job, sample: TextSample, text: Path, dump: Path, log: Path, last: Sequence[str] = ()) -> Dump:
    dump.unlink(missing_ok=True)
    job = replace(job, timeout=job.timeout or 300 + sample.context * sample.chunks)
    with job.start(command(job, sample, text, dump, last), log) as child:
        child.wait()
    # It exits with 0 after most errors, and may not flush its log.
    short = re.search(r"tokenizes to only (\d+) tokens", child.log)
    if short or ends_before_the_text(dump):
        count = f"{int(short[1]):,}" if short else "too few"
        raise CellError(
            f"{sample.name} has {count} tokens, and two chunks need {2 * sample.context:,}; "
            "give a longer --text or a smaller --context"
        )
    if "failed to decode" in child.log:
        raise CellError("llama-perplexity failed to decode")
    return Dump.read(dump)
