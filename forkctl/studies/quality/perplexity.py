"""Runs llama-perplexity with a cell's settings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from forkctl.measure import arguments
from forkctl.measure.child import CellError
from forkctl.measure.job import Job
from forkctl.stats import risks
from forkctl.studies.quality.dump import Dump, ends_before_the_text
from forkctl.studies.quality.sample import Chunks

PROGRAM = "llama-perplexity"

TOKEN_BY_TOKEN = ("-b", "1", "-ub", "1")
"""As in a generation: each token is a decode call of its own, and takes the kernels for a batch of one."""

_BATCH = ("-b", "--batch-size")
_DEFAULT_BATCH, _DEFAULT_MICRO_BATCH = 2048, 512
# It takes these too, but they would undo its layout of the cache or keep the logits from it.
_SERVING_FLAGS = ("-c", "--ctx-size", "-np", "--parallel", "-fitc", "--fit-ctx", "-bs", "--backend-sampling")
_SERVING_VARIABLES = ("LLAMA_ARG_CTX_SIZE", "LLAMA_ARG_N_PARALLEL", "LLAMA_ARG_BACKEND_SAMPLING")


def without_serving(job: Job) -> tuple[Job, tuple[str, ...]]:
    """The job without what only a server can use, such as slots, drafts and samplers. Also names what was left out."""
    kept: list[str] = []
    left_out: list[str] = []
    for group in arguments.grouped(job.settings.args):
        (flag,) = arguments.flags(group[:1])
        (left_out if _only_serves(job, flag) else kept).extend(group)
    env = {name: value for name, value in job.settings.env.items() if value is not None}
    dropped = [name for name in env if _variable_only_serves(job, name)]
    env = {name: value for name, value in env.items() if name not in dropped}
    settings = job.settings.model_copy(update={"args": tuple(kept), "env": env})
    return replace(job, settings=settings), (*arguments.flags(left_out), *dropped)


def _only_serves(job: Job, flag: str) -> bool:
    """A flag that neither program takes stays, and fails the cell: it may have been meant to change the result."""
    has_server = job.target.recipe or (job.target.build.bin_dir / "llama-server").exists()
    return (
        flag in _SERVING_FLAGS
        or risks.is_sampler(flag)
        or bool(not job.target.takes(PROGRAM, flag) and has_server and job.target.takes("llama-server", flag))
    )


def _variable_only_serves(job: Job, name: str) -> bool:
    help_text = job.target.help(PROGRAM) if name.startswith("LLAMA_ARG_") else None
    unread = (
        help_text
        and "(env: " in help_text
        and name.replace("_ARG_NO_", "_ARG_") not in help_text
        and name not in help_text
    )
    return bool(
        name in _SERVING_VARIABLES or unread or (name.startswith("LLAMA_ARG_") and risks.is_sampler(name))
    )


def other_attention(job: Job) -> tuple[str, str]:
    """The flag that turns flash attention off, or on if the cell has it off."""
    values = [
        job.settings.env.get("LLAMA_ARG_FLASH_ATTN") or "auto",
        *arguments.values(job.settings.args, arguments.FLASH_ATTENTION),
    ]
    return "-fa", "on" if values[-1].lower() in ("off", "0", "false", "disabled") else "off"


def command(job: Job, sample: Chunks, text: Path, dump: Path, last: Sequence[str] = ()) -> list[str]:
    """`last` are pairs of flag and value that replace the cell's own."""
    words = [str(job.target.program(PROGRAM)), "-m", str(job.model), "-f", str(text)]
    words += ["--kl-divergence-base", str(dump), "-c", str(sample.context), "--chunks", str(sample.count)]
    if "-b" not in last:  # with more it would score several chunks as one batch, or abort
        last = ["-b", str(min(batch(job), sample.context)), *last]
    if (
        job.target.takes(PROGRAM, "--fit")
        and not job.target.is_ik
        and not job.sets(arguments.FIT, "LLAMA_ARG_FIT")
    ):
        words += ["--fit", "off"]
    own = arguments.without(job.settings.args, _BATCH)
    return [*words, *job.placement(PROGRAM), *own, *last]


def batch(job: Job) -> int:
    return _number(job, _BATCH, "LLAMA_ARG_BATCH") or _DEFAULT_BATCH


def micro_batch(job: Job) -> int:
    return min(_number(job, ("-ub", "--ubatch-size"), "LLAMA_ARG_UBATCH") or _DEFAULT_MICRO_BATCH, batch(job))


def _number(job: Job, flags: Sequence[str], variable: str) -> int | None:
    return arguments.number((flags[0], job.settings.env.get(variable) or "", *job.settings.args), flags)


def run(job: Job, sample: Chunks, text: Path, dump: Path, log: Path, last: Sequence[str] = ()) -> Dump:
    dump.unlink(missing_ok=True)
    job = replace(job, timeout=job.timeout or 300 + sample.context * sample.count)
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
