"""Derives the settings worth trying from the model, the machine, the workload and the build's own --help."""

import re
from collections.abc import Iterator, Mapping, Sequence

import psutil

from forkctl.errors import InputError, suggest
from forkctl.host import resources
from forkctl.measure import arguments
from forkctl.measure.drivers.server import PROGRAM
from forkctl.measure.job import Job
from forkctl.measure.plan import cells, flags, options
from forkctl.models.header import Header
from forkctl.runs.record import Settings
from forkctl.studies.quality import perplexity
from forkctl.studies.tune.need import Need
from forkctl.studies.tune.record import Choice, Dimension

Flags = Mapping[str, object]
"""Names without their dashes, and values."""

CACHE_TYPES = ("q8_0", "q4_0")
_DRAFT_MODEL = ("-md", "--model-draft", "--spec-draft-model")
_NGRAMS: dict[str, list[Flags]] = {
    "ngram-simple": [{}, {"spec-ngram-simple-size-n": 4, "spec-ngram-simple-size-m": 8}],
    "ngram-map-k": [{}, {"spec-ngram-map-k-size-n": 4, "spec-ngram-map-k-size-m": 8}],
    "ngram-mod": [{}, {"spec-ngram-mod-n-match": 8, "spec-ngram-mod-n-min": 2, "spec-ngram-mod-n-max": 16}],
}
_DRAFT_LENGTHS = (2, 4, 8)
_STATES = ("ssm.conv_kernel", "shortconv.l_cache", "wkv.head_size")
_CACHE_MIB = 8192  # upstream's default
_IK_SWITCHES = ("mqkv", "muge", "rtr")


def derive(
    job: Job, need: Need, own: Sequence[Dimension], only: Sequence[str], without: Sequence[str]
) -> tuple[list[Dimension], list[str]]:
    """The dimensions, and notes on what was left out.

    `job` has what the user has fixed, and `own` are the user's dimensions. Both replace a derived dimension that
    sets the same thing. `only` and `without` name dimensions, or flags of theirs.
    """
    maker = _Maker(job, need)
    derived = list(maker.dimensions())
    named = {name: maker.keys_of_name(name) for name in (*only, *without)}
    known = [dimension.name for dimension in (*derived, *own)]

    def is_named(dimension: Dimension, names: Sequence[str]) -> bool:
        return any(name == dimension.name or named[name] & maker.keys(dimension) for name in names)

    for name in named:
        if not any(is_named(dimension, [name]) for dimension in (*derived, *own)):
            raise InputError(f"The search has no dimension `{name}`.", suggest(name, known))
    taken = maker.keys_of(job.settings).union(*map(maker.keys, own))
    # Flags that the user adds may change the output, unless they are ones that are known not to.
    harmless = _ALWAYS_HARMLESS.union(
        (name for name, variable in job.declared.items() if not variable.lossy),
        *(maker.keys(d) for d in derived if not d.choices[-1].lossy),
    )
    harmless |= {key for name in _ALWAYS_HARMLESS for key in maker.keys_of_name(name)}
    kept = [d for d in derived if not maker.keys(d) & taken and (not only or is_named(d, only))]
    kept += [
        _marked(dimension, lossy=not all(map(harmless.__contains__, maker.keys(dimension))))
        for dimension in own
    ]
    chosen = []
    for dimension in kept:
        reason = maker.objection(dimension)
        if len(dimension.choices) == 1 or is_named(dimension, without):
            continue
        if reason and (is_named(dimension, only) or dimension.name in (each.name for each in own)):
            raise InputError(f"`{dimension.name}` cannot be searched: {reason}.", "Do that, or leave it out.")
        if reason:
            maker.notes.append(f"The search leaves out `{dimension.name}`: {reason}.")
        else:
            chosen.append(dimension)
    return chosen, maker.notes


_ALWAYS_HARMLESS = {"t", "tb", "b", "ub", "fa", "np", "kvu", "ngl", "ncmoe", "poll", "spec-type", "md"}


def of_cells(name: str, baseline: Settings, others: Sequence[Settings]) -> Dimension:
    """The user's dimension, from cells that each differ from the baseline in it."""
    shared = arguments.grouped(baseline.args)
    choices = [
        Choice(
            args=tuple(
                word for group in arguments.grouped(own.args) if group not in shared for word in group
            ),
            env={key: value for key, value in own.env.items() if value not in (None, baseline.env.get(key))},
        )
        for own in others
    ]
    return Dimension(name=name, choices=_distinct(choices))


def _distinct(choices: Sequence[Choice]) -> tuple[Choice, ...]:
    return tuple({choice.label: choice for choice in (Choice(), *choices)}.values())


