"""A real Ollama on loopback, with a home and a models folder of its own, and no cloud."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

from parity_lib.common.processes import claim_port, running, status_of

needs_ollama = pytest.mark.skipif(
    shutil.which("ollama") is None, reason="ollama is not on PATH; install conda-forge's CPU build to run its tests"
)
TEMPLATE = "{{ range .Messages }}<s>{{ .Role }}\n{{ .Content }}</s>\n{{ end }}<s>assistant\n"
"""That of the tiny models, in Go's syntax."""


@contextmanager
def ollama(home, files):
    """`files` has, for each model's name, its GGUF file and its template or None. Yields the URL."""
    host = f"127.0.0.1:{claim_port()}"
    own = {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    options = {"env": own | {"PATH": os.environ["PATH"], "OLLAMA_NUM_PARALLEL": "4"}, "cwd": home}
    with running(["ollama", "serve"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as process:
        while status_of(f"http://{host}/api/version") != 200:
            assert process.poll() is None
            time.sleep(0.05)
        for name, (path, template) in files.items():
            lines = [
                f"FROM {path}",
                "PARAMETER num_thread 1",
                "PARAMETER repeat_penalty 1",
                f'TEMPLATE """{template}"""' if template else "",
            ]
            (home / "Modelfile").write_text("\n".join(lines))
            subprocess.run(["ollama", "create", name], check=True, capture_output=True, **options)
        yield f"http://{host}"
