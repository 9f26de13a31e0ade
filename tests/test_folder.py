"""A report is replaced whole or not at all, and nothing else in its folder is touched."""

import errno
import os
import resource
import signal

import pytest

from parity_lib import ParityError
from parity_lib.report import folder as folders
from parity_lib.report.folder import RENDERED, claim, publish, verdict_file


def report(name, **more):
    files = {"report.html": name.encode(), "evidence/evidence.json": name.encode()}
    files |= {f"report.{suffix}": data for suffix, data in more.items()}
    return files | {"verdict.json": verdict_file({"format": "parity-verdict/1", "name": name}, dict.fromkeys(files))}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_user_s_files_stay_and_the_old_report_s_go(tmp_path):
    publish(tmp_path, report("old", ipynb=b"old"))
    own = {"notes.txt": b"mine", "evidence/photo.png": b"mine too"}
    for name, data in own.items():
        (tmp_path / name).write_bytes(data)
    publish(tmp_path, report("new"))
    assert contents(tmp_path) == report("new") | own


@pytest.mark.parametrize("name", ["report.html", "verdict.json", "evidence"])
def test_a_file_that_only_has_a_report_s_name_is_never_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for attempt in (lambda: claim(tmp_path, more=RENDERED), lambda: publish(tmp_path, report("new"))):
        with pytest.raises(ParityError, match="is in the way"):
            attempt()
    assert contents(tmp_path) == {name: b"mine"}


def test_a_notebook_that_the_previous_report_did_not_list_is_the_user_s(tmp_path):
    publish(tmp_path, report("old"))
    (tmp_path / "report.ipynb").write_text("mine")
    publish(tmp_path, report("new"))
    with pytest.raises(ParityError, match="is in the way"):
        publish(tmp_path, report("newer", ipynb=b"ours"))
    assert contents(tmp_path) == report("new") | {"report.ipynb": b"mine"}


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ParityError, match="is not a folder"):
        claim(tmp_path / "file" / "report")


@pytest.mark.parametrize("previous", [report("old"), {}], ids=["over a report", "into a new folder"])
def test_a_write_that_runs_out_of_room(tmp_path, previous):
    if previous:
        publish(tmp_path / "out", previous)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ParityError, match="what it held before is unchanged"):
            publish(tmp_path / "out", report("new", ipynb=b"x" * 2000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "out") == previous
    assert (tmp_path / "out").exists() == bool(previous)


def failing_move(monkeypatch, at, act):
    moves, move = [], folders._move

    def counted(source, target):
        moves.append(source)
        if len(moves) == at:
            act()
        move(source, target)

    monkeypatch.setattr(folders, "_move", counted)


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("at", range(1, 8))
def test_a_swap_that_fails_at_any_step_is_undone(tmp_path, monkeypatch, at):
    publish(tmp_path, report("old"))
    failing_move(monkeypatch, at, disk_full)
    with pytest.raises(ParityError, match="No space left"):
        publish(tmp_path, report("new", ipynb=b"new"))
    assert contents(tmp_path) == report("old")


@pytest.mark.parametrize("at", [2, 5])
def test_a_swap_that_is_killed_leaves_no_verdict_and_the_next_run_recovers(tmp_path, monkeypatch, at):
    publish(tmp_path, report("old"))
    if (child := os.fork()) == 0:
        failing_move(monkeypatch, at, lambda: os.kill(os.getpid(), signal.SIGKILL))
        publish(tmp_path, report("new"))
    os.waitpid(child, 0)
    assert not (tmp_path / "verdict.json").exists()
    claim(tmp_path)
    assert contents(tmp_path) == report("old")


def test_ctrl_c_during_the_swap_lets_it_finish(tmp_path, monkeypatch):
    publish(tmp_path, report("old"))
    failing_move(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    publish(tmp_path, report("new"))
    assert contents(tmp_path) == report("new")
