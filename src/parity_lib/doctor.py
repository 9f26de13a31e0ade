"""Which engines and devices work on this machine."""

from collections.abc import Iterator

from parity_lib.collect.cache import cache_cap, cache_folder
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import MODULES, parse_engine, require_extra
from parity_lib.errors import ParityError
from parity_lib.fingerprints import environment
from parity_lib.report.notebooks import shipped


def examine() -> Iterator[tuple[str, str]]:
    """Each engine multiplies two matrices on each of its devices, in a process of its own."""
    yield "versions", ", ".join(f"{name} {version}" for name, version in environment().items())
    for engine in map(parse_engine, MODULES):
        try:
            require_extra(engine.kind)
            with open_session(engine, "it failed") as session:
                yield engine.name, "; ".join(session.devices(engine.kind))
        except ParityError as error:
            yield engine.name, f"does not work: {error}"
    yield "notebooks", ", ".join(shipped())
    used = sum(path.stat().st_size for path in (cache_folder() / "scores").glob("*"))
    yield "cache", f"{used / 1e9:.1f} of {cache_cap() / 1e9:g} GB in {cache_folder()}"
