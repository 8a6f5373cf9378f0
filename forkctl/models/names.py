"""The spellings of a model on Hugging Face: ours, llama.cpp's, the Hub's own, and the address of a page."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from forkctl.errors import InputError
from forkctl.models.header import split_files

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
"""llama.cpp's, in its order."""

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_TAG = r":(?P<tag>[\w.-]+)"
_SHORT = re.compile(rf"{_REPOSITORY}(?:@(?P<revision>[\w.%-]+))?(?:{_TAG}|/(?P<file>.+\.gguf)|/)?")
_PAGE = re.compile(
    rf"/{_REPOSITORY}(?:{_TAG}|/(?:blob|resolve|tree)/(?P<revision>(?:refs/pr/)?[\w.%-]+)"
    r"(?:/(?P<file>.+\.gguf)|/(?P<folder>.+?))?)?/?"
)
_SITE = re.compile(r"(https?://)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_HEADS = "mtp|dflash|eagle3|dspark"
_NO_MODEL = re.compile(
    rf"(?:{_HEADS})-[^/]*$"  # llama.cpp's own rule
    rf"|(?i:(?:imatrix|mmproj)[^/]*$|(?:^|/)(?:{_HEADS})-[^/]*$|(?:^|/)(?:{_HEADS}|drafts?)/)"
)
_DRAFT = re.compile(rf"[-_.](?:{_HEADS})(?=\.gguf$)", re.IGNORECASE)
_FORMS = "Write OWNER/REPO[:QUANT], hf:OWNER/REPO/FILE.gguf, or the address of either on Hugging Face."


@dataclass(frozen=True)
class HubName:
    repository: str
    file: str | None = None
    tag: str | None = None
    """A quantisation, such as Q4_K_M."""
    revision: str = "main"
    folder: str = ""
    """Only the files in this folder of the repository are meant."""
    prefers_safetensors: bool = False
    """For a repository that has GGUF files too."""

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        inside = f"/{self.file or self.folder}" if self.file or self.folder else ""
        return f"hf:{self.repository}{revision}{inside}{f':{self.tag}' if self.tag else ''}"

    def choose(self, files: Iterable[str], complete: bool = True) -> str | None:
        """The GGUF that llama.cpp's -hf would take. Of an incomplete list, only a first choice counts."""
        if self.file:
            return self.file
        models = [file for file in models_in(files) if PurePosixPath(file).is_relative_to(self.folder)]
        for tag in [self.tag] if self.tag else DEFAULT_TAGS if complete else DEFAULT_TAGS[:1]:
            for file in models:
                if re.search(rf"(?<![^-./]){re.escape(tag)}[.-]", file, re.IGNORECASE):
                    return file
        return models[0] if models and complete and not self.tag else None


def models_in(files: Iterable[str]) -> list[str]:
    """The first part of each GGUF that is a model, and not a projector, a draft head or a calibration."""
    paths = [Path(file) for file in files if file.endswith(".gguf")]
    kept = [
        path for path in paths if not _NO_MODEL.search(path.as_posix()) and split_files(path)[:1] == [path]
    ]
    # NAME-MTP.gguf is a head if NAME.gguf is there too, and otherwise a model that has one.
    plain = {path.name for path in kept}
    return sorted(
        path.as_posix() for path in kept if not plain.intersection({_DRAFT.sub("", path.name)} - {path.name})
    )


def projector_among(files: Iterable[str], model: str) -> str | None:
    """In the model's folder or one above it, the nearest first. F16 runs well on every card."""
    folder = PurePosixPath(model).parent
    paths = [PurePosixPath(file) for file in files if re.search(r"(?i)mmproj[^/]*\.gguf$", file)]
    near = [path for path in sorted(paths) if folder.is_relative_to(path.parent)]
    best = min(near, key=lambda p: (-len(p.parts), not re.search(r"(?i)(?<!b)f16", p.name)), default=None)
    return str(best) if best else None


def on_hub(name: str, base: Path = Path()) -> bool:
    """A bare OWNER/REPO could be a path too. It is one if it ends in .gguf, or if its folder exists."""
    if name.startswith(("hf:", "http://", "https://")) or _SITE.match(name):
        return True
    match = _SHORT.fullmatch(name)
    if not match or name.endswith(".gguf"):
        return False
    return not (base / (name if match["tag"] else name.partition("/")[0])).exists()


def parse(name: str) -> HubName:
    site = _SITE.match(name)
    if site:
        address = urlsplit(f"//host/{name[site.end() :]}")
        match = _PAGE.fullmatch(address.path)
    else:
        match = _SHORT.fullmatch(re.sub(r"^hf:(//(models/)?)?", "", name))
    parts = {key: value for key, value in match.groupdict().items() if value} if match else {}
    parts |= {key: unquote(value) for key, value in parts.items() if site or key == "revision"}
    if site and (shown := parse_qs(address.query).get("show_file_info")):  # the page's list of quantisations
        parts["file"] = shown[0]
    tag = parts.pop("tag", "latest")
    if tag.endswith(".gguf"):
        parts["file"] = tag
    elif tag != "latest":
        parts["tag"] = tag
    steps = {step for value in parts.values() for step in value.split("/")}
    if not match or steps & {"", ".", ".."} or not all(map(str.isprintable, steps)):
        raise InputError(f"`{name}` is not a model on Hugging Face.", _FORMS)
    return HubName(**parts, prefers_safetensors=name == f"hf:{parts['repository']}")
