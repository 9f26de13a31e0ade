"""A newcomer's first steps: the tutorial, `make report`, and `parity verify` on any system."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from test_notebooks import run

from parity_lib.cli import main
from parity_lib.report.notebooks import TUTORIAL, shipped

ROOT = Path(__file__).parents[1]
AFTERWARDS = """
assert (broken.verdict, fixed.passed) == ("different", True)
assert set(broken.blocks().query("verdict == 'different'")["block"].str.rpartition(".")[2]) == {"self_attn"}
assert "100000" in broken.causes[0] and broken.read().focus.faulty
"""


def test_the_tutorial_fails_finds_the_block_and_passes(llama, tmp_path):
    assert main(["new", "start", str(tmp_path)]) == 0
    notebook = nbformat.read(tmp_path / "start.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(AFTERWARDS))
    nbformat.write(notebook, tmp_path / "start.ipynb")
    done = run("papermill", "start.ipynb", "out.ipynb", cwd=tmp_path, env={"PARITY_DIAGNOSE": "1"}, model=llama)
    assert done.returncode == 0, done.stderr
    outputs = [output for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for output in cell.get("outputs", [])]
    assert any(kind.startswith("image/") for output in outputs for kind in output.get("data", {}))


@pytest.mark.parametrize("name", ["start", str(TUTORIAL)])
def test_the_tutorial_is_no_report(name, capsys):
    assert "start" not in shipped()
    assert main(["run", name]) == 2 and "is a tutorial" in capsys.readouterr().err


def make(folder, *arguments):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    return subprocess.run(["make", *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("minor", [10, 15])
def test_make_refuses_a_python_without_wheels_before_it_installs(tmp_path, minor):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; sys.version_info = (3, {minor}, 0); $2"\n')
    python.chmod(0o755)
    done = make(tmp_path, "report", f"PYTHON={python}")
    assert done.returncode == 2 and "3.11 to 3.14" in done.stderr and not (tmp_path / ".venv").exists()


def test_make_report_installs_one_extra_and_writes_where_git_does_not_look(tmp_path):
    install, *_, report = make(tmp_path, "--dry-run", "report").stdout.partition("pip install")[2].splitlines()[:3]
    assert install.endswith("'.[mlx]'")
    folder = report.partition("-p out ")[2].strip()
    assert f"{Path(folder).parts[0]}/" in (ROOT / ".gitignore").read_text().splitlines()


def test_verify_needs_nothing_that_only_unix_has():
    script = (
        "import os, signal, sys, psutil; sys.modules['fcntl'] = None; del os.getuid, os.killpg, signal.SIGKILL; "
        "from parity_lib.cli import main; sys.exit(main(['verify', 'outputs/mlx']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "outputs/mlx" in done.stdout, done.stderr


@pytest.mark.parametrize(("library", "is_skipped"), [("json", True), ("mlx.core", False)])
def test_garbage_is_left_at_exit_unless_a_framework_would_call_it_a_leak(library, is_skipped):
    code = (
        f"import atexit, gc, {library}; from parity_lib.common.garbage import collect_rarely; "
        "before = gc.get_freeze_count(); atexit.register(lambda: print(gc.get_freeze_count() > before)); "
        "collect_rarely()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{is_skipped}\n", "")
