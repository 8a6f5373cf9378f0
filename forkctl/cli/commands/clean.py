import click

from forkctl.cli import options

_KINDS = ("old-builds", "builds", "workspaces", "ccache", "models", "downloads", "all", "served")


@click.command("clean", short_help="Show disk use, and free it.")
@click.argument("kinds", nargs=-1, metavar="[KIND]...", type=click.Choice(_KINDS))
@click.option("--dry-run", is_flag=True, help="List what would be removed.")
def command(kinds: tuple[str, ...], dry_run: bool) -> None:
    """Show what forkctl keeps on disk, and remove each KIND named.

    A KIND is old-builds, builds, workspaces, ccache, models, downloads or all. Everything removed can be made
    again. Results, the checkout and whatever another forkctl is making are left alone. So is whatever a
    llama-swap entry or a preset from `tune` needs, unless you name the KIND `served`.

    \b
    Examples:
      forkctl clean
      forkctl clean old-builds workspaces
    """
    from rich.filesize import decimal

    from forkctl.builds import disk

    items = disk.inventory(options.optional_fork())
    if not kinds:
        for kind, meaning in disk.KINDS.items():
            click.echo(
                f"{kind:11}{decimal(sum(item.size for item in items if item.kind == kind)):>10}  {meaning}"
            )
        click.echo("\nNothing was removed. To free some: forkctl clean KIND...")
        return
    wanted = {*kinds, *(disk.KINDS.keys() - {"served"} if "all" in kinds else ())}
    if "builds" in kinds:
        wanted.add("old-builds")
    freed = 0
    for item in (item for item in items if item.kind in wanted):
        if dry_run or disk.remove(item):
            freed += item.size
            click.echo(f"{decimal(item.size):>10}  {item.path}")
        else:
            click.echo(f"Kept {item.path}: another forkctl is using it.", err=True)
    click.echo(f"{'Would free' if dry_run else 'Freed'} {decimal(freed)}.")
