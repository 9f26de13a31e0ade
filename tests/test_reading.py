"""A report as a reviewer reads it: its order, its first screen, and figures that agree with their titles and tables."""

import ast
import itertools
import json
import re
import shutil
from functools import cache
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output
from test_candidates import scoring

import parity_lib
from parity_lib.common.wording import figure
from parity_lib.display import facets
from parity_lib.display.pages import Html, Table, nothing, remark
from parity_lib.display.theme import WIDTH, Plot
from parity_lib.report import figures, overview, tables
from parity_lib.report.index_file import MARK, index_above
from parity_lib.report.layout import arrange
from parity_lib.report.notebooks import shipped
from parity_lib.report.speed import faster_or_slower, speed
from parity_lib.techniques.prefix_cache import views as reuse
from parity_lib.techniques.prefix_cache.checks import reuse_analyses
from parity_lib.techniques.scoreboard import views as scoreboard

OUTPUTS, FAILING = Path(__file__).parents[1] / "outputs", Path(__file__).with_name("stored") / "failing"
PHONE_PIXELS = 358
NOTEBOOK_OF = {"decision": "laya", "sampling": "speculative"}


@cache
def saved(folder):
    return parity_lib.judge(parity_lib.load_evidence(folder))


def prose(text, *tags):
    return new_markdown_cell(text, metadata={"tags": list(tags)})


def showing(source, *values):
    bundles = [DisplayFormatter().format(value) for value in values]
    return new_code_cell(source, outputs=[new_output("display_data", data, metadata=more) for data, more in bundles])


def outline(cells):
    return [cell.source or [output.data["text/plain"] for output in cell.outputs] for cell in cells]


def test_a_published_report_leaves_out_what_does_not_apply_and_puts_the_method_last():
    cells = arrange(
        [
            prose("# Title"),
            showing("setup", remark("verdict")),
            prose("## Method\n\nHow.", "method"),
            showing("run"),
            prose("## At a glance", "summary"),
            showing("figure", remark("figure")),
            prose("## Absent\n\nIts prose."),
            showing("absent", nothing("No drafts.")),
            prose("## Partly\n\nOf the absent half."),
            showing("half", nothing("No samples.")),
            prose("Of the other half."),
            showing("other half", nothing("No samples."), remark("None differs.")),
        ],
        "../README.md",
    )
    assert outline(cells[:3]) == ["[← All reports](../README.md)", "# Title", ["verdict", "figure"]]
    assert re.findall(r"\(#(.*)\)", cells[3].source) == ["Partly", "Method"]
    assert outline(cells[4:8]) == ["## Partly", "Of the other half.", ["None differs."], "## Method"]
    code = [cell for cell in cells[8:] if cell.cell_type == "code"]
    assert outline(code) == ["setup", "run", "figure", "absent", "half", "other half"]
    assert not any(cell.outputs for cell in code)


def test_a_published_report_keeps_the_prose_that_its_user_added():
    cells = arrange(
        [
            prose("## Method", "method"),
            showing("run"),
            prose("## My setup\n\nTwo GPUs.", "method"),
            prose("## At a glance\n\nHow to read it.", "summary"),
            showing("figure", remark("figure")),
            prose("Do not ship this yet."),
        ]
    )
    assert outline(cells[:2]) == [["figure"], "Do not ship this yet."]
    assert outline(cells[3:7]) == ["## Method", "run", "## My setup", "Two GPUs."]


def test_a_notebook_with_no_method_keeps_its_order():
    cells = [prose("## Run\n\nIt runs."), showing("run"), prose("## Absent"), showing("absent", nothing("No."))]
    assert outline(arrange(cells)) == ["## Run", "It runs.", "run", "absent"]


def test_a_report_links_only_to_an_index_that_is_there(tmp_path):
    (tmp_path / "README.md").write_text("A project's own")
    assert index_above(tmp_path / "port") is None
    (tmp_path / "README.md").write_text(MARK)
    assert index_above(tmp_path / "port") == "../README.md"


def views_of(name, result, monkeypatch):
    """What a shipped notebook shows after its method, given the result."""
    shown, in_method = [], False
    monkeypatch.setattr(facets, "display", shown.append)
    names = {"result": result, "saved": result.evidence, "settings": result.evidence.settings}
    if name in ("architectures", "quantization"):
        names["table"] = result.architectures() if name == "architectures" else result.quantizations()
    for cell in nbformat.read(shipped()[name], 4).cells[2:-1]:
        if cell.source.startswith("## "):
            in_method = "method" in cell.metadata.get("tags", [])
        elif cell.cell_type == "code" and not in_method:
            module = ast.parse(cell.source.replace("report = parity.Report(globals())", ""))
            last = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else None
            exec(compile(module, name, "exec"), names)
            shown += [eval(compile(ast.Expression(last), name, "eval"), names)] if last else []
    return shown


