"""Which engines and devices work on this machine."""

from collections.abc import Iterator

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import environment
from parity_lib.common.folders import cache_folder
from parity_lib.core.plugins import engines, parse_engine
from parity_lib.report.notebooks import shipped
from parity_lib.runtime.cache import cache_cap
from parity_lib.runtime.host import open_worker


def examine() -> Iterator[tuple[str, str]]:
    """Each engine multiplies two matrices on each of its devices, in a process of its own."""
    yield "versions", ", ".join(f"{name} {version}" for name, version in environment().items())
    for engine in map(parse_engine, engines()):
        try:
            engines()[engine.kind].require()
            with open_worker(engine, "it failed") as worker:
                yield engine.name, "; ".join(worker.devices(engine.kind))
        except ParityError as error:
            yield engine.name, f"does not work: {error}"
    yield "notebooks", ", ".join(shipped())
    used = sum(path.stat().st_size for path in (cache_folder() / "scores").glob("*"))
    yield "cache", f"{used / 1e9:.1f} of {cache_cap() / 1e9:g} GB in {cache_folder()}"
