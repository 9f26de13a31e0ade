import gc
import json
import shutil
from pathlib import Path

import pytest
import tiny

import parity_lib

PLANTS = Path(__file__).with_name("plants.py")
gc.set_threshold(100_000)  # with torch and transformers imported, frequent collections are slow


def pytest_addoption(parser):
    parser.addoption("--model-seed", type=int, default=0, metavar="N", help="build the tiny models from another seed")


def pytest_configure(config):
    tiny.SEED = config.getoption("--model-seed")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Most tests ask only for the verdict. Those of the diagnosis pass diagnose=True."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARITY_DIAGNOSE", "0")
        patch.setenv("PARITY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    return tiny.drafter(tmp_path_factory.mktemp("models") / "drafter")


@pytest.fixture(scope="session")
def sensitive(tmp_path_factory):
    return tiny.sensitive(tmp_path_factory.mktemp("models") / "sensitive")


@pytest.fixture(scope="session")
def partly_right(sensitive, tmp_path_factory):
    """A drafter for `sensitive`."""
    return tiny.partly_right(sensitive, tmp_path_factory.mktemp("models") / "partly-right")


@pytest.fixture
def llama_copy(llama, tmp_path):
    return Path(shutil.copytree(llama, tmp_path / "copy"))


@pytest.fixture(scope="session")
def check(llama):
    """`parity_lib.check` on the tiny Llama and the quick workload, as a quick check, unless told otherwise."""
    return lambda candidate, **more: parity_lib.check(
        **{"model": llama, "workload": "quick", "quick": True} | more, candidate=candidate
    )


@pytest.fixture(scope="session")
def eager(check):
    """An honest result."""
    return check("torch+eager", latency=True)


@pytest.fixture
def workload(tmp_path):
    def write(*cases):
        path = tmp_path / "cases.jsonl"
        path.write_text("\n".join(map(json.dumps, cases)))
        return str(path)

    return write


def verdicts(result):
    return {check.name: check.verdict for check in result.checks}


def failing(result):
    return {check.name for check in result.checks if check.verdict == "different"}


def reason(result, name):
    return next(check.reason for check in result.checks if check.name == name)


def noted(result, words):
    return any(words in note for note in result.notes)
