"""What would stop the server, found before anything is fetched or compiled."""

import errno
import socket

from forkctl.errors import InputError
from forkctl.host import gpu, resources
from forkctl.models.header import Header
from forkctl.stats import words
from forkctl.studies.serve import given
from forkctl.studies.serve.given import Given

_ON_OTHER_MACHINES = ("--rpc", "LLAMA_ARG_RPC")
_OFF_THE_GPU = (
    *("-cmoe", "--cpu-moe", "LLAMA_ARG_CPU_MOE", "-ncmoe", "--n-cpu-moe", "LLAMA_ARG_N_CPU_MOE"),
    *("-ot", "--override-tensor", "LLAMA_ARG_OVERRIDE_TENSOR", "GGML_CUDA_ENABLE_UNIFIED_MEMORY"),
)


def require_free(host: str, port: str) -> None:
    if not (port.isdecimal() and int(port) < 1 << 16):
        raise InputError(f"`{port}` is not a port.", "Give a number up to 65535, as in `-- --port 8080`.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, int(port), type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} of {host} is in use.", "Stop what listens there, or end with `-- --port N`."
            ) from None
        raise InputError(
            f"The server cannot listen on port {port} of {host}: {error}.", "Give another --host or --port."
        ) from None


def require_room(name: str, header: Header, user: Given) -> None:
    """Only the weights count, since llama-server fits the context to what is left."""
    if user.has(_ON_OTHER_MACHINES):
        return
    weights, layers = header.weights, user.last(given.GPU_LAYERS)
    vram = sum(device.memory_bytes for device in gpu.devices()) if user.last(given.DEVICE) != "none" else 0
    blocks = max(header.numbers("block_count"), default=0)
    every_layer = layers == "all" or (layers.isdecimal() and int(layers) > blocks)
    on_the_host = sum(tensor.size for tensor in header.tensors if "token_embd" in tensor.name)
    if vram and every_layer and not user.has(_OFF_THE_GPU) and weights - on_the_host > vram:
        raise InputError(
            f"{name} has {words.size(weights)} of weights, and -ngl {layers} puts them in "
            f"{words.size(vram)} of GPU memory.",
            "Leave -ngl out, and the layers that do not fit stay on the CPU. Or take a smaller quantisation.",
        )
    memory = vram + resources.total_memory()
    if weights > memory:
        raise InputError(
            f"{name} has {words.size(weights)} of weights, and this machine has {words.size(memory)} of memory in all.",
            "Take a smaller quantisation. With --force it is read from disk for every token, which is very slow.",
        )
