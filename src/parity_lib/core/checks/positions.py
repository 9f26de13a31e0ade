"""A block of evidence as one table: a row for each position, with its errors and its floor."""

import numpy as np
import pandas as pd

from parity_lib.common.arrays import Array
from parity_lib.common.precision import EPSILON, Precision
from parity_lib.core.checks.reading import Reading
from parity_lib.core.evidence.floor import rounding_error
from parity_lib.core.evidence.records import Comparison, Evidence, PassComparison
from parity_lib.core.evidence.trace import ANY_STOP, Errors

JUMP = 4.0
"""An error this many times the limit, at a router's tie, is a change of expert."""


def positions(evidence: Evidence, comparison: Comparison, pass_: PassComparison, reading: Reading) -> pd.DataFrame:
    """Each squared error `x` has its floor in `x_floor`. Errors are absent where no logits were shown."""
    table = _where(evidence, pass_).assign(weight=1.0, **({"has_logprobs": pass_.has_logprobs} if pass_.listed else {}))
    floor, unit = _floor(evidence, comparison, pass_)
    table = table.assign(**{f"{name}_floor": values for name, values in _columns(floor).items()})
    if len(pass_.reference.router_margin):
        table["router_tie"] = pass_.reference.router_margin < evidence.thresholds.router_tie[comparison.precision]
    if pass_.error is not None:
        table = table.assign(**_columns(pass_.error))
        if items := reading.only_rounding.get((comparison.precision, pass_.pass_id)):
            _down_to_the_floor(table, table["item"].isin(items), list(_columns(pass_.error)))
        # One ill-conditioned position can outweigh thousands. Taking the lesser of the two sides favours neither.
        shared = np.minimum(table["logits"], table["logits_floor"])
        if "router_tie" in table and comparison.precision != "float32":  # there, either side alone may change experts
            shared = shared.mask(table["router_tie"], np.maximum(table["logits"], table["logits_floor"]))
        cap = evidence.thresholds.unstable * table["logits_floor"][pass_.has_logprobs].median()
        table["weight"] = cap / np.maximum(shared, cap)
    if pass_.spec.kind != "prefill":
        normalising = max(evidence.thresholds.normalising_error, reading.logprob_error)
        # An error in a token's log-probability is an error in its gaps to the others, weighted by their share.
        table = table.assign(**_decoding(pass_, table["gap_floor"].to_numpy() + normalising**2 + unit))
    excused = _after_router_ties(evidence, comparison, table)
    return table.assign(excused=excused | reading.excuse(pass_, table) if reading.excuse else excused)


def _down_to_the_floor(table: pd.DataFrame, rows: pd.Series, errors: list[str]) -> None:
    """In proportion, so that a few wrong logits still stand out from the others."""
    share = (table["logits_floor"] / table["logits"]).clip(upper=1).where(rows, 1)
    table[errors] = table[errors].mul(share, axis=0)
    table["kl"] = table["kl"].mask(rows, np.minimum(table["kl"], table["kl_floor"]))


def shown(table: pd.DataFrame) -> Array:
    """The rows with numbers: not that of a stop token which was left off, nor one for which nothing was listed."""
    if "has_logprobs" in table:
        return table["has_logprobs"].to_numpy()
    return (table["token"] != ANY_STOP).to_numpy() if "token" in table else np.ones(len(table), bool)


def _where(evidence: Evidence, pass_: PassComparison) -> pd.DataFrame:
    inputs = evidence.inputs
    spans = [item.span(inputs) for item in pass_.items]
    ranges = [np.array(inputs.positions(span)) for span in spans]
    cases = [inputs.case(item.case) for item in pass_.items]
    per_item = pd.DataFrame(
        {
            "item": range(len(cases)),
            "case": [case.id for case in cases],
            "group": [case.group for case in cases],
            "kind": [case.kind for case in cases],
            "request": [item.request for item in pass_.items],
            "batch_row": [item.row for item in pass_.items],
        }
    )
    per_item = per_item if per_item["request"].any() else per_item.drop(columns="request")
    table = per_item.loc[per_item.index.repeat([len(rows) for rows in ranges])].reset_index(drop=True)
    return table.assign(position=np.concatenate(ranges), step=np.concatenate([rows - rows[0] for rows in ranges]))