def _marked(dimension: Dimension, lossy: bool) -> Dimension:
    default, *others = dimension.choices
    marked = (choice.model_copy(update={"lossy": lossy}) for choice in others)
    return dimension.model_copy(update={"choices": (default, *marked)})


def _promising(dimension: Dimension, promising: bool) -> Dimension:
    """Marks its first choice after the default."""
    choices = (
        choice.model_copy(update={"promising": promising and index == 1})
        for index, choice in enumerate(dimension.choices)
    )
    return dimension.model_copy(update={"choices": tuple(choices)})


def moved_bytes(header: Header, args: Sequence[str]) -> int:
    """Of the layers' weights that these flags keep on the CPU. `-ngl` counts the output as the last layer."""
    experts_below = arguments.number(args, ("--n-cpu-moe",)) or 0
    on_gpu = arguments.number(args, arguments.GPU_LAYERS)
    all_below = 0 if on_gpu is None else max(header.numbers("block_count"), default=0) + 1 - on_gpu
    layers = ((tensor, re.match(r"blk\.(\d+)\.", tensor.name)) for tensor in header.tensors)
    return sum(
        tensor.size
        for tensor, layer in layers
        if layer and int(layer[1]) < max(all_below, experts_below if "exps" in tensor.name else 0)
    )


