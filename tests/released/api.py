"""Lists the public names of forkctl with their parameters. Run at a release, it prints that release's api.json."""

import importlib
import inspect
import json
import pkgutil
import typing

import forkctl


def parameters(thing):
    """Such as `a b= *rest :only=`, where `=` marks a default and `:` a keyword-only parameter."""
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return None
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": ":"}
    return " ".join(
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else "=")
        for p in signature.parameters.values()
    )


def names_of(module):
    for name, thing in vars(module).items():
        if name.startswith("_"):
            continue
        if name.isupper() and f"\n{name} = " in inspect.getsource(module):
            yield name, None
        elif getattr(thing, "__module__", None) == module.__name__ and callable(thing):
            yield name, None if typing.Protocol in getattr(thing, "__bases__", ()) else parameters(thing)
            for member in vars(thing) if inspect.isclass(thing) else ():
                if not member.startswith(("_", "model_")):
                    value = getattr(thing, member)
                    yield f"{name}.{member}", parameters(value) if inspect.isroutine(value) else None


if __name__ == "__main__":
    found = [m.name for m in pkgutil.walk_packages(forkctl.__path__, "forkctl.") if "._" not in m.name]
    print(json.dumps({name: dict(names_of(importlib.import_module(name))) for name in found}, indent=1))
