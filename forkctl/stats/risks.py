"""The ways in which a cell may generate something else than its baseline, as far as its settings tell."""

import re

from forkctl.declaration import Declared
from forkctl.measure import arguments
from forkctl.runs.record import Settings

SAMPLER = "another sampler"

# As a flag, a LLAMA_ARG_ variable or a field of a request. They decide what is made of the model's probabilities,
# or what the model is asked, so no comparison of probabilities on a given text sees them.
_SAMPLING = re.compile(
    r"samplers?(-seq)?|sampling-seq|temp(erature)?|top-([kp]|n-?sigma)|min-(p|keep)|typical(-p)?|ignore-eos"
    r"|(xtc|dry|repeat|adaptive|dynatemp)-.+|mirostat.*|\w+-penalty|l|logit-bias"
    r"|grammar.*|jf?|json-schema.*|response-format|reasoning-(effort|budget)|chat-template.*"
)


def is_sampler(name: str) -> bool:
    return bool(_SAMPLING.fullmatch(name.removeprefix("LLAMA_ARG_").lstrip("-").lower().replace("_", "-")))


def other_samplers(own: Settings, base: Settings) -> list[str]:
    """The flags, variables and fields of sampling in which the two differ."""

    def sampling(settings: Settings) -> dict[str, object]:
        given: dict[str, object] = {}
        for flag, *values in arguments.grouped(settings.args):
            given[flag] = (given.get(flag), values)  # some can be repeated
        given |= settings.env | settings.request
        return {name: value for name, value in given.items() if value is not None and is_sampler(name)}

    ours, theirs = sampling(own), sampling(base)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def cache_types(settings: Settings) -> list[str]:
    return [
        [settings.env.get(f"LLAMA_ARG_CACHE_TYPE_{half.upper()}") or "f16", *given][-1]
        for half in "kv"
        for given in [arguments.values(settings.args, (f"-ct{half}", f"--cache-type-{half}"))]
    ]


def lossy_variables(own: Settings, base: Settings, declared: Declared) -> list[str]:
    return [
        name
        for name, variable in declared.items()
        if variable.lossy
        and (own.env.get(name) or variable.default) != (base.env.get(name) or variable.default)
    ]


def between(own: Settings, base: Settings, declared: Declared) -> list[str]:
    """In words that can follow `with`."""
    differs = {
        "another model": own.model != base.model,
        "another cache type": cache_types(own) != cache_types(base),
        SAMPLER: bool(other_samplers(own, base)),
    }
    variables = [f"another {name}" for name in lossy_variables(own, base, declared)]
    return [*(what for what, found in differs.items() if found), *variables]
