"""Keeps keys and private prompts out of what a run stores."""

import os
import re
from collections.abc import Iterator

from forkctl.errors import InputError

_NAME = re.compile(
    r"(^|[_.-])(TOKEN|(API|ACCESS|SECRET)?KEYS?|SECRET|PASS(WORD|WD)|CREDENTIALS?|AUTH(ORIZATION)?|COOKIE)$",
    re.IGNORECASE,
)
_NO_SECRETS = re.compile(r"(bos|eos|eot|pad|unk|sep|start|end|stop)_token|prompt_cache_key")
_VALUES = {
    "an address with a password": re.compile(r"://[^/\s@:]*:[^/\s]+@|https?://[^/\s@]+@", re.IGNORECASE),
    "an address with a key": re.compile(r"://\S*[?&#][\w-]*(key|token|secret|password|sig)=", re.IGNORECASE),
    "a bearer token": re.compile(r"\bBearer +[\w.~+/-]{8}"),
}
_IN_JSON = re.compile(r'"([\w.-]+)"\s*:\s*"')
_SHORTEST_KEY = 12  # shorter ones, such as `ollama`, are placeholders and ordinary words
_SHORTEST_QUOTE = 16
# The lines of llama-server that hold only figures, and those that tell why it stopped.
_HARMLESS = re.compile(
    r"([\d.]+ [A-Z] )?((slot|srv) +[\w()]+: (id +\d+ \| task +-?\d+ \|)?)? *"
    r"((prompt eval|eval|total) time =|draft acceptance|stop processing|forcing full prompt"
    r"|(created|restored|erased invalidated|erasing old) context checkpoint|selected slot|failed to find"
    r"|\S+:\d+: (GGML_ASSERT|fatal error|CUDA error)|CUDA error|ggml_\w+: |this lean CUDA build"
    r"|what\(\): +std::bad_alloc)"
)


def looks_secret(name: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return bool(_NAME.search(spaced)) and not _NO_SECRETS.fullmatch(name)


def refuse_keys(stored: object, where: str) -> None:
    """`stored` is made of texts, lists and mappings. The refusal does not show the key."""
    own = {
        key: name
        for name, value in os.environ.items()
        if looks_secret(name) and not value.startswith("/")
        for key in (part.rpartition("=")[2] or part for part in re.split(r"[,\s]+", value))
        if len(key) >= _SHORTEST_KEY
    }
    for name, text in _texts(stored, ""):
        found = [what for what, pattern in _VALUES.items() if pattern.search(text)]
        found += [f"the value of {variable}" for key, variable in own.items() if key in text]
        found += [f"the secret `{key}`" for key in (name, *_IN_JSON.findall(text)) if looks_secret(key)]
        if name.lower().endswith("_proxy") and "@" in text:
            found.append("a proxy's password")
        if found:
            raise InputError(
                f"{where} holds {found[0]}, and it is stored with the results.",
                "Remove it. The key of a running server belongs in FORKCTL_API_KEY.",
            )


def _texts(value: object, name: str) -> Iterator[tuple[str, str]]:
    """Each with the name that it is the value of."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts(inner, str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, name)


def without_key(key: str, message: str) -> str:
    """A server may quote the key, and a message may be cut in the middle of it."""
    if not key:
        return message
    starts = "|".join(re.escape(key[:size]) for size in range(len(key), min(len(key), 6) - 1, -1))
    return re.sub(starts, "[key]", message)


def without_quotes(request: object, message: str) -> str:
    """A server's error may quote the request."""
    hidden: set[int] = set()
    for text in {
        text for name, text in _texts(request, "") if name not in ("role", "type") and len(text) > 3
    }:
        width = min(len(text), _SHORTEST_QUOTE)
        for start in range(len(message) - width + 1):
            if message[start : start + width] in text:
                hidden.update(range(start, start + width))
    return re.sub("\0+", "[prompt]", "".join("\0" if i in hidden else c for i, c in enumerate(message)))


def harmless_lines(log: str) -> str:
    """Of what a server wrote while it had private prompts, which an error or a high verbosity would show."""
    return "".join(line for line in log.splitlines(keepends=True) if _HARMLESS.match(line))