def drawn_ticks(axis):
    low, high = sorted(axis.get_view_interval())
    ticks = [tick for tick in axis.get_major_ticks(len(axis.get_majorticklocs())) if low <= tick.get_loc() <= high]
    return [label for tick in ticks for label in (tick.label1, tick.label2) if label.get_visible() and label.get_text()]


def assert_legible(plot):
    plot._repr_png_()
    ticks = [drawn_ticks(axis) for panel in plot.axes for axis in (panel.xaxis, panel.yaxis)]
    for labels in ticks:
        for one, other in itertools.pairwise(labels):
            assert not one.get_window_extent().padded(-1).overlaps(other.get_window_extent()), (plot, one, other)
    for part in (*plot.texts, *plot.legends, *itertools.chain(*ticks)):
        box = part.get_window_extent()
        assert box.x0 >= -1 and box.x1 <= plot.bbox.x1 + 1, (plot, part)
    assert min(label.get_fontsize() for labels in ticks for label in labels) / 72 * PHONE_PIXELS / WIDTH > 8.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "folder",
    [path.parent for path in (*sorted(OUTPUTS.glob("*/verdict.json")), *sorted(FAILING.glob("*/verdict.json")))],
    ids=lambda folder: f"{folder.parent.name}/{folder.name}",
)
def test_every_view_is_made_for_a_reader_and_fits_a_phone(folder, monkeypatch):
    usual = folder.name if folder.name in shipped() else NOTEBOOK_OF.get(folder.name, "torch")
    name = json.loads((folder / "verdict.json").read_bytes()).get("notebook", {}).get("name", usual)
    views = [*views_of(name, saved(folder), monkeypatch), overview.summary(saved(folder))]
    assert all(hasattr(view, "_repr_html_") or isinstance(view, Plot) for view in views)
    for view in views:
        if isinstance(view, Plot):
            assert_legible(view)
        if isinstance(view, Plot | Html):
            assert not re.search(r"\b(nan|None)\b(?! of)", repr(view) if isinstance(view, Plot) else view.html)


@pytest.mark.parametrize(
    ("bounds", "words"),
    [((0.5, 0.4, 0.8), "2× faster (95% CI 1.25–2.5)"), ((4, 3, 5), "4× slower"), ((0.8, 0.5, 1.25), "no clear")],
)
def test_speed_is_claimed_only_beyond_its_interval(bounds, words):
    assert faster_or_slower(dict(zip(("ratio", "low", "high"), bounds, strict=True))).startswith(words)


@pytest.mark.parametrize(
    ("name", "baseline"),
    [
        ("mlx", "stock torch"),
        ("cache", "empty cache"),
        ("grammar", "unconstrained decoding"),
        ("speculative", "plain decoding"),
        ("server", "not timed"),
    ],
)
def test_speed_names_its_baseline(name, baseline):
    assert baseline in speed(saved(OUTPUTS / name))


def test_the_first_screen_has_the_figures_of_quality():
    result = saved(OUTPUTS / "mlx-resaved")
    page, quality = overview.summary(result).html, result.quality().iloc[0]
    top1, kl = re.search(r"Top-1 agreement with the reference is ([\d.]+)%.* mean KL is (\S+) nats", page).groups()
    assert (float(top1) / 100, float(kl)) == pytest.approx((quality.top1, quality.kl), rel=0.05)
    assert "× slower" in page and "RoPE base" in page


def test_without_a_forward_pass_quality_is_that_of_greedy_decoding():
    result = saved(OUTPUTS / "speculative")
    quality = result.quality().iloc[0]
    assert quality.path == "decoding alone"
    assert f"on {quality.tokens:,} positions (decoding alone, {quality.precision})" in overview.summary(result).html


def test_speculation_that_was_timed_against_the_stock_path_says_so():
    evidence = parity_lib.load_evidence(OUTPUTS / "speculative")
    evidence.timings = [each.model_copy(update={"work": "the stock path"}) for each in evidence.timings]
    assert speed(parity_lib.judge(evidence)).startswith("Against the stock path:")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("forward", "positions (forward pass, float32)."),
        ("cache", "positions (warm requests, float32)."),
        ("sampling", "top-1 choice (decoding alone, float32)."),
    ],
)
def test_agreement_names_the_one_pass_that_it_is_of(name, words):
    assert words in overview.summary(saved(FAILING / name)).html


