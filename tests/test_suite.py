"""A file of runs, here and on a cluster; the index and the summary of its reports; and assert_parity."""

import contextlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path

import nbformat
import psutil
import pytest
import requests
import yaml
from markdown_it import MarkdownIt
from test_folder import contents
from test_notebooks import Page

from parity_lib import ParityError, judge, load_evidence
from parity_lib.cli import build_parser
from parity_lib.core.engines import Engine
from parity_lib.core.plugins import engines
from parity_lib.report import dependencies, sources
from parity_lib.report.dependencies import Dependencies
from parity_lib.report.folder import publish, result_files
from parity_lib.review.verify import verify
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.suite import bundles, cluster, inputs, local, stamp
from parity_lib.suite.outcome import Outcome, worst_status
from parity_lib.suite.plan import Entry
from parity_lib.suite.programs import prepare, serving
from parity_lib.suite.summary import summarize
from parity_lib.suite.testing import assert_parity

ROOT = Path(__file__).parents[1]
HOSTILE = "<script>x</script> | [a](https://example.invalid) ![b](c) **d** `e` $f$ @g #1 &amp;"
PARAMETERS = 'model = "model"\ncandidate = "port.py:load"\nworkload = "cases.jsonl"\nsaved = "good"\nnote = ""'
STALL = """\
import os, pathlib, time
if (flag := os.environ.get("STALL")) and not os.path.exists(flag):
    pathlib.Path(flag + ".new").write_text(os.environ["WORKER"])
    os.rename(flag + ".new", flag)
    time.sleep(600)
print("ran on", os.environ.get("WORKER"))"""
FINISH = """\
import parity_lib as parity
import port
parity.Report(globals()).finish(parity.judge(parity.load_evidence(saved)))"""
PLAN = """\
- {name: gone, notebook: own.ipynb, parameters: {workload: gone.csv}}
- {name: good, notebook: own.ipynb, needs: table.bin}
- name: bad
  notebook: own.ipynb
  prepare: python build.py build/bad
  parameters: {saved: build/bad}
  expect: different
"""
FILES = {
    "reports.yml": PLAN,
    "build.py": "import shutil, sys\nshutil.copytree('bad', sys.argv[1], dirs_exist_ok=True)\n",
    "port.py": "import helper\ndef load(model): ...\n",
    "helper.py": "def late():\n    from kernels import fused\n",
    "kernels/__init__.py": "",
    "kernels/fused.cu": "",
    "cases.jsonl": '{"prompt": "a", "grammar": "schema.json"}\n',
    "schema.json": "{}",
    "table.bin": "",
    "model/config.json": "{}",
    "model/model.safetensors": "",
}


def parity(*arguments):
    """The command's status and what it printed, without the cost of a process."""
    options, printed = build_parser().parse_args(map(str, arguments)), io.StringIO()
    with contextlib.redirect_stdout(printed):
        return options.command(options), printed.getvalue()


def append(path, text=" "):
    path.write_bytes(path.read_bytes() + text.encode())


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def results():
    """Real evidence, of a port that is right and of one that is wrong."""
    return {name: judge(load_evidence(ROOT / "outputs" / of)) for name, of in (("good", "mlx"), ("bad", "mlx-resaved"))}


@pytest.fixture(scope="module")
def fresh(tmp_path_factory, results):
    """A project whose notebook judges saved evidence, which names the project's stand-in for a checkpoint."""
    folder = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    cells = [nbformat.v4.new_code_cell(source) for source in (PARAMETERS, STALL, FINISH)]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "own.ipynb")
    model = Checkpoint("model", folder / "model")
    for name, result in results.items():
        evidence = result.evidence.model_copy(deep=True)
        evidence.parameters["candidate_model"] = None
        evidence.candidate.engine = HOSTILE
        for side in (evidence.reference, evidence.candidate):
            side.model = "model"
            side.fingerprints |= {"weights": model.fingerprint(), "tokenizer": model.tokenizer_fingerprint()}
        publish(folder / name, result_files(judge(evidence), {}))
    return folder


