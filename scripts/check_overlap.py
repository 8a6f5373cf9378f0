"""Lists the kernels of a CUDA build that touch global memory before they wait for the kernel ahead of them.

    python scripts/check_overlap.py BIN/libggml-cuda.so

The compiler may move a load through a `const __restrict__` pointer above the wait, so the source cannot tell. This
reads the machine code of Hopper and later with cuobjdump, needs no GPU, and takes some minutes. It exits with 1 if it
finds a kernel other than the fork's own, which read constants early by design: see docs/fused-steps.md.
"""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator

WAIT = "ACQBULK"
ACCESS = re.compile(r"\b(LDG|LDGSTS|STG|ATOMG|REDG?)\.")
READS_CONSTANTS_EARLY = re.compile(
    r"mul_mat_vec_stream|mul_mat_vec_float_rows|flash_attn_qkv|flash_attn_ext_decode|delta_net_step|norm_chain|guess_adjust"
    r"|batch_product|mul_mat_vec_half|mul_mat_vec_heads|flash_attn_latent|flash_attn_draft_combine|mamba_step|run_row_program"
)


def waiting_kernels(listing: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each kernel that waits, and whether an access stands before its first wait."""
    name, early = "", False
    for line in listing:
        if "Function : " in line:
            name, early = line.split()[-1], False
        elif name and WAIT in line:
            yield name, early
            name = ""
        elif name and not early:
            early = bool(ACCESS.search(line))


def main(files: list[str]) -> int:
    kernels = {}
    for file in files:
        with subprocess.Popen(["cuobjdump", "-sass", file], stdout=subprocess.PIPE, text=True) as dump:
            for name, early in waiting_kernels(dump.stdout or ()):
                kernels[name] = early or kernels.get(name, False)
        if dump.returncode:
            return 2
    wrong = [name for name, early in kernels.items() if early and not READS_CONSTANTS_EARLY.search(name)]
    print(*wrong, f"{len(wrong)} of the {len(kernels)} kernels that wait touch memory before it.", sep="\n")
    return 1 if wrong or not kernels else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
