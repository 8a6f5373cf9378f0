"""Fetches an archive of programs by its address, once."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from forkctl import progress, storage
from forkctl.builds import archive
from forkctl.errors import ForkctlError, InputError

_AGAIN = "Check the address and the network, and try again."


def is_address(name: str) -> bool:
    return bool(re.match(r"https?://[^#]*$", name)) and urlsplit(name).path.endswith(archive.SUFFIXES)


def archive_at(address: str) -> Path:
    """The folder in the cache that holds its contents."""
    name = Path(unquote(urlsplit(address).path)).name

    def fill(folder: Path) -> None:
        _fetch(address, folder / name)
        archive.unpack_checked(folder / name, folder)
        (folder / name).unlink()

    return storage.made_once(storage.cache_dir() / "archives" / storage.digest(address), name, fill)


def _fetch(address: str, file: Path) -> None:
    import httpx

    def require_https(request: httpx.Request) -> None:
        if request.url.scheme != "https" and request.url.host not in ("localhost", "127.0.0.1", "::1"):
            raise InputError(
                f"{file.name} would come without HTTPS, so anyone on the way could replace its programs.",
                "Give an https:// address, or download it yourself and check it with `forkctl verify --key`.",
            )

    try:
        with (
            httpx.Client(
                follow_redirects=True, timeout=60, event_hooks={"request": [require_https]}
            ) as client,
            client.stream("GET", address, headers={"Accept-Encoding": "identity"}) as response,
            progress.task(f"Fetching {file.name}") as update,
            file.open("wb") as stream,
        ):
            if not response.is_success:
                raise ForkctlError(f"Cannot fetch {file.name}: HTTP {response.status_code}.", _AGAIN)
            for chunk in response.iter_raw():
                stream.write(chunk)
                if size := int(response.headers.get("Content-Length", 0)):
                    update(stream.tell() / 1e6, size / 1e6, "MB")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ForkctlError(f"Cannot fetch {file.name}: {error}", _AGAIN) from None