@pytest.fixture(scope="module")
def first_run(fresh, tmp_path_factory):
    folder = Path(shutil.copytree(fresh, tmp_path_factory.mktemp("first") / "project"))
    return folder, *parity("run", folder / "reports.yml", "--summary", folder / "summary.md")


@pytest.fixture
def project(first_run, tmp_path):
    """After its first run, and in another place, as after a clone."""
    return Path(shutil.copytree(first_run[0], tmp_path / "clone", ignore=shutil.ignore_patterns("*.html", "build")))


@pytest.fixture
def no_kernel(monkeypatch):
    def refuse(*_):
        raise ParityError("would run")

    monkeypatch.setattr(local, "run_notebook", refuse)


def test_it_goes_on_after_a_failure_and_exits_with_the_worst(first_run):
    folder, status, printed = first_run
    assert status == 2
    assert re.findall(r"^(\w+: [^:]+):", printed, re.MULTILINE) == [
        "gone: could not run",
        "good: equivalent",
        "bad: different, as expected",
    ]
    assert "2 of 3 as expected; 1 could not run" in printed
    assert sorted(path.name for path in (folder / "outputs").iterdir()) == ["bad", "good"]
    assert not any(str(folder).encode() in data for data in contents(folder / "outputs").values())


@pytest.mark.parametrize(
    ("ends", "status"),
    [
        ([("identical", "equivalent"), ("different", "different")], 0),
        ([("equivalent", "equivalent"), ("inconclusive", "equivalent")], 3),
        ([("inconclusive", "equivalent"), ("different", "equivalent")], 1),
        ([("different", "equivalent"), (None, "different")], 2),
        ([("equivalent", "different")], 1),
        ([("equivalent", "identical")], 1),
        ([("inconclusive", "different")], 3),
        ([], 2),
    ],
)
def test_the_order_of_results(ends, status):
    assert worst_status(Outcome(name="a", verdict=got, expect=expect, sentence="") for got, expect in ends) == status


def test_a_report_that_is_up_to_date_is_skipped_and_its_verdict_still_counts(first_run, project, no_kernel):
    status, printed = parity("run", project / "reports.yml", "--skip", "gone")
    assert (status, printed.count("(up to date)")) == (0, 2)
    before, after = contents(first_run[0] / "outputs"), contents(project / "outputs")
    assert before.keys() == after.keys()
    assert all(before[name] == after[name] for name in before if not name.endswith(".html"))
    replace(project / "reports.yml", "  expect: different\n", "")
    status, printed = parity("run", project / "reports.yml", "--only", "bad")
    assert (status, "bad: different (up to date)" in printed) == (1, True)
    assert "would run" in parity("run", project / "reports.yml", "--only", "good", "--force")[1]


def another_report(project, _):
    shutil.copy(project / "outputs/good" / stamp.STAMP_FILE, project)
    shutil.copytree(project / "outputs/bad", project / "outputs/good", dirs_exist_ok=True)
    shutil.copy(project / stamp.STAMP_FILE, project / "outputs/good")


