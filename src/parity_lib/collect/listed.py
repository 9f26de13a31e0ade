"""Set what a server listed beside the reference, and find out what its tokens alone could have shown."""

from functools import cache

import numpy as np

from parity_lib.arrays import Array, to_float32
from parity_lib.collect.reference import Reference
from parity_lib.engines.base import Runner
from parity_lib.evidence.floor import float32_floor
from parity_lib.evidence.listed import as_written, cut_errors, server_errors, whole_kl
from parity_lib.evidence.records import Block, Run, Rung
from parity_lib.evidence.scores import Scores
from parity_lib.evidence.served import Planted, Served, spans_of
from parity_lib.evidence.trace import Errors, Span, Trace
from parity_lib.faults.registry import NotApplicableError, Value, faults
from parity_lib.progress import track

PLANTS: tuple[tuple[tuple[str, Value], ...], ...] = (
    (("attention_scale", None),),
    (("rope_base", None), ("attention_scale", 0.5)),
)
"""A slight fault and a plain one. Of each, the first that the model has the part for is planted."""


def cut_to_listed(block: Block, floors: list[list[Scores]], run: Run, served: Served, lossy: bool) -> None:
    """`floors` are the paths whose distance from the reference is the floor: float64's first, if there are several."""
    if (listed := block.listed) is None or not listed.ids.shape[1]:
        return
    traces = (Trace.join([scores.trace for scores in path]) for path in floors)
    written = (as_written(trace, run.outputs or "float32", served.decimals) for trace in traces)
    cut = float32_floor(*(cut_errors(block.reference, values, listed) for values in written))
    block.floor = Errors(**dict(cut) | {"gap": np.maximum(cut.gap, block.floor.gap)})  # every token can be a tie
    block.error = server_errors(block.reference, listed)
    if lossy and block.mode == "forward":
        block.loss = whole_kl(block.reference, listed, block.error)


def plant_faults(rung: Rung, reference: Reference) -> list[Planted]:
    """For the passes that rest on tokens alone: what would a faulty model have chosen after the same text?"""
    spans = {block.mode: spans_of(block, reference.inputs) for block in rung.blocks if block.rests_on_tokens}
    if not spans:
        return []
    distinct = list(dict.fromkeys(span for each in spans.values() for span in each))
    exact = dict(zip(distinct, reference.exact(distinct, None), strict=True))
    planted = []
    with reference.open(reference.request("float32", reference.own_weights)) as (session, _):
        for choices in PLANTS:
            found = next(filter(None, (session.apply(_describe, *choice) for choice in choices)), None)
            if found is None:
                continue
            name, value, claim = found
            behind = {}
            for span in track(distinct, f"planting {name}"):
                logits, chosen = exact[span].logits, session.apply(_choices, name, value, span)
                behind[span] = logits.max(axis=1) - logits[np.arange(len(logits)), chosen]
            by_pass = {str(mode): np.concatenate([behind[span] for span in each]) for mode, each in spans.items()}
            planted.append(Planted(name=name, claim=claim, behind=by_pass))
    return planted


def _describe(runner: Runner, name: str, value: Value) -> tuple[str, Value, str] | None:
    fault = _faults()[name]
    try:
        if not fault.applies(runner.model):
            return None
        value, own = value or fault.values(runner.model)[0], fault.own(runner.model)
    except NotApplicableError:
        return None
    return name, value, fault.claim.format(value=f"{value:,.7g}", own=f"{own:,.7g}")


def _choices(runner: Runner, name: str, value: Value, span: Span) -> Array:
    assert runner.logits is not None
    with _faults()[name].planted(runner.model, value):
        return to_float32(runner.logits(list(span.ids))[0, span.start :]).argmax(axis=1)


_faults = cache(faults)
