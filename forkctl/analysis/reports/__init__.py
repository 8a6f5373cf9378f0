"""One module for each report format. Each defines `render(summary) -> str`."""

import importlib
import pkgutil

from forkctl.analysis.summary import Summary
from forkctl.errors import InputError, suggest


def formats() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def render(summary: Summary, format: str) -> str:
    if format not in formats():
        raise InputError(f"There is no report format `{format}`.", suggest(format, formats()))
    text: str = importlib.import_module(f"{__name__}.{format.replace('-', '_')}").render(summary)
    return text
