"""An entry on a Dask worker. It has a process of its own, which ends when the worker dies or nobody waits for it."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from parity_lib.common.errors import ParityError
from parity_lib.common.janitor import temporary_folder
from parity_lib.common.processes import running

SERVE = "import sys; from parity_lib.suite.worker import serve; serve(sys.argv[1])"
BUNDLE, OUTCOME, PROJECT, REPORT = "bundle", "outcome.json", "project", "report"


def work(bundle: bytes) -> tuple[str, dict[str, bytes]]:
    """The task: it returns the outcome as JSON, and the files of the report's folder."""
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()
    with temporary_folder(worker.local_directory) as temporary:
        scratch = Path(temporary).absolute()
        (scratch / BUNDLE).write_bytes(bundle)
        (scratch / PROJECT).mkdir()
        command = ["python", "-P", "-c", SERVE, str(scratch)]
        with running(command, cwd=scratch / PROJECT, stdin=subprocess.PIPE) as process:
            # Dask cannot stop a task's thread. It marks the task as cancelled.
            while process.poll() is None and getattr(worker.state.tasks.get(key), "state", "cancelled") != "cancelled":
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
        if not (scratch / OUTCOME).is_file():
            raise ParityError(f"its process ended with status {process.returncode}; the worker's log may say why")
        files = (path for path in (scratch / REPORT).rglob("*") if path.is_file())
        report = {path.relative_to(scratch / REPORT).as_posix(): path.read_bytes() for path in files}
        return (scratch / OUTCOME).read_text(encoding="utf-8"), report


def serve(folder: str) -> None:
    """The entry's process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_end_with_worker, daemon=True).start()
    with suppress(KeyboardInterrupt):
        from parity_lib.suite.bundles import unpack
        from parity_lib.suite.local import failed, run_entry

        scratch = Path(folder)
        bundle = pickle.loads((scratch / BUNDLE).read_bytes())
        try:
            unpack(bundle, scratch / REPORT)
            outcome = run_entry(bundle.entry, scratch / REPORT, bundle.force)
        except (ParityError, OSError) as error:
            outcome = failed(bundle.entry, error)
        (scratch / OUTCOME).write_text(outcome.model_dump_json(), encoding="utf-8")


def _end_with_worker() -> None:
    """The worker holds the other end of stdin, and writes nothing."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
