"""One module for each report format. Each defines `render(page) -> str`."""

import importlib
import pkgutil

from forkctl.errors import InputError, suggest
from forkctl.report.page import Page


def names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def render(page: Page, format: str) -> str:
    if format not in names():
        raise InputError(f"There is no report format `{format}`.", suggest(format, names()))
    text: str = importlib.import_module(f"{__name__}.{format.replace('-', '_')}").render(page)
    return text
