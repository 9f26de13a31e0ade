"""An index of a folder of reports: as Markdown for the repository, and as a static site with their pages."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from parity_lib.common.documents import DIGEST
from parity_lib.common.errors import COULD_NOT_RUN, ParityError
from parity_lib.common.privacy import scrub
from parity_lib.common.wording import count
from parity_lib.core.verdicts import EXIT_CODES, is_pass
from parity_lib.display.markdown import markdown_text
from parity_lib.display.pages import template
from parity_lib.report.folder import NOTEBOOK_FILE, VERDICT_FILE
from parity_lib.report.index_file import INDEX_FILE, MARK, is_ours
from parity_lib.report.notebooks import read_notebook
from parity_lib.report.render import to_html
from parity_lib.review.verify import reports_in, verify
from parity_lib.suite.outcome import BEST_TO_WORST, Outcome
from parity_lib.suite.stamp import read_stamp, read_verdict

PAGES = "reports"
MOST_NAMED = 8


def survey(root: Path) -> dict[Path, Outcome]:
    """Each report's verdict, once it is shown to follow from its evidence."""
    return {folder: _outcome(folder, relative_name(folder, root)) for folder in reports_in(root)}


def relative_name(folder: Path, root: Path) -> str:
    return root.resolve().name if folder == root else folder.relative_to(root).as_posix()


def _outcome(folder: Path, name: str) -> Outcome:
    found = verify(folder, page=False)  # the site builds its own
    if not found:
        return Outcome(name=name, trouble=found.state, sentence=scrub([*found.damaged, *found.overturned][0]))
    verdict, stamp = read_verdict(folder), read_stamp(folder)
    expect = stamp.expect if stamp and stamp.verdict == verdict[DIGEST] else "equivalent"
    return Outcome.of(name, verdict, expect=expect, remark=f"Stale: {'; '.join(found.stale)}." if found.stale else "")


def report_page(folder: Path, index: str | None = None) -> str:
    """The page of a report, from its committed notebook."""
    return to_html(read_notebook(folder / NOTEBOOK_FILE, as_run=True), read_verdict(folder), index)


def failures_first(reports: Mapping[Path, Outcome]) -> list[tuple[Path, Outcome]]:
    """Those that went against expectation, and then those that were expected not to pass."""

    def badness(outcome: Outcome) -> tuple[int, int]:
        found = EXIT_CODES[outcome.verdict] if outcome.verdict else COULD_NOT_RUN
        return BEST_TO_WORST.index(outcome.status), BEST_TO_WORST.index(found)

    return sorted(reports.items(), key=lambda pair: badness(pair[1]), reverse=True)


def headline(reports: Mapping[Path, Outcome]) -> str:
    """Such as "1 of 3 reports did not pass: port (different, as expected). The other 2 passed"."""
    failed = [each for _, each in failures_first(reports) if not (each.verdict and is_pass(each.verdict))]
    passed = len(reports) - len(failed)
    if not failed:
        return f"{passed} of {count(len(reports), 'report')} passed."
    names = [f"{each.name} ({each.label})" for each in failed[:MOST_NAMED]]
    names += [f"{len(failed) - MOST_NAMED} more"] if len(failed) > MOST_NAMED else []
    rest = f" The other {passed} passed." if passed else ""
    return f"{len(failed)} of {count(len(reports), 'report')} did not pass: {'; '.join(names)}.{rest}"


def finding(outcome: Outcome) -> str:
    return " ".join([outcome.sentence, *(f"Likeliest cause: {cause}" for cause in outcome.causes[:1])])


def write_markdown(root: Path, reports: dict[Path, Outcome]) -> Path:
    """It says nothing of staleness, which differs between machines and would itself go stale."""
    items = []
    for folder, outcome in failures_first(reports):
        target = folder / (NOTEBOOK_FILE if (folder / NOTEBOOK_FILE).is_file() else VERDICT_FILE)
        link = f"[{markdown_text(outcome.name)}]({quote(target.relative_to(root).as_posix())})"
        items.append(f"- {link}: **{markdown_text(outcome.label)}**. {markdown_text(finding(outcome))}")
    lines = [MARK, "", "# Reports", "", markdown_text(headline(reports)), "", *items, ""]
    lines.append("`parity verify` recomputes each verdict from its evidence, with no model or network.")
    _replace({root / INDEX_FILE: "\n".join(lines)})
    return root / INDEX_FILE


def write_site(site: Path, reports: dict[Path, Outcome]) -> Path:
    """A damaged report is listed as such and gets no page, since its notebook may show any verdict."""
    pages: dict[Path, str] = {}
    rows = []
    for folder, outcome in failures_first(reports):
        page = f"{PAGES}/{outcome.name}.html" if outcome.verdict and (folder / NOTEBOOK_FILE).is_file() else ""
        if page:
            index = "../" * page.count("/") + "index.html"
            pages[site / page] = f"{report_page(folder, index).rstrip()}\n{MARK}"
        rows.append((outcome, quote(page)))
    index = template(Path(__file__).with_name("index.html.j2")).render(rows=rows, headline=headline(reports))
    _replace(pages | {site / "index.html": f"{index}\n{MARK}"}, former=list((site / PAGES).rglob("*.html")))
    return site / "index.html"


def _replace(texts: dict[Path, str], former: Sequence[Path] = ()) -> None:
    for path in texts:
        if path.exists() and not is_ours(path):
            raise ParityError(f'"{path}" is in the way and parity index did not write it; move it')
    for path in former:
        if path not in texts and is_ours(path):
            path.unlink()
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n", encoding="utf-8")