CHANGES = {
    "the entry has": lambda at, _: replace(at / "reports.yml", "needs:", "parameters: {note: b}, needs:"),
    '"own.ipynb" has': lambda at, _: replace(at / "own.ipynb", "ran on", "ran at"),
    '"model" has': lambda at, _: append(at / "model/model.safetensors"),
    '"cases.jsonl" has': lambda at, _: append(at / "cases.jsonl", '"b"'),
    **{
        f'"{name.partition("/")[0]}" has': lambda at, _, name=name: append(at / name, "\n")
        for name in ("port.py", "helper.py", "kernels/fused.cu", "schema.json", "table.bin")
    },
    "parity's code has": lambda _, patch: patch.setattr(sources, "fingerprint_parts", lambda _: "other"),
    '"mlx" has': lambda _, patch: patch.setattr(
        stamp, "environment", lambda real=stamp.environment: real() | {"mlx": "9"}
    ),
    'the checkpoint "model" has': lambda at, patch: patch.setattr(  # as when the hub has a newer revision
        stamp, "find_checkpoint", lambda *_: append(at / "model/model.safetensors")
    ),
    "is not on this machine": lambda _, patch: patch.setattr(sources, "_on_disk", lambda *_: None),
    "arrays.safetensors has changed": lambda at, _: append(at / "outputs/good/evidence/arrays.safetensors"),
    "report.ipynb was edited": lambda at, _: replace(at / "outputs/good/report.ipynb", "ran on None", "ran"),
    "no report yet": lambda at, _: append(at / "outputs/good/verdict.json", "<<<<<<< HEAD"),
    "no readable parity-entry.json": lambda at, _: (at / "outputs/good" / stamp.STAMP_FILE).unlink(),
    "another run has replaced": another_report,
    "a live server can": lambda at, _: replace(at / "reports.yml", "needs:", "parameters: {note: vllm}, needs:"),
    "live server": lambda at, _: replace(
        at / "reports.yml", "needs:", "parameters: {note: 'http://a.invalid'}, needs:"
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_any_change_makes_it_run_again(project, no_kernel, monkeypatch, capsys, reason):
    CHANGES[reason](project, monkeypatch)
    assert "good: could not run: would run" in parity("run", project / "reports.yml", "--only", "good")[1]
    assert reason in capsys.readouterr().err


def test_a_change_in_what_prepare_reads_makes_it_run_again(project, no_kernel, capsys):
    append(project / "bad/verdict.json")
    assert parity("run", project / "reports.yml", "--only", "bad")[0] == 2
    assert '"build/bad" has changed' in capsys.readouterr().err


def test_imports_are_followed_into_editable_installs_and_doubt_counts(tmp_path, monkeypatch):
    (tmp_path / "src/fastlib").mkdir(parents=True)
    (tmp_path / "src/fastlib/__init__.py").write_text("import json, yaml, nowhere_to_be_found\nraise SystemExit")
    monkeypatch.syspath_prepend(tmp_path / "src")
    monkeypatch.chdir(tmp_path)
    found = inputs.find_inputs(Entry(name="a", notebook="torch", parameters={"candidate": "fastlib.port:load"}))
    assert found.paths == {"module fastlib": tmp_path / "src/fastlib"}
    assert found.libraries["module yaml"].startswith(yaml.__version__)
    assert '"nowhere_to_be_found"' in found.unknown[0]


@pytest.mark.parametrize(
    "source",
    [
        "class A:\n def f(self):\n  with a:\n   import yaml, numpy",
        "try: pass\nexcept E: import yaml\nfinally: import numpy",
        "match a:\n case 1: import yaml\nif a: pass\nelse: import numpy",
    ],
)
def test_an_import_is_found_in_any_block(tmp_path, source):
    (found := Dependencies()).follow(source, "port.py", tmp_path)
    assert set(found.libraries) == {"module yaml", "module numpy"}


def test_a_checkpoint_s_file_does_not_stand_for_a_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/model.safetensors").touch()
    (tmp_path / "port.py").write_text("from model import load")
    entry = Entry(name="a", notebook="torch", parameters={"model": "weights", "candidate": "port.py:load"})
    assert '"model", which was not found' in inputs.find_inputs(entry).unknown[0]


def test_a_report_that_was_made_here_is_not_one_from_a_gpu(project):
    folder = project / "outputs/good"
    on_a_gpu = stamp.read_stamp(folder).model_copy(update={"resource": "GPU"})
    reasons = stamp.reasons_to_run(Entry(name="good", notebook="own.ipynb", parameters={}), {}, on_a_gpu, folder)
    assert next(reasons) == 'its report was not made on a worker with "GPU"'


def test_an_engine_s_library_counts_when_it_changes_under_one_version(tmp_path, monkeypatch):
    def made_from():
        dependencies._distributions.cache_clear()
        entry = Entry(name="a", notebook="mlx")
        return stamp.take_stamp(entry, {}, inputs.find_inputs(entry))

    monkeypatch.delitem(sys.modules, "mlx_lm", raising=False)
    monkeypatch.setattr(metadata, "packages_distributions", lambda: {"mlx_lm": ["fork"]})
    monkeypatch.setitem(engines(), "mlx", Engine("mlx", "", needs=("mlx_lm",)))
    monkeypatch.setitem(engines(), "torch", Engine("torch", ""))
    for folder, changing in (("checkout", "mlx_lm/__init__.py"), ("site-packages", "fork-1.dist-info/RECORD")):
        for name, text in {"mlx_lm/__init__.py": "", "fork-1.dist-info/METADATA": "Version: 1", changing: ""}.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path / folder)
        before = made_from()
        assert made_from() == before
        append(tmp_path / folder / changing, "mlx_lm/rope.py,sha256=other,1")
        assert made_from() != before
    dependencies._distributions.cache_clear()


def test_a_file_of_the_user_s_is_not_replaced(project, no_kernel):
    (project / "outputs/gone").mkdir()
    (project / "outputs/gone/verdict.json").write_text("mine")
    assert "is in the way" in parity("run", project / "reports.yml", "--only", "gone")[1]
    assert (project / "outputs/gone/verdict.json").read_text() == "mine"


def test_options_go_with_their_kind_of_run(project):
    for arguments in (["torch", "--wait", "0"], [project / "reports.yml", "-p", "limit", "3"]):
        with pytest.raises(ParityError, match="is for"):
            parity("run", *arguments)
    assert parity("run", project / "reports.yml", "--list")[1].endswith("bad: own.ipynb -p saved build/bad\n")


def test_a_server_is_started_awaited_and_stopped(tmp_path):
    (tmp_path / "health").touch()
    with serving(["python", "-m", "http.server", "--bind", "127.0.0.1", "-d", str(tmp_path), "{port}"]) as port:
        assert requests.get(f"http://127.0.0.1:{port}/health", proxies={"http": ""}).ok
        (server,) = [child for child in psutil.Process().children() if "http.server" in child.cmdline()]
    assert not server.is_running()


def test_a_program_that_fails_says_why():
    with pytest.raises(ParityError, match="status 1 as it started: ⟦no such model"):
        serving(["python", "-c", "exit('no such model')", "{port}"]).__enter__()
    with pytest.raises(ParityError, match="status 1: ⟦full"):
        prepare(["python", "-c", "exit('full')"])
    with pytest.raises(ParityError, match='cannot start "no-such-program"'):
        prepare(["no-such-program"])


def rendered(markdown):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))


