"""With this folder on PYTHONPATH, MTPLX imports on Linux: it finds a stand-in for the clock of macOS."""

import ctypes
import sys
import time
from types import SimpleNamespace

LIBRARY = "/usr/lib/libSystem.B.dylib"


def _in_nanoseconds(timebase):
    timebase._obj.numer = timebase._obj.denom = 1


class _Loader(ctypes.CDLL):
    def __new__(cls, name, *arguments, **options):
        if name != LIBRARY:
            return super().__new__(cls)
        return SimpleNamespace(mach_timebase_info=_in_nanoseconds, mach_continuous_time=lambda: time.monotonic_ns())


if sys.platform == "linux":
    ctypes.CDLL = _Loader
