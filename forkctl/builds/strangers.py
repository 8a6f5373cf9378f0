"""The environment of code from a ref, which anyone may have written: what tools need, and no token or key."""

import os
import re
import site

_KEPT = re.compile(
    r"PATH|LANG|LC_\w+|TERM|TZ|TMPDIR|(LD_|DYLD_)?LIBRARY_PATH|CPATH|C(PLUS)?_INCLUDE_PATH|PKG_CONFIG_PATH"
    r"|CMAKE_PREFIX_PATH|SDKROOT|DEVELOPER_DIR|VULKAN_SDK|MKLROOT|ONEAPI_ROOT|HIPCXX|CCACHE_(DIR|MAXSIZE|DISABLE)"
    r"|(CUDA|HIP|ROCM|ROCR|HSA|VK|OMP|GGML|LLAMA)_\w+|NODE_EXTRA_CA_CERTS|SSL_CERT_(FILE|DIR)"
)
_SECRET = re.compile(r"(^|_)(TOKEN|KEYS?|SECRET|PASSWORD|CREDENTIALS?)(_FILE)?$", re.IGNORECASE)


def environment(home: str) -> dict[str, str]:
    """Names are let through by a list, since a secret can have any name. `home` takes the place of the user's."""
    kept = {name: value for name, value in os.environ.items() if _KEPT.fullmatch(name)}
    own = {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}  # cmake and ninja may be `pip --user` scripts
    return {name: value for name, value in kept.items() if not _SECRET.search(name)} | own
