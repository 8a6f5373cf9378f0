"""Plain text for a terminal of 100 columns."""

import io
import re
import textwrap

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from forkctl.report import private
from forkctl.report.document import Block, Bullets, Command, Heading, Lead, Listing, Paragraph, Table
from forkctl.text import printable

WIDTH = 100
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+""")


def write(blocks: list[Block]) -> str:
    console = Console(file=io.StringIO(), width=WIDTH, height=25, color_system=None, legacy_windows=False)
    parts = [part for block in blocks if (part := _block(private.in_block(block), console))]
    return "".join(line.rstrip() + "\n" for line in "\n\n".join(parts).split("\n"))


def _block(block: Block, console: Console) -> str:
    match block:
        case Heading(text):
            lines = _wrap(text, console)
            return "\n".join([*lines, "=" * max(map(cell_len, lines))])
        case Paragraph(text) | Lead(text):
            return "\n".join(_wrap(text, console))
        case Bullets(items):
            return "\n".join("- " + "\n  ".join(_wrap(item, console, WIDTH - 2)) for item in items)
        case Table():
            return _table(block, console)
        case Command(text):
            return _command(printable(text))
        case Listing(text):
            return textwrap.indent(text.rstrip(), "    ")
    return ""


def _wrap(text: str, console: Console, width: int = WIDTH) -> list[str]:
    return [line.plain.rstrip() for line in Text(printable(text)).wrap(console, width, overflow="fold")]


def _table(block: Table, console: Console) -> str:
    table = RichTable(
        box=box.SIMPLE_HEAD, safe_box=True, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    lines = zip(block.header, block.units, strict=True) if block.units else zip(block.header, strict=True)
    name, *others = (Text("\n".join(map(printable, title))) for title in lines)
    table.add_column(name, overflow="fold")
    for title in others:
        table.add_column(title, justify="right", no_wrap=True)
    if block.ends_in_prose:
        last = table.columns[-1]
        last.justify, last.no_wrap, last.overflow = "left", False, "fold"
    for first, *rest in block.titled_rows:
        table.add_row(Text(printable(first)), *(Text(printable(value)) for value in rest))
    with console.capture() as captured:
        console.print(table)
    return captured.get().rstrip()


def _command(command: str) -> str:
    """Folds it with backslashes, so that it can still be pasted."""
    lines = ["   "]
    for found in _SHELL_WORD.finditer(command):
        if (word := found[0]).startswith("#"):  # a backslash does not continue a comment
            comment = textwrap.wrap(command[found.start() + 1 :].strip(), WIDTH - 6, break_on_hyphens=False)
            return "\n".join([*(f"    # {line}" for line in comment), *filter(str.strip, lines)])
        if lines[-1].strip() and cell_len(f"{lines[-1]} {word}") > WIDTH - 2:
            lines[-1] += " \\"
            lines.append("     ")
        lines[-1] += " "
        quote = ""
        for character in re.findall(r'"\$HOME"|\$\{HOME\}|.', word):
            if cell_len(lines[-1] + character) > WIDTH - 2:
                lines[-1] += quote + "\\"
                lines.append(quote)
            lines[-1] += character
            if character in ("'", '"') and quote in ("", character):
                quote = "" if quote else character
    return "\n".join(lines)
