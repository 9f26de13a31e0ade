"""What a reader needs beside the numbers: where they came from, and the text of their tokens."""

from collections.abc import Sequence

from parity_lib.engines.base import Drafting
from parity_lib.engines.checkpoint import Checkpoint
from parity_lib.engines.host import open_session
from parity_lib.engines.session import Loaded
from parity_lib.engines.spec import TORCH, EngineSpec
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.records import Item, Side
from parity_lib.evidence.trace import Trace
from parity_lib.fingerprints import fingerprint_code, fingerprint_value
from parity_lib.privacy import public_name

DRAFTERS = {"lookup": "prompt lookup", "mtp": "its MTP head"}


def describe_side(engine: EngineSpec, checkpoint: Checkpoint, loaded: Loaded, drafting: Drafting | None = None) -> Side:
    stored_as, kept_in_float32 = checkpoint.storage()
    fingerprints = {
        "weights": checkpoint.fingerprint(),
        "tokenizer": checkpoint.tokenizer_fingerprint(),
        "code": fingerprint_code(),
        "environment": fingerprint_value([loaded.environment, loaded.device]),
    }
    speculation = {}
    if drafting and drafting.checkpoint:
        fingerprints["draft"] = drafting.checkpoint.fingerprint()
    if drafting and (loops := loaded.speculation):
        drafter = public_name(drafting.checkpoint.name) if drafting.checkpoint else DRAFTERS[drafting.kind]
        speculation = {"drafter": drafter, "loop, alone": loops.alone, "loop, in a batch": loops.batch or "none"}
    return Side(
        speculation=speculation,
        engine=engine.name,
        model=public_name(checkpoint.name),
        device=loaded.device,
        fingerprints=fingerprints | ({"function": loaded.source} if loaded.source else {}),
        environment=loaded.environment,
        stored_as=stored_as,
        kept_in_float32=kept_in_float32,
    )


def spell(
    checkpoint: Checkpoint, inputs: Inputs, items: Sequence[Item], traces: Sequence[Trace | None]
) -> dict[int, str]:
    """Fill in the text of each item's generated tokens, and return the text of each trace's likeliest tokens."""
    if inputs.task in ("classifier", "decision"):
        return dict(enumerate(inputs.classes))
    likeliest = sorted({int(token) for trace in traces if trace is not None for token in trace.top_ids[:, 0]})
    texts = [(inputs.cases[item.case].ids[: item.kept][-1:], item.lead + item.tokens) for item in items]
    texts += [([], [token]) for token in likeliest]
    with open_session(TORCH, "model") as session:
        spelt = session.spell(checkpoint, texts)
    for item, pieces in zip(items, spelt, strict=False):
        item.lead_text, item.pieces = "".join(pieces[: len(item.lead)]), pieces[len(item.lead) :]
    return {token: pieces[0] for token, pieces in zip(likeliest, spelt[len(items) :], strict=True)}
