"""What the user has told llama-server: in flags, in variables, or in llama.cpp's config.ini."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from forkctl.builds.launch import user_settings
from forkctl.measure import arguments, environment

HOST = ("--host", "LLAMA_ARG_HOST")
PORT = ("--port", "LLAMA_ARG_PORT")
KEY = ("--api-key", "--api-key-file", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")
REPOSITORY = ("-hf", "-hfr", "--hf-repo", "LLAMA_ARG_HF_REPO")
HUB_FILE = ("-hff", "--hf-file", "LLAMA_ARG_HF_FILE")
HUB_TOKEN = ("-hft", "--hf-token")
ALIAS = ("-a", "--alias", "LLAMA_ARG_ALIAS")
PROJECTOR = ("-mm", "--mmproj", "LLAMA_ARG_MMPROJ")
ANY_PROJECTOR = (
    *(*PROJECTOR, "-mmu", "--mmproj-url", "LLAMA_ARG_MMPROJ_URL"),
    *("--no-mmproj", "--no-mmproj-auto", "LLAMA_ARG_MMPROJ_AUTO", "LLAMA_ARG_NO_MMPROJ_AUTO"),
)
DRAFT_MODEL = ("-md", "--model-draft", "--spec-draft-model", "LLAMA_ARG_SPEC_DRAFT_MODEL")
DRAFT_REPOSITORY = ("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf", "LLAMA_ARG_SPEC_DRAFT_HF_REPO")
DRAFTS = ("--spec-type", "--spec-default", "LLAMA_ARG_SPEC_TYPE", *DRAFT_MODEL, *DRAFT_REPOSITORY)
SLOTS = ("-np", "--parallel", "LLAMA_ARG_N_PARALLEL")
THREADS = (*arguments.THREADS, "LLAMA_ARG_THREADS")
GPU_LAYERS = (*arguments.GPU_LAYERS, "LLAMA_ARG_N_GPU_LAYERS")
PLACED_TENSORS = (
    *("-cmoe", "--cpu-moe", "LLAMA_ARG_CPU_MOE", "-ncmoe", "--n-cpu-moe", "LLAMA_ARG_N_CPU_MOE"),
    *("-ot", "--override-tensor", "LLAMA_ARG_OVERRIDE_TENSOR"),
)
DEVICE = ("-dev", "--device", "LLAMA_ARG_DEVICE")
CACHE_TYPES = (
    *(*arguments.KV_TYPES, "LLAMA_ARG_CACHE_TYPE_K", "LLAMA_ARG_CACHE_TYPE_V"),
    *(*arguments.DRAFT_KV_TYPES, "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K", "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V"),
)


class Given:
    def __init__(self, flags: Sequence[str]) -> None:
        """In the order in which llama.cpp reads them, so the last wins."""
        self.pairs = [
            pair for file in (environment.SYSTEM_CONFIG, user_settings()) for pair in _defaults(file)
        ]
        self.pairs += [(name, value) for name, value in os.environ.items() if name.isupper()]
        self.pairs += [(flag.lstrip("-"), value) for flag, value in arguments.pairs([*flags, ""])]

    def values(self, names: Sequence[str]) -> list[str]:
        """`names` are the spellings of a flag, and its variable."""
        bare = {name.lstrip("-") for name in names}
        return [value for name, value in self.pairs if name in bare]

    def has(self, names: Sequence[str]) -> bool:
        return bool(self.values(names))

    def last(self, names: Sequence[str], default: str = "") -> str:
        return [default, *self.values(names)][-1]


def _defaults(file: Path) -> list[tuple[str, str]]:
    """Other sections are presets, which apply only when they are asked for."""
    with contextlib.suppress(OSError):
        first, *rest = re.split(r"(?m)^\s*\[(.*)\]", file.read_text(errors="replace"))
        sections = [
            text for name, text in zip(rest[::2], rest[1::2], strict=True) if name in ("*", "default")
        ]
        return re.findall(
            r"(?m)^\s*([\w.-]+)[ \t]*=[ \t]*(.*?)\s*(?:[;#].*)?$", "\n".join([first, *sections])
        )
    return []
