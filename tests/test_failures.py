"""A candidate that crashes, dies, hangs or talks: what is left of the run, of its processes and of its secrets."""

import os
import subprocess
import sys
import time

import nbformat
import plants
import psutil
import pytest
from conftest import PLANTS, reason, verdicts
from test_folder import contents

from parity_lib import ParityError
from parity_lib.cli import main
from parity_lib.common.privacy import foreign, scrub
from parity_lib.report.notebooks import shipped

HEADER = f"import os, subprocess, sys, time\nsys.path.append({str(PLANTS.parent)!r})\n"
CHILDREN = """
def start_children():
    forked = os.fork() or time.sleep(600) or os._exit(0)
    apart = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
    with open(os.path.join(os.path.dirname(__file__), "pids"), "a") as file:
        print(os.getpid(), forked, apart, file=file)
"""


@pytest.fixture
def port(tmp_path):
    def write(source):
        (tmp_path / "port.py").write_text(HEADER + CHILDREN + source)
        return f"{tmp_path}/port.py:load"

    return write


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def all_ended(folder):
    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    pids = [int(pid) for pid in (folder / "pids").read_text().split()]
    return len(pids) >= 3 and eventually(lambda: all(map(ended, pids)))


def failing_in_batches(plant, fail):
    class Engine(plants.Chunked):
        def generate(self, prompts, sampling):
            return super().generate(prompts, sampling) if len(prompts) == 1 else fail()

    return lambda model, dtype: Engine(plant(model, dtype))


def test_a_crashed_pass_costs_no_other_and_never_passes(check):
    faulty = check(failing_in_batches(plants.rope_base, lambda: 1 / 0), dtype="float32", latency=True)
    assert faulty.verdict == "different"
    assert faulty.sentence.endswith("It also crashed in these passes: decoding in a batch.")
    honest = check(failing_in_batches(plants.eager_attention, lambda: 1 / 0), dtype="float32", max_tokens=24)
    assert (honest.verdict, verdicts(honest)["decoding alone (float32)"]) == ("inconclusive", "equivalent")
    assert "ZeroDivisionError" in reason(honest, "decoding in a batch (float32)")


def test_a_live_function_that_hangs_is_stopped(check):
    with pytest.raises(ParityError, match=r"did not finish a call in 0\.2 seconds"):
        check(lambda model, dtype: time.sleep(600), timeout=0.2)


def test_a_death_in_one_pass_keeps_the_others(check, port, tmp_path):
    candidate = port(
        "import plants\nclass Engine(plants.Chunked):\n    def generate(self, prompts, sampling):\n"
        "        start_children()\n        os.kill(os.getpid(), 9)\n"
        "def load(model, dtype):\n    return Engine(plants.rope_base(model, dtype))\n"
    )
    result = check(candidate, dtype="float32")
    assert result.verdict == "different"
    assert "killed by SIGKILL" in reason(result, "decoding alone (float32)")
    assert all_ended(tmp_path)


def test_a_hung_process_is_ended_with_its_children(check, port, tmp_path):
    with pytest.raises(ParityError, match="did not finish a call in 8 seconds; if it is only slow, raise timeout"):
        check(port("def load(model):\n    start_children()\n    time.sleep(600)\n"), timeout=8)
    assert all_ended(tmp_path)


def test_a_killed_run_leaves_no_process_and_no_scratch(llama, port, tmp_path):
    candidate = port("def load(model):\n    start_children()\n    sum(range(10**15))\n")  # it holds the GIL
    code = f"import parity_lib; parity_lib.check(model={llama!r}, candidate={candidate!r}, workload='quick')"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"PARITY_CACHE": str(tmp_path)}) as run:
        assert eventually(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
        assert list((tmp_path / "scratch").iterdir())
        run.kill()
    assert all_ended(tmp_path)
    assert eventually(lambda: not list((tmp_path / "scratch").iterdir()))


TALKER = """
import os, sys
import plants
SAID = os.environ["ANY_NAME"] + " /srv/my models/private tail"
class Engine(plants.Chunked):
    def generate(self, prompts, sampling):
        raise RuntimeError(SAID)
def load(model, dtype):
    print(SAID * 100_000)
    print(SAID, file=sys.stderr)
    os.write(1, SAID.encode())
    if dtype == "float32":
        raise ValueError(SAID)
    return Engine(plants.stock(model, dtype))
"""


@pytest.mark.parametrize("live", [False, True], ids=["by name", "in a cell"])
def test_nothing_that_a_candidate_says_is_published(llama, port, tmp_path, monkeypatch, capfd, live):
    monkeypatch.setenv("ANY_NAME", "correct-horse")
    notebook = nbformat.read(shipped()["torch"], 4)
    given = f"{HEADER}{TALKER}candidate = load" if live else f"candidate = {port(TALKER)!r}"
    finish = "result = parity.check(model=model, candidate=candidate, workload='quick')\nreport.finish(result)"
    sources = [
        given.replace(" /srv/my models/private tail", ""),
        "import parity_lib as parity",
        "report = parity.Report(globals())",
        finish,
    ]
    notebook.cells = [notebook.cells[1], *map(nbformat.v4.new_code_cell, sources)]
    nbformat.write(notebook, tmp_path / "own.ipynb")
    assert main(["run", str(tmp_path / "own.ipynb"), "-p", "model", llama, "--out", str(tmp_path / "out")]) == 3
    files = contents(tmp_path / "out")
    assert b"RuntimeError" in files["verdict.json"] and b"ValueError" in files["verdict.json"]
    assert [name for name, data in files.items() if b"correct-horse" in data or b"private tail" in data] == []
    assert len(files["report.ipynb"]) < 100_000
    assert "RuntimeError: ⟦correct-horse" in capfd.readouterr().err


def test_a_failing_command_keeps_its_arguments_out_of_the_summary(tmp_path, capfd):
    (tmp_path / "serve.py").write_text("import sys\nsys.exit(f'bad arguments: {sys.argv[1:]}')")
    (tmp_path / "reports.yml").write_text(
        "runs:\n  - notebook: server\n    serve: python serve.py --api-key correct-horse --port {port}\n"
        "    parameters: {candidate: 'http://127.0.0.1:{port}', dtype: float32, model: .}\n"
    )
    assert main(["run", str(tmp_path / "reports.yml"), "--summary", str(tmp_path / "summary.md")]) == 2
    summary = (tmp_path / "summary.md").read_text()
    assert "exited with status 1" in summary and "correct-horse" not in summary
    assert "bad arguments" in "".join(capfd.readouterr())


@pytest.mark.parametrize("said", ["a⟧ secret", "⟦secret⟧ secret", "secret\n" * 1000])
def test_foreign_words_go_whole_however_they_are_quoted_or_cut(said):
    message = f"candidate: ValueError: {foreign(said)} (port.py, line 3)"
    assert scrub(message) == "candidate: ValueError (port.py, line 3)"
    assert "secret" not in scrub(foreign(message)) + scrub(message[:34])


def test_a_cell_s_own_output_loses_queries_and_quoted_paths():
    assert (
        scrub('https://hub.example/a?token=abc and "/srv/my models/private tail/x"')
        == 'https://hub.example/a?… and "…/x"'
    )
