"""What a result looks like in a notebook, and what is kept out of it."""

import subprocess
import sys

import nbformat
import pandas as pd
import plants
import pytest
from test_candidates import generating, scoring

from parity_lib.common.privacy import public_name, scrub
from parity_lib.display.facets import timed_runs
from parity_lib.display.pages import Table
from parity_lib.display.theme import panels
from parity_lib.report import figures, overview, tables
from parity_lib.report.render import clean

VIEWS = [
    figures.overview, figures.slices, figures.error_by_position,
    tables.answers_by_type, tables.flips, tables.forks, tables.worst_cases, tables.provenance, tables.parameters,
    overview.summary, overview.checks,
]  # fmt: skip


def shown(view):
    return view._repr_png_() if hasattr(view, "_repr_png_") else view._repr_html_()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "candidate",
    [plants.stock, generating(lambda generation, _: generation), scoring(lambda logits, _: logits * float("nan"))],
    ids=["no error at all", "tokens only", "all NaN"],
)
def test_every_view_shows_an_odd_result(check, candidate):
    result = check(candidate, dtype="float32")
    assert all(shown(view(result)) for view in VIEWS)
    assert result.verdict in result._repr_html_()


def test_tidy_tables_hold_the_computed_values(eager):
    moved = eager.answers().query("precision == 'bfloat16'")["candidate_vs_reference"].max()
    assert eager.deltas().query("precision == 'bfloat16' and path == 'candidate'")["delta"].max() == moved
    assert eager.turns().groupby(["work", "path"]).size().tolist() == [5] * 4
    assert all(row.low < row.ratio < row.high for row in eager.latency().itertuples())
    assert [len(timing.stock) for timing in eager.evidence.timings] == [5, 5]


def test_a_result_converts_to_frames_and_to_a_truth_value(eager, check):
    assert list(eager.to_frame()) == ["name", "verdict", "reason"]
    assert set(eager.positions()["path"]) == {"forward pass", "decoding alone", "decoding in a batch"}
    assert eager
    assert not check("torch+eager", limit=2, dtype="float32")


def test_timed_runs_have_a_bar_at_the_median_and_a_dot_each():
    rows = pd.DataFrame({"path": ["stock"] * 3 + ["candidate"] * 2, "milliseconds": [1, 2, 9, 4, 6]})
    with panels("Latency", 1, 1) as (_, (panel,)):
        timed_runs(panel, rows)
    assert [label.get_text() for label in panel.get_yticklabels()] == ["stock", "candidate"]
    assert [bar.get_width() for bar in panel.patches] == [2, 5]
    assert [dots.get_offsets().tolist() for dots in panel.collections] == [[[1, 0], [2, 0], [9, 0]], [[4, 1], [6, 1]]]


def test_seaborn_is_imported_only_once_it_is_used():
    code = """
import sys
from parity_lib.display.theme import panels, sns
from parity_lib.report import figures
with panels("A title", 1, 1) as (plot, _): pass
plot._repr_png_()
assert "seaborn" not in sys.modules and sns.barplot
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_table_spells_out_characters_that_cannot_be_seen():
    assert r"a\u200bb\u202e\n" in Table(pd.DataFrame({"text": ["a\u200bb\u202e\n"]}))._repr_html_()


def test_a_long_table_says_that_it_is_cut():
    assert "The first 12 of 40 rows" in Table(pd.DataFrame({"n": range(40)}))._repr_html_()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/home/someone/port/model.py", line 3', 'File "…/model.py", line 3'),
        ("cache_dir=/srv/models/a", "cache_dir=…/a"),
        ("see file:///srv/models/a", "see …/a"),
        ("https://bob:hunter2@example.org/a", "https://[secret]@example.org/a"),
        ("token hf_" + "x" * 30, "token [secret]"),
        ("key s3cr3t-value", "key [secret]"),
        ("https://example.org/a/b and org/model/x and 3/4/5", "https://example.org/a/b and org/model/x and 3/4/5"),
    ],
)
def test_scrub(text, expected, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "s3cr3t-value")
    assert scrub(text) == expected


def test_a_path_under_the_working_directory_becomes_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert public_name(str(tmp_path / "models" / "a")) == "models/a"
    assert public_name("../../home/alice/model") == "…/model"


def test_paths_typed_into_a_cell_are_shortened():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell('model = "/Users/Jane Doe/secret/model"')])
    clean(notebook, {})
    assert notebook.cells[0].source == 'model = "…/model"'
