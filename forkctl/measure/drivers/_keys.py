"""Decides which running server gets which key. None gets a key that may be another's."""

import ipaddress
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import httpx

from forkctl.errors import InputError

VARIABLE = "FORKCTL_API_KEY"


class Demand(NamedTuple):
    """How a server answers without a key."""

    wants_key: bool
    is_llama: bool


def root(url: str) -> str:
    """What the ways of writing one server's URL have in common."""
    return re.sub(r"(/v1)?(/chat/completions|/models)?$", "", str(httpx.URL(url)).rstrip("/"), count=1)


def choose(url: str, urls: Sequence[str], ask: Callable[[str], Demand]) -> str:
    """The key for one of a run's servers, or an empty one. `ask` tries a server without a key."""
    own = _read(VARIABLE)
    named = _by_url(own)
    # A gateway may have several servers below one address.
    if above := [each for each in named if f"{url}/".startswith(f"{each}/")]:
        return named[max(above, key=len)]
    bare = "" if named else own
    if bare and set(urls) == {url}:
        return bare
    if _is_openais(url):
        return _read("OPENAI_API_KEY")
    # This is llama-server's own list of all the keys that it accepts, so it is for the one on this machine.
    local = _read("LLAMA_API_KEY").split(",")[0].strip().strip('"') if _is_here(url) else ""
    if not (bare or local):
        return ""
    demand = ask(url)
    if not demand.wants_key or not (bare or demand.is_llama):
        return ""
    others = (each for each in urls if each != url and not _is_openais(each))
    if bare and (other := next((each for each in others if ask(each).wants_key), None)):
        raise InputError(
            f"{url} and {other} both want a key, and {VARIABLE} does not say whose it holds.",
            f"Write {VARIABLE}='{url}=KEY {other}=KEY'.",
        )
    return bare or local


def _read(name: str) -> str:
    key = " ".join(os.environ.get(name, "").split())
    if not re.fullmatch(r"[ -~]*", key):
        raise InputError(f"{name} holds a character that no key has.", "Set it again, to the key alone.")
    return key


def _by_url(text: str) -> dict[str, str]:
    if "://" not in text:
        return {}
    pairs = [pair.partition("=") for pair in re.split(r"[ ,;]+(?=https?://)", text)]
    try:
        if all(key and " " not in key and httpx.URL(url).host for url, _, key in pairs):
            return {root(url): key for url, _, key in pairs}
    except httpx.InvalidURL:
        pass
    raise InputError(
        f"{VARIABLE} cannot be read.", "Write one key, or `URL=KEY` for each server, with spaces between."
    )


def _is_openais(url: str) -> bool:
    """Whether OpenAI's own clients would send their key there."""
    base = (os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com").rstrip("/").removesuffix("/v1")
    return url == base and bool(os.environ.get("OPENAI_API_KEY", "").strip())


def _is_here(url: str) -> bool:
    host = httpx.URL(url).host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
