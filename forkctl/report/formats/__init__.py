"""One module for each report format. Each defines `render(summary) -> str`."""

import importlib
import pkgutil

from forkctl.errors import InputError, suggest
from forkctl.stats.summary import Summary


def names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def render(summary: Summary, format: str) -> str:
    if format not in names():
        raise InputError(f"There is no report format `{format}`.", suggest(format, names()))
    text: str = importlib.import_module(f"{__name__}.{format.replace('-', '_')}").render(summary)
    return text