def test_coverage_counts_only_the_cases_that_ran():
    assert "</b> 8 of the 14 cases of the workload" in overview.summary(saved(FAILING / "decoding")).html
    assert "</b> 14 cases of the workload" in overview.summary(saved(FAILING / "classifier")).html


def test_a_question_that_got_nan_does_not_pass_for_unchanged(check):
    result = check(scoring(lambda logits, _: logits * float("nan")), dtype="float32")
    assert "changed on 3 of 3 questions, counting 3 that got NaN" in overview.summary(result).html
    assert result.answers_by_type()["same answer as reference"].sum() == 0


def test_few_questions_are_called_few(eager):
    assert "only 3 questions" in repr(tables.too_few_questions(eager))
    assert not tables.too_few_questions(saved(OUTPUTS / "laya")).applies


def test_a_table_keeps_its_meaning_without_styles():
    page = re.sub(r' (style|class)="[^"]*"', "", tables.forks(saved(FAILING / "decoding"))._repr_html_())
    assert "<b>✗&nbsp;<span>defect</span></b>" in page and 'align="right"' in page
    assert "\u00a0the</code>" in Table(pd.DataFrame({"candidate": [" the"]}))._repr_html_()


def test_a_long_case_id_leaves_room_for_the_data(monkeypatch):
    monkeypatch.setattr(facets, "display", (shown := []).append)
    for panel, rows in facets.facets(pd.DataFrame({"case": ["a/" * 40, "b"], "rate": [1, 2]}), "Rates"):
        panel.barh(rows.case, rows.rate)
    assert_legible(shown[0])
    assert shown[0].axes[0].get_position().width > 0.4


def points(plot, label):
    return [line.get_xydata() for panel in plot.axes for line in panel.lines if line.get_label().startswith(label)]


def test_a_scoreboard_does_not_deny_the_faults_that_it_caught():
    result = saved(OUTPUTS / "faults-decoding")
    assert len(scoreboard.faults(result).frame) == 4
    assert not any(view(result).applies for view in (scoreboard.misses, scoreboard.peers, scoreboard.false_alarms))


def test_the_cache_s_figure_has_the_ratios_of_its_table():
    result = saved(OUTPUTS / "cache")
    plot = reuse.error_by_layer(result)
    for panel, each in zip(plot.axes, reuse_analyses(result.analyses), strict=True):
        largest = max(ratio for *_, comparison in each.pairs for ratio in comparison.ratios.values())
        assert f"{figure(largest)}× in {each.precision}" in repr(plot)
        assert max(max(line.get_ydata()) for line in panel.lines[1:]) == pytest.approx(largest)


def test_a_nan_is_never_drawn_within_the_limit(check):
    def one_nan(logits, _):
        logits[-1, 0] = float("nan")
        return logits

    result = check(scoring(one_nan), dtype="float32")
    board = saved(OUTPUTS / "faults")
    for plot in (figures.overview(result), scoreboard.margins(board)):
        assert np.concatenate(points(plot, "NaN"))[:, 0].min() > 6
    assert not figures.slices(result).applies and not figures.error_by_position(result).applies
    assert "NaN" in repr(figures.overview(result)) and "NaN" in overview.summary(result).html
    assert scoreboard.faults(board).frame.set_index("fault").at["float16_overflow", "error in 16 bits"] == "NaN or inf"


def test_a_figure_within_the_limit_says_so_if_the_verdict_is_not(eager):
    failed = parity_lib.judge(eager.evidence, [lambda _: parity_lib.Check("mine", "different", "no")])
    assert "another check" in repr(figures.overview(failed)) and "another check" not in repr(figures.overview(eager))


def test_a_fault_s_shifts_are_not_drawn_inside_the_band(monkeypatch):
    views = views_of("mlx", saved(OUTPUTS / "mlx-resaved"), monkeypatch)
    panel = next(view for view in views if "moves a probability" in repr(view)).axes[0]
    shifts = panel.collections[0].get_offsets()[:, 1]
    assert shifts.max() > 2 * panel.patches[0].get_height()


def test_an_exported_file_has_the_independent_cases_and_the_notes_of_its_report(tmp_path):
    report, copy = saved(OUTPUTS / "laya"), shutil.copy(OUTPUTS / "laya/evidence/laya.json", tmp_path)
    in_place, alone = (parity_lib.check(evidence=path) for path in (OUTPUTS / "laya/evidence/laya.json", copy))
    groups = [len({case.group for case in each.evidence.inputs.cases}) for each in (report, in_place, alone)]
    assert groups == [13] * 3
    assert report.evidence.notes and all(note in " ".join(in_place.notes) for note in report.evidence.notes)
    assert any("which weights" in note for note in alone.notes)