def assert_stays_text(page):
    assert HOSTILE in page.text.replace("\u200b", "")
    assert not {"script", "img"} & set(page.tags)
    assert not any("example" in address for address in page.addresses)


def test_the_index_and_the_site_are_built_from_the_committed_files(project):
    (project / "outputs/good").rename(project / "outputs/a (b) #1")
    assert (
        parity("index", project / "outputs")[0] == parity("index", project / "outputs", "--site", project / "s")[0] == 0
    )
    readme, site = rendered((project / "outputs/README.md").read_text()), Page((project / "s/index.html").read_text())
    assert readme.addresses == ["bad/report.ipynb", "a%20%28b%29%20%231/report.ipynb"]
    assert site.addresses == ["data:,", "reports/bad.html", "reports/a%20%28b%29%20%231.html"]
    assert all("1 of 2 reports did not pass: bad (different, as expected)." in page.text for page in (readme, site))
    assert "../index.html" in Page((project / "s/reports/bad.html").read_text()).addresses
    for page in (readme, site, Page((project / "s/reports/bad.html").read_text())):
        assert_stays_text(page)

    replace(project / "outputs/bad/verdict.json", '"verdict": "different"', '"verdict": "identical"')
    assert parity("index", project / "outputs", "--site", project / "s")[0] == 2
    assert "identical" not in (text := Page((project / "s/index.html").read_text()).text) and "damaged" in text
    assert not (project / "s/reports/bad.html").exists()

    (project / "outputs/README.md").write_text("mine")
    with pytest.raises(ParityError, match="in the way"):
        parity("index", project / "outputs")


