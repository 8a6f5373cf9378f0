"""The fork's switches: all that turn it into upstream, and the fewest that cure a fault."""

from collections.abc import Callable, Collection, Mapping, Sequence

from forkctl.declaration import Declared
from forkctl.measure import variables

_OFF = {"switch": "0", "count": "0", "cpus": "off", "pad": str(variables.UPSTREAM_PAD)}


def all_off(declared: Declared, read: Collection[str]) -> dict[str, str]:
    """Each variable that the program reads, and whose `values` have the one for off."""
    return {
        name: off
        for name, variable in declared.items()
        if name in read
        and (off := _OFF.get(variable.kind))
        and off in variable.values
        and off != variable.default
    }


def fewest(off: Mapping[str, str], cures: Callable[[dict[str, str]], bool]) -> dict[str, str]:
    """By halving. All of `off` together are a cure, since the fault is a difference from them."""
    tried: dict[frozenset[str], bool] = {frozenset(off): True}

    def works(names: Sequence[str]) -> bool:
        if frozenset(names) not in tried:
            tried[frozenset(names)] = cures({name: off[name] for name in names})
        return tried[frozenset(names)]

    def needed(given: list[str], pool: list[str]) -> list[str]:
        if len(pool) == 1:
            return pool
        first, second = pool[: len(pool) // 2], pool[len(pool) // 2 :]
        for half in (first, second):
            if works(given + half):
                return needed(given, half)
        of_first = needed(given + second, first)
        return of_first + needed(given + of_first, second)

    found = needed([], list(off))
    return {name: off[name] for name in found} if works(found) else dict(off)
