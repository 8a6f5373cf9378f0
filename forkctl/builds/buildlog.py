"""Finds the cause in the log of a failed build."""

import re

_ERROR = re.compile(
    r"^CMake Error|\b(fatal )?error( #?[\w-]+)?:|undefined reference|\bld: cannot|^nvcc fatal|^ptxas (fatal|error)"
    r"|No space left on device|^Killed"
)
_END = re.compile(r"^(\[\d+/\d+\]|ninja: |FAILED: |-- )|.*\bwarning( #[\w-]+)?:")
_FIXES = {
    r"Killed|out of memory|cannot allocate": "The compiler ran out of memory: try again with fewer jobs (-j).",
    r"No space left": "Free some disk (`forkctl clean`); the build will go on where it stopped.",
    r"\.h(pp)?: No such file|file not found": "Correct the #include, or install the package that has the header.",
    r"unknown target": "Correct `targets` in the profile; test targets need LLAMA_BUILD_TESTS.",
    r"Could NOT find|not found": "Install what CMake looks for, or turn the option off in the profile.",
}


def first_error(log: str, context: int = 8) -> str:
    """The first error and the lines that explain it. Later ones are mostly its consequences."""
    lines = log.splitlines()
    failed = next((i for i, line in enumerate(lines) if line.startswith("FAILED: ")), None)
    # ninja repeats the command after FAILED, and a command can hold `-Werror`.
    after = 0 if failed is None else failed + 2
    start = next((i for i in range(after, len(lines)) if _ERROR.search(lines[i])), None)
    if start is None:
        start = max(0, len(lines) - context) if failed is None else failed
    shown = lines[start : start + 1]
    for line in lines[start + 1 : start + context]:
        if _END.match(line) or _ERROR.search(line):
            break
        shown.append(line)
    return "\n".join(line[:300] for line in shown).rstrip()


def fix_for(error: str) -> str | None:
    return next((fix for pattern, fix in _FIXES.items() if re.search(pattern, error)), None)
