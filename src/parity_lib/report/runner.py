"""Execute a notebook with papermill, and publish its report only if it ran to its final record."""

import json
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from parity_lib.common.defaults import GC_THRESHOLD
from parity_lib.common.errors import ParityError
from parity_lib.common.janitor import temporary_folder
from parity_lib.common.privacy import foreign, public_name
from parity_lib.common.progress import HEADLESS
from parity_lib.core.evidence.storage import TIMINGS_FILE
from parity_lib.report.cells import refuse_misspelt
from parity_lib.report.code import fingerprint_cells
from parity_lib.report.folder import (
    HANDOVER,
    HTML_FILE,
    NOTEBOOK_FILE,
    RENDERED,
    VERDICT_FILE,
    claim,
    publish,
    verdict_file,
)
from parity_lib.report.index_file import index_above
from parity_lib.report.notebooks import code_cells, declared_parameters, find_notebook, read_notebook, resolve, shipped
from parity_lib.report.render import clean, to_html
from parity_lib.report.seal import SEAL, fingerprint_page, seal

KERNEL = "python3"
KERNEL_OPTIONS = [
    "--IPKernelApp.log_level=CRITICAL",
    f"--IPKernelApp.exec_lines=__import__('gc').set_threshold({GC_THRESHOLD})",
]


class ThisInterpreter(AsyncKernelManager):
    """With no kernelspec folders to search, Jupyter falls back on ipykernel in the running interpreter."""

    def __init__(self, **options: Any) -> None:
        # A socket file, unlike a TCP port, is closed to the machine's other users.
        address = str(Path(os.environ[HANDOVER]).with_name("kernel"))
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), transport="ipc", ip=address, **options)


def run_notebook(name: str, parameters: Mapping[str, Any]) -> tuple[dict[str, Any], Path]:
    """Return the contents of verdict.json, and the folder of the report."""
    path = find_notebook(name)
    notebook = read_notebook(path)
    declared = declared_parameters(notebook)
    refuse_misspelt(declared, code_cells(notebook))
    settings, injected = resolve({"out": None} | declared, parameters)
    injected.pop("out", None)
    folder = settings.out_folder or Path("outputs", path.stem)
    claim(folder, more=RENDERED)
    if path.resolve() == (folder / NOTEBOOK_FILE).resolve():
        raise ParityError(f'the report would replace "{path}" itself; choose another --out')

    with temporary_folder() as temporary:
        handover = Path(temporary, "record")
        executed = _execute(notebook, injected, handover)
        if not (handover / VERDICT_FILE).is_file():
            raise ParityError(f"{path.name} ended without a verdict; its last cell must run report.finish(result)")
        files = {
            file.relative_to(handover).as_posix(): file.read_bytes() for file in handover.rglob("*") if file.is_file()
        }
    clean(executed, injected, index_above(folder))
    source = {"name": name if name in shipped() else public_name(name), "source": fingerprint_cells(notebook)}
    files[VERDICT_FILE] = verdict_file(json.loads(files[VERDICT_FILE]) | {"notebook": source}, dict.fromkeys(RENDERED))
    verdict = json.loads(files[VERDICT_FILE])
    files[HTML_FILE] = to_html(executed, verdict).encode()
    timings = json.loads(files[f"evidence/{TIMINGS_FILE}"])
    executed.metadata[SEAL] = seal(executed, verdict, timings) | {"page": fingerprint_page(files[HTML_FILE])}
    files[NOTEBOOK_FILE] = f"{nbformat.writes(executed)}\n".encode()
    publish(folder, files)
    return verdict, folder


def _execute(notebook: Any, parameters: dict[str, Any], handover: Path) -> Any:
    source = handover.with_name("notebook.ipynb")
    nbformat.write(notebook, source)
    for library in ("papermill", "asyncio"):  # they would report, at length, what the one message below says
        logging.getLogger(library).setLevel(logging.CRITICAL)
    environment = {HANDOVER: str(handover), HEADLESS: "terminal" if sys.stderr.isatty() else "log"}
    os.environ.update(environment)
    try:
        executed = papermill.execute_notebook(
            str(source),
            None,
            parameters,
            kernel_name=KERNEL,
            language="python",
            kernel_manager_class=ThisInterpreter,
            extra_arguments=KERNEL_OPTIONS,
            progress_bar=False,
            stderr_file=sys.stderr,
        )
    except papermill.PapermillExecutionError as error:
        own = error.ename in ("ParityError", "EngineError", "EngineLostError")
        message = error.evalue if own else f"cell {error.exec_count}: {error.ename}: {foreign(error.evalue)}"
        raise ParityError(message) from None
    except DeadKernelError:
        raise ParityError("the notebook's kernel died; it may have run out of memory") from None
    finally:
        for name in environment:
            del os.environ[name]
    # papermill takes sys.exit(0) for success, and skips the cells after it.
    for cell in executed.cells:
        if any(output.output_type == "error" for output in cell.get("outputs", [])):
            raise ParityError(f"cell {cell.execution_count} stopped the notebook before its end")
    return executed
