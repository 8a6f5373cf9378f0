"""Models from Hugging Face: a GGUF as it is, or safetensors through upstream's own converter."""

import importlib.util
import os
import re
import sys
from pathlib import Path

from forkctl import process, progress, storage
from forkctl.errors import CommandError, ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.models.header import split_files
from forkctl.series.source import materialize, source_tree

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?")
_CONVERTER_INPUT = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def parse(name: str) -> tuple[str, str | None]:
    """The repository and the file in `OWNER/REPO[/FILE]`."""
    match = _NAME.fullmatch(name)
    if not match or ".." in name.split("/"):
        raise InputError(f"`hf:{name}` is not a model.", "Write hf:OWNER/REPO or hf:OWNER/REPO/FILE.gguf.")
    return match[1], match[2]


def path_of(name: str) -> Path:
    repository, file = parse(name)
    path = _folder(repository) / (file or f"{repository.partition('/')[2]}-converted.gguf")
    return split_files(path)[0]


def fetch(name: str, fork: Fork | None) -> Path:
    repository, file = parse(name)
    path = path_of(name)
    with storage.locked(_folder(repository), f"hf:{repository}"):
        if not all(part.exists() for part in split_files(path)):
            with progress.task(f"Fetching hf:{name}"):
                _download(repository, file)
            if file is None:
                _convert(repository, path, fork)
    return path


def _folder(repository: str) -> Path:
    return storage.cache_dir() / "models" / f"hf--{repository.replace('/', '--')}"


def _download(repository: str, file: str | None) -> None:
    import huggingface_hub as hub

    folder = _folder(repository)
    try:
        if file:
            for part in split_files(Path(file)):
                hub.hf_hub_download(repository, str(part), local_dir=folder)
            return
        files = hub.list_repo_files(repository)
        if not any(name.endswith(".safetensors") for name in files):
            ggufs = [name for name in files if name.endswith(".gguf")]
            raise InputError(
                f"hf:{repository} has no safetensors to convert.",
                f"Name one of its files, such as hf:{repository}/{ggufs[0]}."
                if ggufs
                else "Choose another model.",
            )
        _require_converter()
        hub.snapshot_download(
            repository, local_dir=folder, allow_patterns=_CONVERTER_INPUT, ignore_patterns="*/*"
        )
    except ForkctlError:
        raise
    except Exception as error:  # the hub's client passes on those of whichever HTTP library it uses
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ForkctlError(
            f"Cannot fetch hf:{repository}{f'/{file}' if file else ''}: {cause}",
            "Check the name and the network. A gated or private model needs HF_TOKEN.",
        ) from None


def _require_converter() -> None:
    if missing := [
        name for name in ("torch", "transformers", "sentencepiece") if not importlib.util.find_spec(name)
    ]:
        raise InputError(
            f"Converting safetensors needs {', '.join(missing)}.",
            "Install forkctl's `convert` extra: pip install '.[convert]' in its folder.",
        )


def _convert(repository: str, path: Path, fork: Fork | None) -> None:
    if fork is None:
        raise InputError("Converting a model needs a fork, for its llama.cpp.", "Run `forkctl init` first.")
    source = storage.cache_dir() / "work" / "converter"
    partial = path.with_name(f".{path.name}.partial")
    with storage.locked(source, "the converter"), progress.task(f"Converting hf:{repository}"):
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
                f"Upstream's converter cannot convert hf:{repository}: {cause}",
                "Use a GGUF of this model, or install the versions in llama.cpp/requirements/.",
            ) from None
        finally:
            partial.unlink(missing_ok=True)