def test_the_summary_puts_the_worst_first_and_says_what_changed(project):
    text = (project / "summary.md").read_text()
    assert text.startswith("### parity: 2 of 3 as expected; 1 could not run\n")
    assert re.findall(r"^\| (\w+) \| [✓✗]", text, re.MULTILINE) == ["gone", "bad", "good"]
    assert_stays_text(rendered(text))
    assert "@g" not in text
    shutil.copytree(project / "outputs/good", project / "base/bad")
    status, text = parity("summary", project / "outputs", "--base", project / "base")
    assert status == 0
    assert "**bad**: The verdict went from equivalent to different." in text and "**good** is new." in text


def test_a_summary_fits_a_comment_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("API_KEY", "open-sesame")
    sentence = f"/home/someone/model open-sesame {'@a' * 900}"
    text = summarize({Path(str(n)): Outcome(name=str(n), sentence=sentence) for n in range(500)}, {})
    assert len(text) < 65_536 and "Left out: " in text
    assert "someone" not in text and "open-sesame" not in text


def test_assert_parity_says_enough_to_act_on(results):
    good, bad = results["good"], results["bad"]
    assert assert_parity(good) is good and assert_parity(bad, expect="different") is bad
    with pytest.raises(AssertionError) as failure:
        assert_parity(bad)
    worst = bad.worst_cases().iloc[0]
    for part in (bad.sentence, "forward pass (float32): different", worst["case"], repr(worst["after"]), "dtype="):
        assert part in str(failure.value)
    for expect in ("different", "identical"):
        with pytest.raises(AssertionError, match=f"expected {expect}, got equivalent"):
            assert_parity(good, expect=expect)
    with pytest.raises(ParityError, match="candidate="):
        assert_parity(model="some/model")


