"""The flags and variables that forkctl adds to the user's, each with its reason."""

import logging
from collections.abc import Iterable, Sequence

from forkctl.builds.binaries import Build
from forkctl.builds.lean.kernels import Kernels
from forkctl.fork import Fork
from forkctl.host import gpu
from forkctl.measure.target import Target
from forkctl.models import catalog
from forkctl.models.catalog import Model
from forkctl.models.header import Header
from forkctl.studies.serve import given
from forkctl.studies.serve.given import Given
from forkctl.studies.serve.memory import Known, Setting

log = logging.getLogger(__name__)

_MOST_SLOTS_FOR_DRAFTS = 3
_LEAST_STEP_FOR_DRAFTS = 2e-3
"""Seconds to read a dense model's weights once. Beside a shorter step, the drafts themselves cost much."""
_MOST_OF_CARD_FOR_EXPERTS = 0.8
"""Of its memory. Experts that llama-server moves to the host would be read from there for each drafted token."""


def for_speed(model: Model, build: Build, flags: Sequence[str], known: Known) -> Setting:
    user = Given(flags)
    tuned = [setting for setting in known.tuned if not user.has(setting.names)]
    args = [word for setting in tuned for word in setting.args]
    env = {name: value for setting in tuned for name, value in setting.env.items()}
    if tuned:
        log.info("Using what `tune` confirmed in %s; --untuned leaves it out.", known.tuned_in)
    both = Given([*args, *flags])
    if model.header and not known.drafts_decided and _mtp_pays(model.header, build, both):
        log.info("The model drafts with its own MTP head; `-- --spec-type none` turns that off.")
        args += ["--spec-type", "draft-mtp"]
    if not both.has(given.THREADS) and (cpus := Target(build).thread_limit):
        args += ["-t", str(cpus)]
    return Setting(args=tuple(args), env=env)


def _mtp_pays(header: Header, build: Build, user: Given) -> bool:
    """Checking a draft reads a dense model's weights once, but other experts for each token."""
    slots, cards = user.last(given.SLOTS), gpu.devices()
    if not (
        any(".nextn." in tensor.name for tensor in header.tensors)
        and not (header.synthetic or user.has(given.DRAFTS))
        and not (slots.isdecimal() and int(slots) > _MOST_SLOTS_FOR_DRAFTS)
        and cards
        and build.backend == "cuda"
        and user.last(given.DEVICE) != "none"
        and user.last(given.GPU_LAYERS) != "0"
    ):
        return False
    if not header.numbers("expert_count"):
        return header.weights >= _LEAST_STEP_FOR_DRAFTS * (cards[0].bandwidth or 0)
    return (
        header.architecture == "qwen35moe"
        and len(cards) == 1
        and header.weights <= _MOST_OF_CARD_FOR_EXPERTS * (cards[0].memory_bytes or 0)
        and not user.has((*given.PLACED_TENSORS, *given.GPU_LAYERS))
    )


def kernels(models: Iterable[str], user: Given, fork: Fork | None) -> Kernels | None:
    """What a lean build must keep. None if that cannot be known, so that only a full build will do."""
    if user.has((*given.DRAFT_REPOSITORY, "-mmu", "--mmproj-url", "--lora", "--lora-scaled")):
        return None
    files = [*models, *user.values(given.PROJECTOR)[-1:], *user.values(given.DRAFT_MODEL)[-1:]]
    try:
        return catalog.kernels_for(files, user.values(given.CACHE_TYPES), fork)
    except catalog.UnknownTypeError:
        return None
