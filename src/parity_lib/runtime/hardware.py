"""The processor's name, and a fast BLAS for MLX on Linux."""

import ctypes
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.abc import MetaPathFinder
from pathlib import Path
from typing import Any

OPENBLAS = "libopenblas.so.0"


@cache
def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.is_file() else None
    return named[1] if named else f"{platform.system()} {platform.machine()}"


class _BeforeMlx(MetaPathFinder):
    """MLX's Linux wheel bundles a slow BLAS, and takes OpenBLAS instead if that is loaded first.

    Loading it only as MLX is imported keeps it out of processes that run torch alone, whose results it could change.
    """

    loaded = False

    def find_spec(self, name: str, *_: Any) -> None:
        if name != "mlx.core":
            return
        for library in (str(Path(sys.prefix, "lib", OPENBLAS)), OPENBLAS):
            with suppress(OSError):
                ctypes.CDLL(library, ctypes.RTLD_GLOBAL).openblas_set_num_threads(1)
                self.loaded = True
                return


_BEFORE_MLX = _BeforeMlx()


def prefer_openblas() -> None:
    if sys.platform == "linux" and _BEFORE_MLX not in sys.meta_path:
        sys.meta_path.insert(0, _BEFORE_MLX)


def mlx_blas() -> str:
    return "OpenBLAS" if _BEFORE_MLX.loaded else "MLX's own BLAS"
