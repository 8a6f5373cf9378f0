"""One page that needs no network and runs no script."""

import base64
from importlib import resources

import jinja2

from forkctl.report import private
from forkctl.report.document import TO_TYPE, Block
from forkctl.text import printable


def write(title: str, blocks: list[Block]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "printable": printable,
        "pieces": lambda text: TO_TYPE.split(printable(text)),
        "base64": lambda text: base64.b64encode(text.encode()).decode(),
    }
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    shown = [(type(block).__name__, private.in_block(block)) for block in blocks]
    return template.render(title=private.in_text(title), blocks=shown) + "\n"
