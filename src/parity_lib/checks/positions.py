"""A block of evidence as one table: a row for each position, with its errors and its floor."""

import numpy as np
import pandas as pd

from parity_lib.arrays import Array
from parity_lib.evidence.records import SCORING, Block, Evidence, Rung
from parity_lib.evidence.trace import ANY_STOP, Errors
from parity_lib.precision import EPSILON, Precision

JUMP = 4.0
"""An error this many times the limit, at a router's tie, is a change of expert."""


def positions(evidence: Evidence, rung: Rung, block: Block) -> pd.DataFrame:
    """Each squared error `x` has its floor in `x_floor`. Errors are absent where no logits were shown."""
    table = _where(evidence, block).assign(weight=1.0, **({"told": block.told} if block.listed else {}))
    floor, unit = _floor(evidence, rung, block)
    table = table.assign(**{f"{name}_floor": values for name, values in _columns(floor).items()})
    if len(block.reference.router_margin):
        table["router_tie"] = block.reference.router_margin < evidence.thresholds.router_tie[rung.precision]
    if block.error is not None:
        table = table.assign(**_columns(block.error))
        # One ill-conditioned position can outweigh thousands. Taking the lesser of the two sides favours neither.
        shared = np.minimum(table["logits"], table["logits_floor"])
        if "router_tie" in table and rung.precision != "float32":  # there, either side alone may change experts
            shared = shared.mask(table["router_tie"], np.maximum(table["logits"], table["logits_floor"]))
        cap = evidence.thresholds.unstable * table["logits_floor"][block.told].median()
        table["weight"] = cap / np.maximum(shared, cap)
    if block.mode not in SCORING:
        table = table.assign(**_decoding(evidence, block, table["gap_floor"].to_numpy(), unit))
    return table.assign(
        excused=_after_router_ties(evidence, rung, table) | after_doubtful_splits(evidence, block, table)
    )


def shown(table: pd.DataFrame) -> Array:
    """The rows with numbers: not that of a stop token which was left off, nor one that a server left untold."""
    if "told" in table:
        return table["told"].to_numpy()
    return (table["token"] != ANY_STOP).to_numpy() if "token" in table else np.ones(len(table), bool)


