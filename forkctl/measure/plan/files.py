"""The files that a cell's flags and variables name: draft models, projectors, adapters and templates."""

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from forkctl.errors import InputError
from forkctl.measure import arguments
from forkctl.measure.plan import options
from forkctl.measure.plan.matrix import Matrix
from forkctl.measure.target import Target
from forkctl.models import catalog, names
from forkctl.models.catalog import Model
from forkctl.models.header import fingerprint
from forkctl.runs.record import Settings
from forkctl.series.source import read_file

# Flags and variables alike.
DRAFT = (
    *("-md", "--model-draft", "--spec-draft-model"),
    *("LLAMA_ARG_SPEC_DRAFT_MODEL", "LLAMA_ARG_MODEL_DRAFT"),
)
PROJECTOR = ("-mm", "--mmproj", "LLAMA_ARG_MMPROJ")
_HUB_DRAFT = ("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf")
_READ = (
    *("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--grammar-file", "-jf"),
    *("--json-schema-file", "--chat-template-file", "LLAMA_ARG_CHAT_TEMPLATE_FILE"),
)
_PLAIN_DRAFTING = "draft-simple"


@dataclass(frozen=True)
class Files:
    base: Path
    """The folder that paths are relative to."""
    models: Mapping[str, Model]
    """The drafts and projectors, by the names that they were given."""

    def placed(self, args: tuple[str, ...]) -> tuple[str, ...]:
        """The process runs in another folder and has no cache, so each file needs its whole path."""
        words: list[str] = []
        for flag, word in zip(("", *args), args, strict=False):
            flag = flag.replace("_", "-")
            if flag in _HUB_DRAFT and self.models:
                words[-1], flag, word = DRAFT[0], DRAFT[0], f"hf:{word}"
            words.append(word if word.startswith("-") else self._placed(flag, word))
        return tuple(words)

    def placed_env(self, env: Mapping[str, str | None]) -> dict[str, str | None]:
        named = (*DRAFT, *PROJECTOR, *_READ)
        return {name: self._placed(name, v) if v and name in named else v for name, v in env.items()}

    def _placed(self, setting: str, value: str) -> str:
        if setting in (*DRAFT, *PROJECTOR) and self.models:
            return str(self.models[value].path)
        if setting in _READ:
            return ",".join(_absolute(file, self.base) + scale for file, scale in _listed(setting, value))
        return _absolute(value, self.base)

    def drafting(self, settings: Settings, target: Target) -> tuple[str, ...]:
        """The flags without which llama-server would load the cell's draft model and never use it."""
        drafts = {value for name, value in given(settings) if name in DRAFT}
        headers = [model.header for model in self.models.values() if str(model.path) in drafts]
        if not headers or any(name in ("--spec-type", "LLAMA_ARG_SPEC_TYPE") for name, _ in given(settings)):
            return ()
        # llama.cpp recognises these two kinds by itself.
        known = any(
            header.architecture == "dflash" or any(".nextn." in tensor.name for tensor in header.tensors)
            for header in headers
            if header
        )
        return () if known or not _has_plain_drafting(target) else ("--spec-type", _PLAIN_DRAFTING)


@functools.lru_cache(maxsize=32)
def _has_plain_drafting(target: Target) -> bool:
    if target.recipe:
        return f'"{_PLAIN_DRAFTING}"'.encode() in (
            read_file(target.recipe.source, "common/speculative.cpp") or b""
        )
    option = options.table(target, "llama-server").get("--spec-type")
    return bool(option and _PLAIN_DRAFTING in (option.value or ""))


def given(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each variable with its value, and each flag with the word after it."""
    yield from ((name, value) for name, value in settings.env.items() if value is not None)
    yield from arguments.pairs(settings.args)


def locate(matrix: Matrix, base: Path) -> dict[str, Model]:
    """Checks the matrix's drafts and projectors, as far as that needs no download."""
    found = {}
    for setting, name in _companions(matrix):
        try:
            found[name] = model = catalog.locate(name, base)
        except InputError as error:
            raise InputError(f"{setting}: {error.message}", error.fix) from None
        if setting in PROJECTOR and names.on_hub(name, base) and not names.parse(name).file:
            raise InputError(
                f"{setting}: `{name}` names a model, and not its projector.",
                "Name the file, as in hf:OWNER/REPO/mmproj-F16.gguf.",
            )
        if model.header and (model.header.architecture == "clip") != (setting in PROJECTOR):
            what = "is no projector" if setting in PROJECTOR else "is a projector, and not a draft model"
            raise InputError(
                f"{setting}: {name} {what}.", "A projector's file is usually named mmproj-*.gguf."
            )
    return found


def _companions(matrix: Matrix) -> Iterable[tuple[str, str]]:
    pairs = [pair for args in matrix.every_args for pair in arguments.pairs(args)]
    pairs += [(name, value) for name, values in matrix.env.items() for value in values if value]
    return dict.fromkeys(
        (setting, f"hf:{value}" if setting in _HUB_DRAFT else value)
        for setting, value in pairs
        if setting in (*DRAFT, *PROJECTOR, *_HUB_DRAFT) and not value.startswith("-")
    )


def read_by(settings: Settings) -> list[tuple[str, str]]:
    """The other files of a planned cell, each after the flag or variable that names it."""
    return [
        (setting, file)
        for setting, value in given(settings)
        if setting in _READ
        for file, _ in _listed(setting, value)
    ]


def fingerprints(everything: Iterable[Settings], models: Iterable[Model]) -> dict[str, str]:
    """By path, so that a run is not resumed with another draft or adapter."""
    paths = {Path(file) for settings in everything for _, file in read_by(settings)}
    paths |= {model.path for model in models}
    return {str(path): fingerprint(path) for path in sorted(paths) if path.is_absolute() and path.is_file()}


def _listed(setting: str, value: str) -> list[tuple[str, str]]:
    """Adapters come as `a.gguf,b.gguf`, or as `a.gguf:0.5,b.gguf:2`. Gives each file and what follows it."""
    if not setting.startswith(("--lora", "--control-vector")):
        return [(value, "")]
    items = (re.fullmatch(r"(.*?)(:[-+\d.e]+)?", item, re.DOTALL) for item in value.split(","))
    return [(item[1], item[2] or "") for item in items if item]


def _absolute(word: str, base: Path) -> str:
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # such as a prompt too long to be a name
        path = base / Path(word).expanduser()
        if ("/" in word or not word.replace(".", "").isdecimal()) and path.is_file():
            return str(path.resolve())
    return word