class _Maker:
    def __init__(self, job: Job, need: Need) -> None:
        self._job, self._need, self._target = job, need, job.target
        self.notes: list[str] = []

    def dimensions(self) -> Iterator[Dimension]:
        s, target = self._job.settings, self._target
        cpus = resources.usable_cpus()
        cores = min(cpus, psutil.cpu_count(logical=False) or cpus)  # the default
        threads = sorted({cores // 4, cores // 2, cores * 3 // 4, cores - 1, cpus} - {0, cores})
        on_cpu = "if offloaded" if self._job.expects_gpu else "free"
        yield self._of("threads", [{"t": n} for n in threads], role=on_cpu)
        batch_threads = sorted({cores, cpus}) if threads else []
        yield self._of("batch-threads", [{"tb": n} for n in batch_threads], role=on_cpu)
        # A batch larger than all the tokens that can wait at once changes nothing.
        longest = self._job.traffic.most_bytes // 3 if self._job.traffic else 0
        waiting = max(s.depth + longest, s.prompt) * (s.concurrency if not s.rate else max(s.concurrency, 4))
        sizes: list[Flags] = [{"ub": n} for n in (128, 256, 1024, 2048) if min(n, max(n // 2, 512)) < waiting]
        yield self._of("micro-batch", sizes)
        yield self._of("batch", [{"b": n} for n in (512, 8192) if min(n, 2048) < waiting])
        automatic = "auto" in (options.find(target, PROGRAM, "fa").value or "auto") or target.is_ik
        yield self._of("attention", [{"fa": "off" if automatic else "on"}])
        caches: list[Flags] = [{"ctk": kind, "ctv": kind} for kind in CACHE_TYPES]
        yield _marked(self._of("cache", caches), lossy=True)
        yield _promising(self._of("slots", self._slots()), not s.rate)
        yield from self._prompt_cache()
        yield _promising(self._of("sampling", [{"backend-sampling": "on"}]), self._job.expects_gpu)
        yield self._of("speculation", self._speculation())
        for name in _IK_SWITCHES if target.is_ik else ():
            yield self._of(name, [{name: "on"}])
        if target.backend != "cpu":
            yield self._weighed(self._of("offload", self._offloads(), role="offload"))
        for name, variable in self._job.declared.items():
            if cells.reads(target, s.driver, name) and not (variable.needs_gpu and target.backend == "cpu"):
                choices = [
                    Choice(env={name: value}) for value in variable.values if value != variable.default
                ]
                yield _marked(Dimension(name=name, choices=_distinct(choices)), variable.lossy)

    def objection(self, dimension: Dimension) -> str | None:
        header = self._job.header
        synthetic = header and header.synthetic
        drafts = any(re.match("--spec-|--draft", key) or key in _DRAFT_MODEL for key in self.keys(dimension))
        if drafts and (synthetic or not self._job.traffic):
            return "drafts can be judged only on real text, so give real weights and --prompts"
        if not dimension.choices[-1].lossy or self._need.allow_loss:
            return None
        if synthetic:
            return "it can change the output, which random weights cannot show, so add --allow-loss"
        if not self._target.recipe and not (self._target.build.bin_dir / perplexity.PROGRAM).exists():
            return (
                f"it can change the output, so build {perplexity.PROGRAM} to check that, or add --allow-loss"
            )
        return None

    def keys(self, dimension: Dimension) -> set[str]:
        """What it sets: flags in all their spellings, and variables."""
        return {key for choice in dimension.choices for key in self.keys_of(choice)}

    def keys_of(self, holder: Choice | Settings) -> set[str]:
        spellings = {key for flag in arguments.flags(holder.args) for key in self._spellings(flag)}
        return spellings | {key for name in holder.env if holder.env[name] for key in self._of_variable(name)}

    def keys_of_name(self, name: str) -> set[str]:
        return {name, *self._spellings(name)}

    def _spellings(self, flag: str) -> tuple[str, ...]:
        return options.find(self._target, PROGRAM, flag.lstrip("-")).spellings

    def _of_variable(self, name: str) -> tuple[str, ...]:
        """A LLAMA_ARG_* variable stands for its flag."""
        before, found, _ = (self._target.help(PROGRAM) or "").partition(f"(env: {name})")
        return self._spellings(re.findall(r"(?m)^-[\w-]+", before)[-1]) if found else (name,)

    def _of(self, name: str, settings: Sequence[Flags], **more: str) -> Dimension:
        """Leaves out each choice with a flag that the build lacks."""
        target, choices = self._target, []
        for chosen in settings:
            if all(target.takes(PROGRAM, options.find(target, PROGRAM, flag).flag) for flag in chosen):
                text = {flag: str(value) for flag, value in chosen.items()}
                choices.append(Choice(args=flags.words(text, (), target, PROGRAM)))
        return Dimension.model_validate({"name": name, "choices": _distinct(choices), **more})

    def _slots(self) -> list[Flags]:
        """The default is four slots, or one for each stream, on one unified cache."""
        s = self._job.settings
        if s.rate and s.concurrency == 1:
            return [{"np": 1}, {"np": 4}, {"np": 8, "kvu": "on"}, {"np": 16, "kvu": "on"}]
        return [
            {"np": s.concurrency},
            *([{"np": s.concurrency, "kvu": "on"}] if 1 < s.concurrency < 4 else []),
        ]

    def _prompt_cache(self) -> Iterator[Dimension]:
        """What keeps a conversation from being read again. A state or a window cannot be wound back to an edit."""
        traffic, header = self._job.traffic, self._job.header
        if not traffic or not (traffic.is_log or traffic.most_turns > 1 or self._job.settings.turns > 1):
            return
        has_window = not header or bool(header.numbers("attention.sliding_window"))
        if has_window or (header and any(map(header.numbers, _STATES))):
            spacings: list[Flags] = [{"cms": 0}, {"cms": 1024}, {"cms": 0, "ctxcp": 128}]
            yield _promising(self._of("checkpoints", spacings), True)
        yield self._of("window", [{"swa-full": "on"}] if has_window else [])
        half = psutil.virtual_memory().total >> 21  # in MiB
        yield self._of("prompt-cache", [{"cram": 0}, *([{"cram": half}] if half > _CACHE_MIB else [])])
        yield _marked(self._of("reuse", [{"cache-reuse": 256}]), lossy=True)

    def _speculation(self) -> list[Flags]:
        if arguments.has(self._job.settings.args, _DRAFT_MODEL):
            names = ("spec-draft-n-max", "draft-max")
            name = next((name for name in names if self._target.takes(PROGRAM, f"--{name}")), names[0])
            return [{name: length} for length in _DRAFT_LENGTHS]
        help_text, header = self._target.help(PROGRAM), self._job.header
        kinds = dict(_NGRAMS)
        if header and header.numbers("nextn_predict_layers"):
            kinds["draft-mtp"] = [{"spec-draft-n-max": length} for length in _DRAFT_LENGTHS]
        offered = {kind: lengths for kind, lengths in kinds.items() if help_text is None or kind in help_text}
        return [{"spec-type": kind, **length} for kind, lengths in offered.items() for length in lengths]

    def _weighed(self, offload: Dimension) -> Dimension:
        if (header := self._job.header) is None:
            return offload
        choices = (
            choice.model_copy(update={"frees_mib": moved_bytes(header, choice.args) / (1 << 20)})
            for choice in offload.choices
        )
        return offload.model_copy(update={"choices": tuple(choices)})

    def _offloads(self) -> list[Flags]:
        """Experts leave the GPU first, since a token reads only a few of them."""
        header = self._job.header
        if header is None or self._job.fits:
            return []
        layers = max(header.numbers("block_count"), default=0)
        if header.numbers("expert_count") and self._target.takes(PROGRAM, "--n-cpu-moe"):
            experts: list[Flags] = [{"n-cpu-moe": n} for n in range(1, layers + 1)]
            return [*experts, *({"n-cpu-moe": layers, "ngl": layers * n // 4} for n in (3, 2, 1, 0))]
        return [{"ngl": n} for n in range(layers, -1, -1)]
