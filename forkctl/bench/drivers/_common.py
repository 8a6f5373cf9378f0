"""What the drivers share."""

import random

from forkctl.bench import arguments
from forkctl.bench.job import Job
from forkctl.errors import suggest

MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo", "-hft", "--hf-token", "-h", "--help")

_WORDS = (
    "the of and to in is that it was for on are with as they be at one have this from or had by word but what "
    "some we can out other were all there when up use your how said an each she which do their time if will way "
    "about many then them write would like so these her long make thing see him two has look more day could go "
    "come did number sound no most people my over know water than call first who may down side been now find "
    "river stone garden window letter engine market winter bridge doctor forest silver morning village"
)


def filler(words: int, seed: str) -> str:
    """Seeded prose-like text. It does not repeat itself, which would flatter n-gram speculation."""
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=words))


def unknown_flag(job: Job, program: str) -> str | None:
    for flag in arguments.flags(job.settings.args):
        if not job.target.takes(program, flag):
            known = arguments.flags_in_help(job.target.help(program) or "")
            hint = suggest(flag, known)
            return f"{program} of {job.settings.build} has no flag {flag}." + f" {hint}" * hint.startswith(
                "Did"
            )
    return None


def single_stream_only(job: Job) -> str | None:
    if job.settings.concurrency > 1 or job.settings.turns > 1:
        return f"`concurrency` and `turns` need the server driver, not {job.settings.driver}."
    return None