def _where(evidence: Evidence, block: Block) -> pd.DataFrame:
    inputs = evidence.inputs
    spans = [item.span(inputs) for item in block.items]
    ranges = [np.array(inputs.positions(span)) for span in spans]
    cases = [inputs.cases[item.case] for item in block.items]
    per_item = pd.DataFrame(
        {
            "item": range(len(cases)),
            "case": [case.id for case in cases],
            "group": [case.group for case in cases],
            "kind": [case.kind for case in cases],
            "request": [item.request for item in block.items],
            "batch_row": [item.row for item in block.items],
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


def _floor(evidence: Evidence, rung: Rung, block: Block) -> tuple[Errors, Array]:
    """The measured floor, raised to what it costs merely to write the logits down at this precision."""

    def rounding(size: Array, precision: Precision) -> Array:
        """The variance of rounding a number of this size."""
        return (EPSILON[precision] * size.clip(*evidence.thresholds.logit_range[precision]) / 4) ** 2

    traces = (block.reference, block.candidate or block.reference)
    expected, top = (np.nan_to_num(trace.top_logits[:, 0], posinf=0, neginf=0).astype(float) for trace in traces)
    # A constant added to all logits costs digits only in the format that they come out in.
    offset, written = np.abs(top - expected), rung.outputs or rung.precision
    bulk = np.maximum(
        rounding(offset + np.minimum(offset, np.abs(expected)), written), rounding(0 * top, rung.precision)
    )
    unit = np.maximum(rounding(np.abs(expected), rung.precision), rounding(np.maximum(np.abs(top), offset), written))
    with np.errstate(invalid="ignore"):
        undecided = np.nan_to_num(1 - np.exp(2 * block.reference.top_logprobs).sum(axis=1)).clip(EPSILON["float32"])
    bands = np.broadcast_to(bulk[:, None], block.floor.bands.shape)
    floors = [block.floor, Errors(kl=unit * undecided / 2, bands=bands, peak=4 * unit, gap=4 * unit)]

    # With lossy weights that the reference cannot hold, the only yardstick is the candidate's own forward pass.
    forward = rung.block("forward")
    if rung.weights == "unknown" and forward is not None and forward.error is not None:
        mean = forward.error.where(forward.told).averaged(len(unit))
        floors.append(mean.model_copy(update={"bands": np.broadcast_to(mean.bands, bands.shape)}))
    return Errors.largest(floors), unit


def _decoding(evidence: Evidence, block: Block, gap_floor: Array, unit: Array) -> dict[str, Array]:
    reference, tokens = block.reference, np.array([token for item in block.items for token in item.targets])
    with np.errstate(invalid="ignore"):
        behind = reference.top_logits[:, 0].astype(float) - reference.target_logits
    columns = {"token": tokens, "expected": reference.top_ids[:, 0], "behind": behind}
    if block.listed or all(item.logprobs is not None for item in block.items):
        given, reported = (
            np.isfinite(block.listed.chosen) if block.listed else tokens != ANY_STOP,
            np.zeros(len(tokens)),
        )
        own = (value for item in block.items for value in item.logprobs or [])
        reported[given] = block.listed.chosen[given] if block.listed else list(own)
        error = np.where(given, reported + behind + reference.log_total, 0.0)
        # An error in a token's log-probability is an error in its gaps to the others, weighted by their share.
        floor = gap_floor + _normalising_error(evidence) ** 2 + unit
        columns |= {
            "reported": reported,
            "logprob": np.nan_to_num(error, posinf=0, neginf=0) ** 2,
            "logprob_floor": floor,
        }
    return columns


def _normalising_error(evidence: Evidence) -> float:
    """A server may add up the whole vocabulary in float32, a token at a time, and round the result."""
    thresholds, served = evidence.thresholds, evidence.server
    if served is None:
        return thresholds.normalising_error
    written = 10.0**-served.decimals / 12**0.5 if served.decimals else 0.0
    return max(thresholds.normalising_error, thresholds.summing_error * evidence.inputs.width, written)


def after_doubtful_splits(evidence: Evidence, block: Block, table: pd.DataFrame) -> Array:
    """Where a text could as well have begun with the reference's own token, its tokens from there on are not known."""
    doubtful = np.zeros(len(table), bool)
    if evidence.server is None or not any(item.inferred for item in block.items):
        return doubtful
    for fork in table[table["token"] != table["expected"]].itertuples():
        item, word = block.items[fork.item], evidence.words.get(fork.expected, "")
        rest = "".join(item.pieces[fork.step :])
        fits = rest.lstrip().startswith(word.lstrip()) if word.strip() else bool(word) and rest.startswith(word)
        begun, part, _ = word.partition("\ufffd")  # a token may hold part of a character
        unseen = bool(part) and (not rest[len(begun) :][:1].isascii() or (item.broken and begun.startswith(rest)))
        unseen |= fork.expected in evidence.server.hidden
        # A first token that cannot be read may have won a tie. Where there are numbers, they are the better judge.
        unseen |= item.broken and not item.tokens and evidence.server.probe.alternatives > 0
        doubtful[fork.Index] = item.inferred and (fits or unseen)
    return pd.Series(doubtful).groupby(table["item"]).cummax().to_numpy()


def _after_router_ties(evidence: Evidence, rung: Rung, table: pd.DataFrame) -> Array:
    """In float32 the floor rarely holds a change of expert, so one that begins at a tie is set aside with its wake.

    In 16 bits the stock path changes experts as often as the candidate does, and the floor covers it.
    """
    nothing = np.zeros(len(table), bool)
    if rung.precision != "float32" or not {"router_tie", "logits"} <= set(table):
        return nothing
    jumped = table["logits"] > (JUMP * evidence.thresholds.ratio["float32"]) ** 2 * table["logits_floor"]
    jumped &= shown(table)
    since = jumped.groupby(table["item"]).cummax()
    first = since & (since.groupby(table["item"]).cumsum() == 1)
    tied = table.loc[first & table["router_tie"], "item"]
    if len(tied) > evidence.thresholds.most_router_ties * table["item"].nunique():
        return nothing
    return (since & table["item"].isin(tied)).to_numpy()
