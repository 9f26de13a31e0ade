"""Run entries on a Dask cluster: one at a time on each worker, since an entry takes a whole machine and times it."""

import logging
import pickle
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity_lib.common.errors import ParityError, needs_extra
from parity_lib.common.privacy import foreign
from parity_lib.suite.bundles import deliver, pack
from parity_lib.suite.local import failed, make_way, say
from parity_lib.suite.outcome import Outcome
from parity_lib.suite.plan import Entry
from parity_lib.suite.worker import work

MOST_LOST_WORKERS = 3
"""An entry that takes its worker down would otherwise take down them all."""
POLL_SECONDS = 0.25
LEAST_SECONDS_TO_CONNECT = 3
Workers = dict[str, dict[str, Any]]


@dataclass(eq=False)
class Job:
    entry: Entry
    folder: Path
    after: list["Job"]
    """The earlier entries whose reports it reads."""
    last_offer: float
    """When a worker with its resource was last seen."""
    future: Future[Any] | None = None
    address: str = ""
    worker: str = ""
    lost: int = 0

    @property
    def resources(self) -> dict[str, int]:
        return {self.entry.resource: 1} if self.entry.resource else {}


def run_on_cluster(entries: Sequence[Entry], out: Path, force: bool, address: str, wait: float) -> Iterator[Outcome]:
    """The outcomes as they arrive. `wait` is the seconds that an entry waits for a worker with its resource to join."""
    with _connect(address, wait) as client:
        jobs: list[Job] = []
        for entry in entries:
            jobs.append(
                Job(entry, out / entry.name, [job for job in jobs if entry.reads(job.folder)], time.monotonic())
            )
        jobs.sort(key=lambda job: not job.resources)  # those that cannot run just anywhere choose first
        while jobs:
            workers = client.scheduler_info(n_workers=-1).get("workers", {}) if client.status == "running" else {}
            for job in list(jobs):
                try:
                    if client.status != "running" and not (job.future and job.future.done()):
                        raise ParityError(f"the connection to the scheduler at {address} was lost")
                    if job.future is None and not any(earlier in jobs for earlier in job.after):
                        _place(job, workers, {other.address for other in jobs if other.future}, client, force, wait)
                    outcome = _follow(job, workers)
                except Exception as error:
                    outcome = failed(job.entry, error)
                if outcome:
                    jobs.remove(job)
                    yield outcome
            time.sleep(POLL_SECONDS)


def _connect(address: str, wait: float) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise needs_extra("a cluster needs distributed", "cluster") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # it would repeat each failure, with a traceback
    if not address.strip():  # Dask would start a cluster of its own
        raise ParityError("--scheduler is empty; give an address such as tcp://127.0.0.1:8786")
    try:
        return Client(address, timeout=max(wait, LEAST_SECONDS_TO_CONNECT), set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ParityError(f"no Dask scheduler answers at {foreign(address)}: {foreign(error)}") from None


def _place(job: Job, workers: Workers, busy: set[str], client: Any, force: bool, wait: float) -> None:
    able = [
        address
        for address, worker in workers.items()
        if all(worker["resources"].get(name, 0) >= amount for name, amount in job.resources.items())
    ]
    if able:
        job.last_offer = time.monotonic()
    elif time.monotonic() - job.last_offer >= wait:
        raise ParityError(_nobody(job, workers, wait))
    if free := [address for address in able if address not in busy]:
        make_way(job.folder)
        bundle = pickle.dumps(pack(job.entry, job.folder, force))
        job.address = min(free, key=lambda address: len(workers[address]["resources"]))
        job.worker = str(workers[job.address]["name"])
        executor = client.get_executor(workers=[job.address], resources=job.resources or None, pure=False)
        job.future = executor.submit(work, bundle)
        say(job.entry, f"sent to worker {job.worker}")


def _nobody(job: Job, workers: Workers, wait: float) -> str:
    start = f"worker {job.worker} was lost, and " if job.lost else ""
    if not job.entry.resource:
        return f"{start}no worker joined the cluster in {wait:g} s; start one with: dask worker ADDRESS"
    offered = ", ".join(sorted({name for worker in workers.values() for name in worker["resources"]})) or "none"
    return (
        f'{start}no worker with the resource "{job.entry.resource}" joined in {wait:g} s (they offer: {offered}); '
        f"start one with: dask worker ADDRESS --resources {job.entry.resource}=1"
    )


def _follow(job: Job, workers: Workers) -> Outcome | None:
    if job.future is None:
        return None
    if job.future.done() and not job.future.cancelled():
        error = job.future.exception()
        if error is None:
            return _receive(job, *job.future.result())
        if job.address in workers:
            hint = "" if isinstance(error, ParityError) else "; the scheduler and each worker need parity installed"
            raise ParityError(f"on worker {job.worker}: {error}{hint}")
    elif job.address in workers and not job.future.cancelled():
        return None
    job.future.cancel()
    job.future, job.lost, job.last_offer = None, job.lost + 1, time.monotonic()
    if job.lost == MOST_LOST_WORKERS:
        raise ParityError(f"{job.lost} workers were lost while they ran it; it may take too much memory")
    say(job.entry, f"worker {job.worker} was lost; trying again")
    return None


def _receive(job: Job, text: str, files: dict[str, bytes]) -> Outcome:
    outcome = Outcome.model_validate_json(text)
    if outcome.verdict is None:
        raise ParityError(f"on worker {job.worker}: {outcome.sentence}")
    deliver(files, job.folder)
    return outcome
