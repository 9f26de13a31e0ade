"""The options of `parity verify` and `parity diff`. It imports little, so that `--help` answers at once."""

import argparse
from pathlib import Path
from typing import Any

DAMAGED, STALE = 1, 3
TABLES = ("checks", "slices", "positions", "forks", "answers", "latency")


def add_commands(commands: Any) -> None:
    verify = commands.add_parser(
        "verify",
        help="recompute a report from its evidence, with no model or network",
        epilog="Exit status: 0 verified or stale, 1 damaged or overturned, 2 no report there, 3 stale under --current.",
    )
    verify.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a report, or a folder of reports")
    verify.add_argument("--current", action="store_true", help="fail for a report that is stale, too")
    verify.add_argument(
        "-p",
        dest="where",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "PATH"),
        help="where the model, the workload, another parameter's file or the notebook is now",
    )
    verify.set_defaults(command=_verify)

    diff = commands.add_parser("diff", help="say what changed between two reports")
    diff.add_argument("before", metavar="DIR", help="the earlier report")
    diff.add_argument("after", metavar="DIR", help="the later one")
    diff.add_argument("--markdown", action="store_true", help="write tables for a pull request")
    diff.set_defaults(command=_diff)

    table = commands.add_parser("csv", help="print one of a report's tables for a spreadsheet")
    table.add_argument("folder", metavar="DIR", help="a report")
    table.add_argument("table", nargs="?", choices=TABLES, default="checks")
    table.set_defaults(command=_csv)


def _verify(options: argparse.Namespace) -> int:
    from parity_lib.common.errors import refuse_unknown
    from parity_lib.core.settings import all_parameters
    from parity_lib.review.verify import reports_in, verify

    where = dict(options.where)
    refuse_unknown(where, {**all_parameters(), "notebook": None})
    states = set()
    for folder in [report for given in options.folders for report in reports_in(given)]:
        print(repr(found := verify(folder, **where)), flush=True)
        states.add(found.state)
    return DAMAGED if states & {"damaged", "overturned"} else STALE if options.current and "stale" in states else 0


def _diff(options: argparse.Namespace) -> int:
    from parity_lib.review.diff import diff

    found = diff(options.before, options.after)
    print(found.markdown() if options.markdown else repr(found))
    return 0


def _csv(options: argparse.Namespace) -> int:
    from parity_lib.core.checks.judge import judge
    from parity_lib.core.evidence.storage import load_evidence
    from parity_lib.display.spreadsheets import to_csv

    result = judge(load_evidence(options.folder))
    print(to_csv(getattr(result, "to_frame" if options.table == "checks" else options.table)()), end="")
    return 0