def test_assert_parity_runs_a_check_and_too_little_evidence_fails(llama):
    import transformers

    def load(model, dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager")

    with pytest.raises(AssertionError, match="got inconclusive"):
        assert_parity(model=llama, candidate=load, workload="quick", limit=2, dtype="float32", max_tokens=2)


@pytest.mark.parametrize("path", sorted((ROOT / ".github/workflows").glob("*.yml")), ids=lambda path: path.name)
class TestWorkflows:
    def test_it_passes_actionlint(self, path):
        if not shutil.which("actionlint"):
            pytest.skip("actionlint is not on PATH")
        done = subprocess.run(["actionlint", path], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout

    def test_no_job_that_runs_the_repository_s_code_may_write(self, path):
        workflow = yaml.safe_load(path.read_text())
        for job in workflow["jobs"].values():
            if "write" in job.get("permissions", workflow["permissions"]).values():
                assert not any("checkout" in step.get("uses", "") for step in job["steps"])


class TestACluster:
    @pytest.fixture
    def scheduler(self):
        from distributed import LocalCluster

        options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
        with LocalCluster(n_workers=0, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options) as running:
            yield running

    @pytest.fixture
    def workers(self, scheduler, tmp_path):
        """Each in a process and a folder of its own. The first to run the notebook stalls in it."""
        started = {}
        for name, resource in {"plain": "DISK=1", "gpu-a": "GPU=1", "gpu-b": "GPU=1"}.items():
            (tmp_path / name).mkdir()
            started[name] = psutil.Popen(
                [
                    sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address, "--name", name,
                    "--resources", resource, "--host", "127.0.0.1", "--no-nanny", "--no-dashboard",
                    "--dashboard-address", "127.0.0.1:0", "--local-directory", tmp_path / name,
                ],
                cwd=tmp_path / name,
                env=os.environ | {"WORKER": name, "STALL": str(tmp_path / "stalled")},
            )  # fmt: skip
        try:
            scheduler.wait_for_workers(len(started), timeout=180)
            yield started
        finally:
            for process in started.values():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
                    process.wait()

    def test_a_report_comes_back_though_its_worker_is_killed(self, fresh, scheduler, workers, tmp_path):
        project = Path(shutil.copytree(fresh, tmp_path / "project"))
        (project / "reports.yml").write_text(
            "- {name: mac, notebook: own.ipynb, resource: apple}\n"
            "- {name: gpu, notebook: own.ipynb, resource: GPU, needs: bad, prepare: python build.py build/bad,\n"
            "   parameters: {saved: build/bad}, expect: different}\n"
            "- {name: next, notebook: own.ipynb, needs: [outputs/gpu, gone.bin]}\n"
        )
        orphans, over = [], threading.Event()

        def kill_in_mid_entry():
            while not over.wait(0.1):
                if (tmp_path / "stalled").exists():
                    victim = workers[(tmp_path / "stalled").read_text()]
                    orphans.extend(victim.children(recursive=True))
                    return victim.kill()
            return None

        threading.Thread(target=kill_in_mid_entry, daemon=True).start()
        arguments = ["run", project / "reports.yml", "--scheduler", scheduler.scheduler_address, "--wait", "1"]
        try:
            status, printed = parity(*arguments)
        finally:
            over.set()
        assert status == 2
        assert (
            'mac: could not run: no worker with the resource "apple" joined in 1 s (they offer: DISK, GPU)' in printed
        )
        assert re.search(r'gpu: different, as expected: .*next: could not run: it needs "gone.bin"', printed, re.DOTALL)
        (survivor,) = {"gpu-a", "gpu-b"} - {(tmp_path / "stalled").read_text()}
        assert f"ran on {survivor}" in (project / "outputs/gpu/report.html").read_text()
        assert not verify(project / "outputs/gpu").damaged and not (project / "build").exists()
        assert orphans and all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(orphans, 0)[1])

        status, printed = parity(*arguments, "--only", "gpu")
        assert (status, "(up to date)" in printed) == (0, True)

    def test_a_scheduler_that_is_lost_or_absent_is_not_waited_for(self, project, scheduler, monkeypatch):
        monkeypatch.setattr(cluster, "LEAST_SECONDS_TO_CONNECT", 0.3)
        with socket.socket() as closed, pytest.raises(ParityError, match="no Dask scheduler answers"):
            closed.bind(("127.0.0.1", 0))
            parity("run", project / "reports.yml", "--scheduler", f"127.0.0.1:{closed.getsockname()[1]}", "--wait", "0")
        threading.Timer(1.5, scheduler.close).start()
        status, printed = parity("run", project / "reports.yml", "--scheduler", scheduler.scheduler_address)
        assert (status, printed.count("was lost")) == (2, 3)

    def test_what_cannot_travel_gets_a_message(self, project, tmp_path, monkeypatch):
        def pack(**parameters):
            return bundles.pack(Entry(name="a", notebook="own.ipynb", parameters=parameters), project / "a", False)

        monkeypatch.chdir(project)
        (outside := tmp_path / "outside.jsonl").write_text(json.dumps("a"))
        with pytest.raises(ParityError, match="outside the folder of the plan"):
            pack(workload="../outside.jsonl")
        bundle = pack(workload=str(outside))
        assert {"own.ipynb", "port.py", "helper.py", "kernels/fused.cu", "model/config.json"} <= bundle.files.keys()
        assert not {"reports.yml", "table.bin", "cases.jsonl"} & bundle.files.keys()
        for change, message in ((append, "is another on the worker"), (Path.unlink, "is not on the worker")):
            change(outside)
            with pytest.raises(ParityError, match=message):
                bundles.unpack(bundle, tmp_path / "report")
        bundle.code = "other"
        with pytest.raises(ParityError, match="another version of parity"):
            bundles.unpack(bundle, tmp_path / "report")
        monkeypatch.setattr(bundles, "MOST_BYTES", 10_000)
        with pytest.raises(ParityError, match='with "good", its files are over'):
            pack()


def test_help_imports_nothing_heavy():
    code = "import sys, parity_lib.cli as cli; cli.build_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "pydantic", "yaml", "requests", "distributed"} & set(loaded)
