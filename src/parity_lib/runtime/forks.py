"""Start a worker by forking a process that has imported torch and transformers, and has run nothing else."""

import atexit
import gc
import importlib.util
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any
from unittest.mock import patch

from parity_lib.common import janitor
from parity_lib.common.defaults import GC_THRESHOLD

PRELOADED = (
    "ml_dtypes",
    "parity_lib.engines.torch.model",
    "transformers.modeling_layers",
    "transformers.models.auto.tokenization_auto",
)
ACCELERATORS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dri", "/dev/dxg", "/dev/accel")
"""An import may start a device's driver, which a fork does not survive."""
READ_LATER = re.compile("PARITY_|PYTEST_")
"""No library reads these variables as it is imported."""
TRUSTED = ("torch", "transformers", "mlx_lm", "laya", "tilelang", "tvm_ffi", "parity_lib")
"""They set variables for themselves."""
SERVE = (
    "import gc, sys; gc.disable(); own = sys.path[:]; sys.path += [each for each in sys.argv[2:] if each not in own]; "
    "from parity_lib.runtime import forks, host; host.serve(forks.serve(int(sys.argv[1]), own), []); "
    "forks.leave()"
)


class NeedsFreshProcess(BaseException):
    """The user's code prepares an import that has happened already. No `except Exception` of theirs stops this."""


class Parent:
    """It lives as long as this object, which each of its children holds."""

    def __init__(self, environment: Mapping[str, str], output: int) -> None:
        self.key, self.lock, family = _key(environment), threading.Lock(), janitor.new_family()
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVE, str(theirs.fileno()), *filter(None, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**environment, **family},
                start_new_session=True,
            )
        self.pipe = Connection(ours.detach())
        janitor.watch(watched := (process.pid, family[janitor.FAMILY]))
        self.end = weakref.finalize(self, _end, process, watched)
        self.end.atexit = False  # its children are closed first

    def ask(self, request: Any, *descriptors: int) -> Any:
        """None if it is gone."""
        with self.lock:
            try:
                self.pipe.send(request)
                for descriptor in descriptors:
                    send_handle(self.pipe, descriptor, 0)
                return self.pipe.recv()
            except BaseException as error:  # after an interrupt, its next answer would be to this question
                self.end()
                if not isinstance(error, EOFError | OSError):
                    raise
                return None


def _end(process: subprocess.Popen[bytes], watched: tuple[int, str]) -> None:
    """Its children's processor time has passed to it, and passes on to this process."""
    process.kill()
    process.wait()
    janitor.release(watched)


class Child:
    """As much of `subprocess.Popen` as a host needs."""

    def __init__(self, parent: Parent, pid: int) -> None:
        self.parent, self.pid = parent, pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = (self.parent.ask(self.pid) or [-signal.SIGKILL])[0]
        return self.returncode

    def wait(self, timeout: float = float("inf")) -> int:
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("a worker", timeout)
            time.sleep(0.005)
        return status


_latest: list[Parent] = []
"""The first, and the latest for other variables."""


def fork(pipe: int, output: int, environment: Mapping[str, str]) -> Child | None:
    """None where a fork is not safe."""
    has_libraries = all(map(importlib.util.find_spec, ("torch", "transformers")))
    if sys.platform != "linux" or not has_libraries or any(Path(each).exists() for each in ACCELERATORS):
        return None
    for is_new in (False, True):
        if is_new:
            others = [each for each in _latest if each.key != _key(environment)]
            _latest[:] = [*others[:1], Parent(environment, output)]
        for parent in (each for each in _latest if each.key == _key(environment)):
            if pid := parent.ask((dict(environment), Path.cwd(), [*filter(None, sys.path)]), pipe, output):
                return Child(parent, pid)
    return None


def end_parents() -> None:
    while _latest:
        _latest.pop().end()


def _key(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not READ_LATER.match(name)}


_origins: dict[str, str | None] = {}
"""In a forked worker, the file of each package that it did not import itself."""


def serve(descriptor: int, own_path: list[str]) -> int:
    """The parent's main loop. It returns only in a child, with the descriptor of that child's pipe."""
    try:
        for name in PRELOADED:
            importlib.import_module(name)
    except Exception:  # a fresh worker meets the same error, if it matters, and reports it
        os._exit(0)
    files = [file for module in list(sys.modules.values()) if (file := vars(module).get("__file__")) and "/" in file]
    stamps, control = _stamps(files), Connection(descriptor)
    _origins.update({name: _origin(name) for name in {each.partition(".")[0] for each in sys.modules} - {"__main__"}})
    gc.freeze()
    while True:
        try:
            request = control.recv()
        except (EOFError, OSError, pickle.UnpicklingError):
            os._exit(0)
        if isinstance(request, int):
            pid, status = os.waitpid(request, os.WNOHANG)
            control.send([os.waitstatus_to_exitcode(status) if pid else None])
            continue
        (environment, folder, search_path), pipe, output = request, recv_handle(control), recv_handle(control)
        sys.path[:] = dict.fromkeys([*own_path, *search_path])
        if _stamps(files) != stamps or _shadowed():  # a library has been edited, installed or hidden since
            control.send(None)
        elif pid := os.fork():
            control.send(pid)
        else:
            control.close()
            _become_a_worker(environment, folder, output)
            return pipe
        os.close(pipe)
        os.close(output)


def _become_a_worker(environment: Mapping[str, str], folder: Path, output: int) -> None:
    os.setsid()
    os.chdir(folder)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    for name in [name for name in os.environ if READ_LATER.match(name)]:
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if READ_LATER.match(name)})
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    importlib.invalidate_caches()
    gc.set_threshold(GC_THRESHOLD)
    gc.enable()


def leave() -> None:
    """Tearing the libraries down would take half a second."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _stamps(files: list[str]) -> list[int]:
    found = []
    for file in files:
        with suppress(OSError):
            found.append(os.stat(file).st_ctime_ns)  # noqa: PTH116 (there are thousands)
    return found


def _origin(name: str) -> str | None:
    """Where an import would find it now."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if "distutils" not in type(finder).__module__)
    return next((spec.origin for spec in specs if spec), None)


def _shadowed() -> bool:
    return any(_origin(name) != origin for name, origin in _origins.items() if name not in sys.stdlib_module_names)


@contextmanager
def as_if_first() -> Iterator[None]:
    """Around the user's code, which may set a variable, or put its own copy of a library first, before an import."""
    if not _origins:
        yield
        return
    put = os.putenv

    def putenv(name: bytes, value: bytes) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "unittest.mock"):
            frame = frame.f_back
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in TRUSTED:
            raise NeedsFreshProcess
        put(name, value)

    try:
        with patch.object(os, "putenv", putenv):
            yield
    finally:
        if _shadowed():
            raise NeedsFreshProcess
