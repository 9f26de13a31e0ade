"""A worker that is forked, to save importing torch, is as good as a fresh one."""

import json
import os
import sys
import textwrap

import pytest

from parity_lib.core.plugins import parse_engine
from parity_lib.runtime import forks
from parity_lib.runtime.host import open_worker

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or any(map(os.path.exists, forks.ACCELERATORS)), reason="workers are not forked here"
)


def in_a_worker(tmp_path, source):
    """Whether it was forked, and the `seen` that this source sets as the worker's first job."""
    (tmp_path / "port.py").write_text("")

    def job(_):
        names = {"__name__": "user"}
        exec(textwrap.dedent(source), names)
        return bool(sys.modules["parity_lib.runtime.forks"]._origins), names["seen"]

    with open_worker(parse_engine(f"{tmp_path}/port.py:load"), "candidate") as worker:
        return worker.apply(job)


def test_each_has_the_caller_s_folder_and_variables_and_nothing_of_the_last_one(tmp_path, monkeypatch):
    source = """
        import os, torch
        seen = [hasattr(torch, "patched"), os.getcwd(), os.environ.get("PARITY_X"), torch.rand(1).item()]
        torch.patched = True
    """
    first = in_a_worker(tmp_path, source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PARITY_X", "1")
    forked, (*seen, drawn) = in_a_worker(tmp_path, source)
    assert (forked, seen) == (True, [False, str(tmp_path), "1"])
    assert drawn != first[1][-1]


def test_a_variable_that_is_set_before_an_import_takes_effect(tmp_path):
    source = """
        import os
        os.environ.setdefault("ATEN_CPU_CAPABILITY", "default")
        seen = os.environ["ATEN_CPU_CAPABILITY"], "torch" in __import__("sys").modules
    """
    assert in_a_worker(tmp_path, source) == (False, ("default", False))


def test_the_user_s_own_copy_of_a_library_is_the_one_that_runs(tmp_path):
    (tmp_path / "transformers.py").write_text("own = 7")
    source = (
        f"import sys; sys.path.insert(0, {json.dumps(str(tmp_path))}); import transformers; seen = transformers.own"
    )
    assert in_a_worker(tmp_path, source) == (False, 7)


def test_a_library_that_was_edited_is_imported_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for value in (1, 22):
        (tmp_path / "sitecustomize.py").write_text(f"value = {value}")
        assert in_a_worker(tmp_path, "from sitecustomize import value as seen") == (True, value)


def test_a_parent_that_was_killed_is_replaced(tmp_path):
    os.kill(in_a_worker(tmp_path, "import os; seen = os.getppid()")[1], 9)
    assert in_a_worker(tmp_path, "seen = 1") == (True, 1)


def test_a_library_that_sets_variables_only_for_itself_needs_no_fresh_process(tmp_path, monkeypatch):
    monkeypatch.delenv("USE_TF", raising=False)
    assert in_a_worker(tmp_path, "import laya; seen = 1") == (True, 1)
