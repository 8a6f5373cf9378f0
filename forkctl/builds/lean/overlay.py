"""Writes the sources that stand in for ggml-cuda's in a lean build.

The source tree is left as it is, so this works on stock llama.cpp too, and the files that are not replaced
come from the compiler cache of a full build. lean.cmake makes the swap.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import resources
from itertools import groupby
from pathlib import Path

from forkctl.builds.lean.kernels import Kernels
from forkctl.errors import ForkctlError

VERSION = 1  # part of a lean build's identity: raise it whenever the overlay or its templates change

# Every file pays seconds for its headers, so instances share files; not too many, to keep cores busy.
_INSTANCES_PER_FILE = {"mmq": 1, "mmf": 8, "fattn-mma": 4, "fattn-tile": 1, "fattn-vec": 4}
# So do the operations that cost little more than their headers. Each line is known to compile as one file.
_MERGED = (
    "acc add-id allreduce arange argmax batch-copy clamp col2im-1d concat conv-transpose-1d conv2d-dw",
    "conv2d-transpose count-equal cross-entropy-loss diag diagmask dsv4-hc fill fp8 fwht gated_delta_net gla",
    "im2col moe-weighted-reduction opt-step-adamw opt-step-sgd out-prod pad pad_reflect_1d pool1d pool2d roll",
    "scale set sleep snake softcap solve_tri ssm-conv sumrows top-k-mask tri tsembd upscale wkv",
    "cumsum mean ssm-scan sum",
)
_FLOATS = {"F32": "float", "F16": "half2", "BF16": "nv_bfloat162"}
# Files that instantiate kernels for every type or head size from one switch, and the calls in it.
# A pattern that upstream has outgrown only costs compile time.
_SWITCHES = {
    "mmvq.cu": r"(?P<before>)mul_mat_vec_q_switch_ncols_dst<GGML_TYPE_(?P<key>\w+)>",
    "mmq-few.cu": r"(?P<before>)launch_mul_mat_q_few_switch_ncg<GGML_TYPE_(?P<key>\w+)>",
    "mmvf.cu": r"(?P<before>case GGML_TYPE_(?P<key>\w+): \{\s+[^;{}]+;\s+)mul_mat_vec_f_cuda(?=\()",
    "fattn.cu": r"(?P<before>)ggml_cuda_flash_attn_ext_mma_f16_switch_ncols[12]< *(?P<key>\d+),[\d, ]+>",
}


class LayoutError(ForkctlError):
    """ggml-cuda has changed too much for a lean build."""


@dataclass
class Overlay:
    files: dict[str, str] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    """Names in ggml-cuda/, besides all of template-instances/."""


def write(source: Path, folder: Path, kernels: Kernels) -> Path:
    """Returns the script for CMake to include. Unchanged files keep their times."""
    overlay = generate(source / "ggml" / "src" / "ggml-cuda", kernels)
    files = overlay.files | {"replaced.txt": "\n".join(overlay.replaced)}
    for template in (resources.files(__package__) / "templates").iterdir():
        files[template.name] = template.read_text()
    folder.mkdir(exist_ok=True)
    for stale in (file for file in folder.iterdir() if file.name not in files):
        stale.unlink()
    for name, content in files.items():
        if not (folder / name).exists() or (folder / name).read_text() != content:
            (folder / name).write_text(content)
    return folder / "lean.cmake"


def generate(cuda: Path, kernels: Kernels) -> Overlay:
    overlay = Overlay()
    _select_instances(overlay, cuda / "template-instances", kernels)

    for number, names in enumerate(_MERGED):
        present = [f"{name}.cu" for name in names.split() if (cuda / f"{name}.cu").exists()]
        overlay.files[f"merged-{number}.cu"] = "".join(f'#include "{name}"\n' for name in present)
        overlay.replaced += present

    kept = {*kernels.types, *map(str, kernels.head_sizes)}

    def unless_kept(match: re.Match[str]) -> str:
        return match[0] if match["key"] in kept else f"{match['before']}ggml_cuda_lean_missing"

    for name, call in _SWITCHES.items():
        _edit(overlay, cuda / name, call, unless_kept)
    hook = r"(\.supports_op\s*= \*/ )(ggml_backend_cuda_device_supports_op),"
    if not _edit(overlay, cuda / "ggml-cuda.cu", hook, r"\1ggml_cuda_lean_guard<\2>,"):
        raise _unknown_layout("ggml-cuda.cu has no supports_op to guard")
    overlay.files["lean-kernels.h"] = (
        f"#define LEAN_TYPES {_quoted(kernels.types)}\n"
        f"#define LEAN_KV_TYPES {_quoted(kernels.kv_types)}\n"
        f"#define LEAN_HEAD_SIZES {_quoted(tuple(map(str, kernels.head_sizes)))}\n"
    )
    return overlay


def _select_instances(overlay: Overlay, folder: Path, kernels: Kernels) -> None:
    kept = []
    for file in sorted(folder.glob("*.cu")):
        family = next((name for name in _INSTANCES_PER_FILE if file.name.startswith(name)), None)
        text = file.read_text()
        header = re.search(r'#include "\.\./(.+)"', text)
        if family is None or header is None:
            raise _unknown_layout(f"template-instances/{file.name} is of an unknown kind")
        for macro, arguments in re.findall(r"^(DECL_\w+)\((.*)\);", text, re.MULTILINE):
            if code := _instance(family, macro, arguments, kernels):
                kept.append((family, header[1], code))
    for (family, include), group in groupby(kept, key=lambda item: item[:2]):
        codes, size = [code for _, _, code in group], _INSTANCES_PER_FILE[family]
        for start in range(0, len(codes), size):
            name = f"{Path(include).stem}-instances-{start // size}.cu"
            overlay.files[name] = "\n".join([f'#include "{include}"', *codes[start : start + size], ""])


def _instance(family: str, macro: str, arguments: str, kernels: Kernels) -> str | None:
    types = re.findall(r"GGML_TYPE_(\w+)", arguments)
    if family == "mmf":  # upstream's macro adds the other float types, and AMD's block height
        floats = [_FLOATS[name] for name in kernels.types if name in _FLOATS]
        return "\n".join(f"DECL_MMF_CASE_HELPER({name}, MMF_ROWS_PER_BLOCK, {arguments})" for name in floats)
    if family == "mmq":
        wanted = types[0] in kernels.types
    else:
        wanted = int(arguments.partition(",")[0]) in kernels.head_sizes and set(types) <= set(
            kernels.kv_types
        )
    return f"{macro}({arguments});" if wanted else None


def _edit(overlay: Overlay, file: Path, pattern: str, new: str | Callable[[re.Match[str]], str]) -> bool:
    text, count = re.subn(pattern, new, file.read_text() if file.exists() else "")
    if count:
        overlay.files[file.name] = f'#include "lean.h"\n#line 1\n{text}'
        overlay.replaced.append(file.name)
    return count > 0


def _quoted(names: tuple[str, ...]) -> str:
    return f'"{", ".join(names)}"'


def _unknown_layout(what: str) -> LayoutError:
    return LayoutError(f"This llama.cpp cannot be built lean: {what}.", "Build it in full, without --for.")
