"""The entry point and the one error boundary."""

import errno
import importlib
import io
import os
import pkgutil
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from forkctl import __version__
from forkctl.cli import commands, systems
from forkctl.errors import ForkctlError
from forkctl.text import printable_lines


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return systems.for_this_system(command)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ForkctlError as error:
            _fail(error.message, error.fix, error.exit_status)
        except KeyboardInterrupt as interrupt:
            notes = getattr(interrupt, "__notes__", ())
            click.echo(printable_lines(" ".join(["Interrupted.", *notes])), err=True)
            sys.exit(130)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = ["Free some disk; `forkctl clean` shows what can go."] if full else []
            fix = " ".join([*advice, *getattr(error, "__notes__", ())])
            _fail(": ".join(str(p) for p in (error.filename, error.strerror or error) if p), fix, 1)


def _fail(message: str, fix: str | None, status: int) -> NoReturn:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {printable_lines(message)}", err=True)
    if fix:
        click.echo(f"{click.style('fix:', fg='cyan', bold=True)} {printable_lines(fix)}", err=True)
    sys.exit(status)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.option(
    "-C",
    "folder",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Work as if started in DIR.",
)
@click.option("-v", "--verbose", is_flag=True, help="Show every command that is run, and the build's output.")
@click.option(
    "--trust-refs",
    is_flag=True,
    envvar="FORKCTL_TRUST_REFS",
    show_envvar=True,
    help="Let the code of other refs than the pin use your files, variables and network.",
)
@click.version_option(__version__, prog_name="forkctl")
def cli(folder: Path | None, verbose: bool, trust_refs: bool) -> None:
    """Keep a llama.cpp fork as a patch series, build it, and measure what is really faster.

    \b
    Example:
      forkctl init my-fork && cd my-fork && forkctl run
    """
    from forkctl.cli import terminal

    if folder:
        os.chdir(folder)
    if trust_refs:
        os.environ["FORKCTL_TRUST_REFS"] = "1"
    terminal.install(verbose)


def main() -> None:
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):  # Windows has no SIGHUP
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup keeps working
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that cannot show a letter is no reason to fail
    cli(prog_name="forkctl")
