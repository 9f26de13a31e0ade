"""The environment of a server. It is built from a list, so that the caller's cannot change what was proven."""

import os
import re
from collections.abc import Mapping

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import SECRET_NAME

MTP_MODE = "QWEN36_MTP"
"""Where a proof states its MTP mode, as "1" or "0"."""
INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_\w+|TZ|TERM|TMPDIR|XDG_\w+|(LD|DYLD)_LIBRARY_PATH|CUDA_HOME|ROCM_PATH"
    r"|\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|\w+_NUM_THREADS|\w+_SOCKET_IFNAME|HF_HOME|VLLM_CACHE_ROOT|VLLM_HOST_IP"
)
"""Where things are, and which devices and how many threads to use."""
API_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY")
FAMILIES = {"vllm": ("VLLM_",), "llama.cpp": ("GGML_",), "mlx": ("MLX_",), "torch": ()}
"""The variables that tune each runtime. A proof records those that it was made under, and they are set again."""
ALTERING = re.compile(r"(VLLM|GGML|MLX|MLXLM|LLAMA|TORCH\w*|PYTORCH|ONEDNN|DNNL)_\w+|LD_PRELOAD|DYLD_INSERT_LIBRARIES")
LOADING = re.compile(
    r"(LD|DYLD|LLAMA|MALLOC|BASH|OPENSSL|NODE|PERL\d?|GLIBC|UCX|OMPI|OPAL|PMIX)_\w*|_?PYTHON\w*|PATH|HOME|ENV|SHELL"
    r"|(GCONV|GGML_BACKEND|LIBRARY)_PATH|(LOC|NLS|CLASS)PATH|CC|CXX|VIRTUAL_ENV|CUDA_INJECTION\w*|OMP_TOOL\w*"
    r"|\w*(PRELOAD|PLUGIN|_SO_PATH|_LIB_PATH|LOGGING_CONFIG|REDIRECT|REMOTE_CODE|INSECURE|DEV_MODE|_LORA)\w*"
    r"|(\w+_)?(ARGS|ARGV|OPTS|OPTIONS|CMD|COMMAND|LIBS?|LIBRARY|LIBRARIES)",
    re.IGNORECASE,
)
"""Names that load code or other weights, or stand for arguments."""
PLAIN_VALUE = re.compile(r"[\w.,|+-]*", re.ASCII)
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


def inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)}


def tuning(runtime: str) -> dict[str, str]:
    """The caller's variables that tune this runtime, and that a proof may hold."""
    return {name: value for name, value in sorted(os.environ.items()) if _tunes(runtime, name, value)}


def _tunes(runtime: str, name: str, value: str) -> bool:
    barred = LOADING.fullmatch(name) or SECRET_NAME.search(name) or INHERITED.fullmatch(name) or name in NO_TELEMETRY
    return name.startswith(FAMILIES[runtime]) and not barred and PLAIN_VALUE.fullmatch(value) is not None


def left_out(environment: Mapping[str, str]) -> list[str]:
    """The caller's variables that would have altered a runtime, and that this environment does not have."""
    return sorted(
        name for name, value in os.environ.items() if ALTERING.fullmatch(name) and environment.get(name) != value
    )


def refuse_injected(runtime: str, variables: Mapping[str, str], where: str) -> None:
    """A server on this machine takes only its own tuning. A container takes whatever loads no code."""
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or not value.isprintable():
            raise ParityError(f"{where} sets {name!r} to {value!r}, which is not a plain variable; remove it")
        if LOADING.fullmatch(name):
            raise ParityError(f"{where} sets {name}, which can load code or add arguments; a proof may not set it")
        if runtime in FAMILIES and name != MTP_MODE and not _tunes(runtime, name, value):
            raise ParityError(
                f"{where} sets {name}; a proof for {runtime} may set only {', '.join(FAMILIES[runtime])}* variables, "
                "to plain words and numbers"
            )