def _columns(errors: Errors) -> dict[str, Array]:
    bands = errors.bands.astype(float)
    quarters = {f"band{index}": bands[:, index] for index in range(bands.shape[1]) if bands.shape[1] > 1}
    columns = {"kl": errors.kl, "logits": bands.mean(axis=1), "peak": errors.peak, "gap": errors.gap} | quarters
    return {name: values.astype(float) for name, values in columns.items()}


def _floor(evidence: Evidence, comparison: Comparison, pass_: PassComparison) -> tuple[Errors, Array]:
    """The measured floor, raised to what it costs merely to write the logits down at this precision."""

    def rounding(size: Array, precision: Precision) -> Array:
        """The variance of rounding a number of this size."""
        return rounding_error(size.clip(*evidence.thresholds.logit_range[precision]), precision) ** 2

    traces = (pass_.reference, pass_.candidate or pass_.reference)
    expected, top = (np.nan_to_num(trace.top_logits[:, 0], posinf=0, neginf=0).astype(float) for trace in traces)
    # A constant added to all logits costs digits only in the format that they come out in.
    offset, written = np.abs(top - expected), comparison.outputs or comparison.precision
    bulk = np.maximum(
        rounding(offset + np.minimum(offset, np.abs(expected)), written), rounding(0 * top, comparison.precision)
    )
    unit = np.maximum(
        rounding(np.abs(expected), comparison.precision), rounding(np.maximum(np.abs(top), offset), written)
    )
    with np.errstate(invalid="ignore"):
        undecided = np.nan_to_num(1 - np.exp(2 * pass_.reference.top_logprobs).sum(axis=1)).clip(EPSILON["float32"])
    bands = np.broadcast_to(bulk[:, None], pass_.floor.bands.shape)
    floors = [pass_.floor, Errors(kl=unit * undecided / 2, bands=bands, peak=4 * unit, gap=4 * unit)]

    # With lossy weights that the reference cannot hold, the only yardstick is the candidate's own forward pass.
    forward = comparison.find("forward")
    if comparison.weights == "unknown" and forward is not None and forward.error is not None:
        mean = forward.error.where(forward.has_logprobs).averaged(len(unit))
        floors.append(mean.model_copy(update={"bands": np.broadcast_to(mean.bands, bands.shape)}))
    return Errors.largest(floors), unit


def _decoding(pass_: PassComparison, floor: Array) -> dict[str, Array]:
    reference, tokens = pass_.reference, np.array([token for item in pass_.items for token in item.targets])
    with np.errstate(invalid="ignore"):
        behind = reference.top_logits[:, 0].astype(float) - reference.target_logits
    columns = {"token": tokens, "expected": reference.top_ids[:, 0], "behind": behind}
    if pass_.listed or all(item.logprobs is not None for item in pass_.items):
        given, reported = (
            np.isfinite(pass_.listed.chosen) if pass_.listed else tokens != ANY_STOP,
            np.zeros(len(tokens)),
        )
        own = (value for item in pass_.items for value in item.logprobs or [])
        reported[given] = pass_.listed.chosen[given] if pass_.listed else list(own)
        error = np.where(given, reported + behind + reference.log_total, 0.0)
        columns |= {
            "reported": reported,
            "logprob": np.nan_to_num(error, posinf=0, neginf=0) ** 2,
            "logprob_floor": floor,
        }
    return columns


def _after_router_ties(evidence: Evidence, comparison: Comparison, table: pd.DataFrame) -> Array:
    """In float32 the floor rarely holds a change of expert, so one that begins at a tie is set aside with its wake.

    In 16 bits the stock path changes experts as often as the candidate does, and the floor covers it.
    """
    nothing = np.zeros(len(table), bool)
    if comparison.precision != "float32" or not {"router_tie", "logits"} <= set(table):
        return nothing
    jumped = table["logits"] > (JUMP * evidence.thresholds.ratio["float32"]) ** 2 * table["logits_floor"]
    jumped &= shown(table)
    since = jumped.groupby(table["item"]).cummax()
    first = since & (since.groupby(table["item"]).cumsum() == 1)
    tied = table.loc[first & table["router_tie"], "item"]
    if len(tied) > evidence.thresholds.most_router_ties * table["item"].nunique():
        return nothing
    return (since & table["item"].isin(tied)).to_numpy()
