"""Shows text that came from a user, a file or a child without letting it steer a terminal."""

import re

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """One line, with control characters spelt out, so that no text steers a terminal or breaks a table."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Like `printable`, for a message that has lines and indentation of its own."""
    return "\n".join(printable(line.expandtabs()) for line in re.split(r"\r?\n", text))
