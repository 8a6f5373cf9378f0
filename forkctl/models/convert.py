"""Turns safetensors into a GGUF, through upstream's own converter."""

import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.errors import CommandError, ForkctlError, InputError, install_extra
from forkctl.fork import Fork
from forkctl.series.source import materialize, source_tree

_INPUT = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")


def input_among(files: Iterable[str]) -> list[str]:
    """What the converter reads of a repository; nothing if it has no weights to convert."""
    wanted = [file for file in files if "/" not in file and file.endswith(_INPUT)]
    return wanted if any(file.endswith(".safetensors") for file in wanted) else []


def require(fork: Fork | None) -> Fork:
    """Refuses a conversion that cannot work, before its input is downloaded."""
    if missing := [
        name for name in ("torch", "transformers", "sentencepiece") if not importlib.util.find_spec(name)
    ]:
        raise InputError(
            f"Converting safetensors needs {', '.join(missing)}.",
            f"Install forkctl's `convert` extra: {install_extra('convert')}",
        )
    if fork is None:
        raise InputError("Converting a model needs a fork, for its llama.cpp.", "Run `forkctl init` first.")
    return fork


def convert(label: str, path: Path, fork: Fork) -> None:
    """The input lies beside `path`."""
    source = storage.cache_dir() / "work" / "converter"
    partial = path.with_name(f".{path.name}.partial")
    with storage.locked(source, "the converter"), progress.task(f"Converting {label}"):
        materialize(source_tree(fork, ()), source / "src")
        command = [sys.executable, str(source / "src/convert_hf_to_gguf.py"), str(path.parent)]
        try:
            process.run(
                [*command, "--outtype", "q8_0", "--outfile", partial],
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
            )
            partial.replace(path)
        except CommandError as error:
            cause = next(reversed(error.output.strip().splitlines()), "no message")
            raise ForkctlError(
                f"Upstream's converter cannot convert {label}: {cause}",
                "Use a GGUF of this model, or install the versions in llama.cpp/requirements/.",
            ) from None
        finally:
            partial.unlink(missing_ok=True)
