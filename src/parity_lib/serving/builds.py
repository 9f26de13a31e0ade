"""Which build of a runtime is installed. Nothing is started to find out."""

import platform
from importlib import metadata
from pathlib import Path

from parity_lib.common.digests import digest_files
from parity_lib.common.fingerprints import environment, fingerprint_value
from parity_lib.serving.runtimes import find_program

LIBRARIES = {"torch": ("torch",), "mlx": ("mlx", "mlx-lm")}
SHARED = ("transformers", "tokenizers")


def installed_build(runtime: str) -> dict[str, str] | None:
    """The versions of its libraries or, where it has none to read, a digest of its programs. None if it is absent."""
    here = {"platform": f"{platform.system()} {platform.machine()}"}
    if runtime in LIBRARIES:
        found = {name: version for name, version in environment().items() if name in LIBRARIES[runtime] + SHARED}
        return here | found if runtime in found else None
    if (program := find_program(runtime)) is None:
        return None
    path = Path(program).resolve()
    if runtime == "vllm" and (versions := _versions_beside(path)):
        return here | versions
    libraries = [
        library
        for folder in (path.parent, path.parents[1] / "lib")
        for pattern in (("libllama*", "libggml*") if runtime == "llama.cpp" else ())
        for library in folder.glob(pattern)
        if library.is_file() and not library.is_symlink()
    ]
    digests = digest_files(path.parents[1], [path, *libraries])
    return here | {runtime: f"sha256:{fingerprint_value(sorted(digests.values()))[:16]}"}


def _versions_beside(script: Path) -> dict[str, str]:
    """vLLM usually has an environment of its own. Some builds of it go by a longer name."""
    folders = [str(folder) for folder in script.parents[1].glob("lib/python*/*-packages")]
    found = {(each.name or "").lower(): each.version for each in metadata.distributions(path=folders)}
    wanted = {name: found[name] for name in sorted(found) if name.startswith("vllm") or name in ("torch", *SHARED)}
    return wanted if any(name.startswith("vllm") for name in wanted) else {}
