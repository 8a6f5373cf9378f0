"""What the drivers share."""

import random
import re
from collections.abc import Iterator, Sequence

from forkctl.errors import did_you_mean
from forkctl.measure import arguments
from forkctl.measure.drivers import Problem
from forkctl.measure.job import Job
from forkctl.runs.metrics import METRICS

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
            hint = did_you_mean(flag, arguments.flags_in_help(job.target.help(program) or ""))
            return f"{program} of {job.settings.build} has no flag {flag}." + (f" {hint}" if hint else "")
    return None


def single_stream_only(job: Job) -> str | None:
    s = job.settings
    if s.concurrency > 1 or s.turns > 1:
        return f"`concurrency` and `turns` need the server driver, not {s.driver}."
    if any(METRICS[limit.metric].tail_of or limit.metric == "goodput" for limit in s.limits):
        return f"A limit on many requests needs the server driver, not {s.driver}."
    for key, value in {"prompts": s.prompts, "rate": s.rate, "request": job.request}.items():
        if value:
            return f"`{key}` needs the server driver, not {s.driver}."
    return None


def unservable(jobs: Sequence[Job]) -> Iterator[Problem]:
    """For the drivers that turn tokens into text, within the model's own context."""
    for job in jobs:
        if job.header is None:
            continue
        model, trained = job.settings.model, job.header.numbers("context_length")
        if job.header.metadata.get("tokenizer.ggml.model") in (None, "none", "no_vocab"):
            yield Problem(f"{model} has no vocabulary, so it cannot be served.", "Use the bench driver.")
        if trained and job.context_needed > trained[0]:
            what = (
                f"The longest prompt ({job.traffic.longest.place}) needs over"
                if job.traffic
                else "The workload needs"
            )
            yield Problem(
                f"{what} {job.context_needed} tokens of context, and {model} has {trained[0]}.",
                "Shorten it, or lower `depth`." if job.traffic else "Lower `depth`, `generate` or `turns`.",
            )


def through_exec(job: Job, program: str, args: Sequence[str]) -> str:
    build = job.target.build
    # A ref may have moved on by the time that the command is used.
    is_stable = build.record and build.record.profile == build.name and not build.record.foreign
    name = build.name if is_stable else str(build.bin_dir)
    return job.in_shell(["forkctl", "exec", name, "--", program, "-m", str(job.model), *args])


def backend_in(log: str) -> str | None:
    """Where llama.cpp says that it put the weights. A model that is split with the CPU counts as the GPU's."""
    found = re.findall(r"load_tensors: +([A-Za-z]+)\d*(\w*) (?:model )?buffer size", log)
    places = {name.lower() for name, kind in found if kind != "_Host"}
    if gpus := sorted(places - {"cpu", "amx", "blas"}):
        return {"rocm": "hip", "mtl": "metal"}.get(gpus[0], gpus[0])
    return "cpu" if found or "no usable GPU found" in log else None
