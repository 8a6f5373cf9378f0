"""Finds a model of Hugging Face on this machine, in our cache or the Hub's, and fetches it if it is in neither."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from forkctl import progress, storage
from forkctl.errors import ForkctlError, InputError
from forkctl.fork import Fork
from forkctl.models import convert, names
from forkctl.models.header import read_header, split_files
from forkctl.models.names import HubName

_LISTING = ".files"  # the repository's, as last seen, so that a name means the same file without the network
_MOST_SUGGESTIONS = 30


def find(model: HubName) -> Path | None:
    """The first part of the model, if all of it is here. This never uses the network."""
    files = _listed(model)
    if _converts(model, files) and _converted(model).exists():
        return _converted(model)
    for place in (_folder(model), *_snapshots(model.repository, model.revision)):
        file = model.choose(files) or model.choose(_present(place), complete=False)
        if file and not (files and _converts(model, files)):
            parts = split_files(place / file)
            if all(map(Path.exists, parts)):
                return parts[0]
    return None


def expected_path(model: HubName) -> Path:
    """For showing a command before the model is fetched. Only the Hub can tell which file has a tag."""
    if model.prefers_safetensors:
        return _converted(model)
    return split_files(_folder(model) / (model.file or f"{model.tag or names.DEFAULT_TAGS[0]}.gguf"))[0]


def obtain(model: HubName, fork: Fork | None) -> Path:
    with storage.locked(_folder(model), f"hf:{model.repository}"):
        if found := find(model):
            return found
        commit, files = _list(model)
        if found := find(model):  # with the listing, a second choice that is here counts too
            return found
        if _converts(model, files) and (wanted := convert.input_among(files)):
            fork = convert.require(fork)
            _gather(model, commit, wanted)
            convert.convert(str(model), _converted(model), fork)
            return _converted(model)
        parts = split_files(Path(model.choose(files) or _refuse(model, files)))
        with progress.task(f"Fetching {parts[0].name} of hf:{model.repository}"):
            for part in parts:
                _download(model, commit, part.as_posix())
        return _whole(model, _folder(model) / parts[0])


def projector(model: HubName, path: Path, fetch: bool = True) -> Path | None:
    """The one that goes with the model at `path`. Only one that the Hub has listed before needs the network."""
    places = [_folder(model), *_snapshots(model.repository, model.revision)]
    place = next((place for place in places if path.is_relative_to(place)), None)
    if place is None or path == _converted(model):
        return None
    name = path.relative_to(place).as_posix()
    for place in places:
        if file := names.projector_among(_present(place), name):
            return place / file
    if not (file := names.projector_among(_listed(model), name)):
        return None
    if fetch:
        with storage.locked(_folder(model), f"hf:{model.repository}"), progress.task(f"Fetching {file}"):
            _download(model, model.revision, file)
            _whole(model, _folder(model) / file)
    return _folder(model) / file


def _whole(model: HubName, path: Path) -> Path:
    """A file that arrived damaged is deleted, or it would pass for the model from then on."""
    try:
        read_header(path)
    except InputError as error:
        for part in split_files(path):
            part.unlink(missing_ok=True)
        raise ForkctlError(
            f"The download of {model} is no use, and was deleted: {error.message}",
            "Try again. If it fails again, the file on the Hub is damaged: name another quantisation.",
        ) from None
    return path


def _listed(model: HubName) -> list[str]:
    listing = _folder(model) / _LISTING
    return listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []


def _present(place: Path) -> list[str]:
    return [file.relative_to(place).as_posix() for file in place.rglob("*.gguf") if file.exists()]


def _converts(model: HubName, files: list[str]) -> bool:
    """With no listing, whether it may."""
    if model.file or model.tag or model.folder:
        return False
    convertible = not files or bool(convert.input_among(files))
    return convertible and (model.prefers_safetensors or not model.choose(files))


def _folder(model: HubName) -> Path:
    revision = "" if model.revision == "main" else f"@{quote(model.revision, safe='')}"
    return storage.cache_dir() / "models" / f"hf--{model.repository.replace('/', '--')}{revision}"


def _converted(model: HubName) -> Path:
    return _folder(model) / f"{model.repository.partition('/')[2]}-converted.gguf"


def _snapshots(repository: str, revision: str) -> Iterator[Path]:
    """Where the Hub's clients and llama.cpp's -hf keep that revision's files."""
    from huggingface_hub import constants

    for cache in filter(None, (os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE)):
        root = Path(cache).absolute() / f"models--{repository.replace('/', '--')}"
        ref = root / "refs" / revision
        yield root / "snapshots" / (ref.read_text(errors="replace").strip() if ref.is_file() else revision)


def _list(model: HubName) -> tuple[str, list[str]]:
    """The commit of the revision, and its files."""
    import huggingface_hub

    with _failures_of(model):
        info = huggingface_hub.model_info(model.repository, revision=model.revision)
    files = [sibling.rfilename for sibling in info.siblings or ()]
    _folder(model).mkdir(exist_ok=True)
    storage.write_atomically(_folder(model) / _LISTING, "\n".join(files))
    return info.sha or model.revision, files


def _gather(model: HubName, commit: str, files: list[str]) -> None:
    """Puts the files into our folder: as links where the Hub's cache has them from the same commit."""
    with progress.task(f"Fetching {model}"):
        for file in files:
            own = _folder(model) / file
            if own.is_symlink():
                own.unlink()
            cached = [place / file for place in _snapshots(model.repository, commit)]
            if source := next(filter(Path.exists, cached), None):
                own.unlink(missing_ok=True)
                own.symlink_to(source)
            else:
                _download(model, commit, file)


def _download(model: HubName, commit: str, file: str) -> None:
    import huggingface_hub

    with _failures_of(model):
        huggingface_hub.hf_hub_download(model.repository, file, revision=commit, local_dir=_folder(model))


def _refuse(model: HubName, files: list[str]) -> NoReturn:
    if ggufs := names.models_in(files):
        raise InputError(
            f"No file matches {model}. The repository has {', '.join(ggufs[:_MOST_SUGGESTIONS])}.",
            f"Name one of them, as in hf:{model.repository}/{ggufs[0]}.",
        )
    if convert.input_among(files):
        raise InputError(
            f"hf:{model.repository} has safetensors, and no GGUF to choose from.",
            f"Write hf:{model.repository} to convert them to Q8_0, or name a repository of GGUF files.",
        )
    raise InputError(
        f"hf:{model.repository} has no GGUF, and no safetensors to convert.", "Choose another model."
    )


@contextlib.contextmanager
def _failures_of(model: HubName) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client passes on those of whichever HTTP library it uses
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ForkctlError(
            f"Cannot fetch {model}: {cause}",
            "Check the name and the network, and try again. A gated or private model needs HF_TOKEN.",
        ) from None
