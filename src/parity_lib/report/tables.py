"""The tables of a report. Each has its DataFrame in `.frame`."""

from typing import Any

import pandas as pd

from parity_lib.common.wording import count
from parity_lib.core.checks.result import Result
from parity_lib.core.evidence.records import Provenance
from parity_lib.core.plugins import plugins
from parity_lib.core.settings import parameters_of
from parity_lib.display.pages import MOST_ROWS, SHOWN_DIGITS, Table

MOST_COLUMNS = 12
NO_QUESTIONS = "No question was scored."


def answers_by_type(result: Result) -> Table:
    return Table(result.answers_by_type(), NO_QUESTIONS)


def flips(result: Result) -> Table:
    return Table(result.flips(), "No answer changed." if len(result.answers()) else NO_QUESTIONS)


def forks(result: Result, most_rows: int | None = MOST_ROWS) -> Table:
    tokens = sum(len(analysis.positions[pass_id]) for analysis in result.analyses for pass_id in analysis.forks)
    nothing = f"Each of the {count(tokens, 'generated token')} is the reference's first choice."
    found = result.forks()
    if len(found):  # side by side, all the columns would push the verdict off the page
        found["where"] = found["path"] + " (" + found["precision"] + "): " + found["case"] + ", step "
        found["where"] += found["step"].astype(str)
        found["text"] = found["after"] + "«" + found["candidate"] + "»" + found["then"]
        found = found.filter(["verdict", "gap", "floor", "tie up to", "where", "text", "reference", "from"])
    return Table(found, nothing if tokens else "Nothing was decoded.", most_rows)


def worst_cases(result: Result) -> Table:
    return Table(result.worst_cases(), "The candidate showed no logits for the workload.")


def provenance(result: Result) -> Table:
    evidence = result.evidence
    reference, candidate = describe_side(evidence.reference), describe_side(evidence.candidate)
    workload = evidence.inputs.fingerprints["workload"][:SHOWN_DIGITS]
    rows = [(name, reference.get(name, ""), candidate.get(name, "")) for name in reference | candidate]
    rows.append(("workload fingerprint", workload, workload))
    return Table(pd.DataFrame(rows, columns=["", "reference", "candidate"]), most_rows=None)


def parameters(result: Result) -> Table:
    """But for those of techniques that were not asked for."""
    settings, hidden = result.evidence.settings, {"candidate", "reference", "model"}
    hidden |= {name for each in plugins() if each.recorded and not settings.sets(each) for name in parameters_of(each)}
    shown = {name: str(value) for name, value in result.evidence.parameters.items() if name not in hidden}
    if len(shown) > MOST_COLUMNS:
        return Table(pd.DataFrame([{"parameters": ", ".join(f"{name} = {value}" for name, value in shown.items())}]))
    return Table(pd.DataFrame([shown]))


def describe_side(side: Provenance) -> dict[str, Any]:
    # A function may load or edit other weights than those of the checkpoint that it is handed.
    fingerprints = {
        f"{'checkpoint' if name == 'weights' else name} fingerprint": digest[:SHOWN_DIGITS]
        for name, digest in side.fingerprints.items()
    }
    versions = ", ".join(f"{name} {version}" for name, version in side.environment.items())
    described = {"engine": side.engine, "model": side.model, "device": side.device, "versions": versions}
    described |= {"commit": side.commit} if side.commit else {}
    return described | fingerprints | side.details
