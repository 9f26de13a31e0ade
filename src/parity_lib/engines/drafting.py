"""Give a loaded engine a drafter: through the engine's own speculative decoding, or through parity's loop."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from parity_lib.engines import tokens
from parity_lib.engines.base import Drafting, Load, Runner, Speculation
from parity_lib.engines.checkpoint import Checkpoint
from parity_lib.engines.drafters import Drafter, Lookup, SmallModel
from parity_lib.engines.loop import Loop
from parity_lib.engines.rows import Recomputed, Rows
from parity_lib.engines.spec import TORCH
from parity_lib.errors import ParityError
from parity_lib.sampling import Generation, Sampling

OWN_LOOP = "parity's loop"
RECOMPUTED = (
    "parity's loop could not rewind this engine's cache, so it scored each row afresh in every cycle. That checks the "
    "loop and the forward pass, and says nothing of a cache or of speed."
)


def require_one_tokenizer(_runner: Runner, target: Checkpoint, drafter: Checkpoint) -> None:
    if drafter.task != "causal":
        raise ParityError(f'the draft "{drafter.name}" is not a causal language model, so it cannot draft')
    if not drafter.has_tokenizer:
        if _width(drafter) != _width(target):
            raise ParityError(
                f'the draft "{drafter.name}" has no tokenizer files, and {_width(drafter):,} logits a row where '
                f'"{target.name}" has {_width(target):,}; save its tokenizer beside its weights'
            )
        return
    ours, theirs = (tokens.load_tokenizer(checkpoint).get_vocab() for checkpoint in (target, drafter))
    if ours != theirs:
        moved = sum(theirs.get(text) != token for text, token in ours.items())
        raise ParityError(
            f'the draft "{drafter.name}" and the target "{target.name}" have different tokenizers: they have '
            f"{len(theirs):,} and {len(ours):,} tokens, and {moved:,} of the target's have another id in the draft or "
            "none. Drafts are passed on as ids, so choose a draft of the same family, or set draft to lookup"
        )


def _width(checkpoint: Checkpoint) -> int:
    return checkpoint.config.get("text_config", checkpoint.config).get("vocab_size", 0)


def attach(runner: Runner, request: Load, width: int) -> None:
    """From now on, `runner.generate` speculates as deep as `Sampling.depth` says."""
    drafting = request.drafting
    assert drafting is not None
    if runner.driven is None and runner.generate is not None and drafting.loop != "parity":
        _beside_own_generate(runner, request, drafting)
        return
    if runner.logits is None:
        raise ParityError(f"{OWN_LOOP} needs logits(ids), and the candidate has none; set loop to auto")
    engine = _engine(runner.framework if runner.driven is not None else "torch")
    drafter = _load_drafter(engine, request, drafting) if drafting.checkpoint else None
    if drafter is not None:
        runner.draft_logits = drafter.logits
        runner.notes += tuple(f"In the draft model: {note}" for note in drafter.notes)
    elif drafting.kind == "mtp":
        _require_head(runner, engine)
        runner.draft_logits = engine.head_logits(runner.driven)

    def start_drafter(starts: list[list[int]]) -> Drafter:
        if drafter is None:
            return Lookup(width, drafting.vocabulary)
        return SmallModel(_rows(engine, drafter)(starts), starts, width, drafting.vocabulary)

    loop = Loop(_rows(engine, runner), start_drafter, drafting.adaptive)
    cached = runner.driven is not None and engine.has_rows(runner.driven)
    same_width = drafting.checkpoint is None or _width(drafting.checkpoint) == width
    native = runner.driven is not None and drafting.kind in engine.DRAFTERS and same_width and not drafting.needs_loop

    def generate(prompts: list[list[int]], sampling: Sampling) -> list[Generation]:
        if runner.driven is not None and sampling.depth == 0:
            return [engine.plain(runner.driven, prompt, sampling) for prompt in prompts]
        if native and len(prompts) == 1:
            return [engine.speculate(runner.driven, drafting.kind, drafter and drafter.driven, prompts[0], sampling)]
        return loop.generate(prompts, sampling)

    batches = drafting.kind != "mtp" and (cached or not native)
    runner.generate = generate
    runner.speculation = Speculation(
        alone=engine.NAME if native else OWN_LOOP, batch=OWN_LOOP if batches else None, any_depth=drafting.kind != "mtp"
    )
    if not (native or cached):
        runner.notes += (RECOMPUTED,)


def _engine(framework: str) -> Any:
    return importlib.import_module(f"parity_lib.engines.{framework}_speculation")


def _rows(engine: Any, runner: Runner) -> Callable[[list[list[int]]], Rows]:
    if runner.driven is not None and engine.has_rows(runner.driven):
        return partial(engine.CachedRows, runner.driven)
    assert runner.logits is not None
    return partial(Recomputed, runner.logits)


def _load_drafter(engine: Any, request: Load, drafting: Drafting) -> Any:
    assert drafting.checkpoint is not None
    return engine.load_drafter(Load(TORCH, drafting.checkpoint, request.dtype, request.device), drafting.vocabulary)


def _require_head(runner: Runner, engine: Any) -> None:
    if runner.driven is None or "mtp" not in engine.DRAFTERS:
        raise ParityError("only a transformers model can draft with its MTP head; set draft to lookup or to a model")
    if not getattr(runner.driven.config.get_text_config(), "num_mtp_layers", None):
        raise ParityError(
            "draft is mtp, and the model's config has no num_mtp_layers; set draft to lookup or to a model"
        )


def _beside_own_generate(runner: Runner, request: Load, drafting: Drafting) -> None:
    """The user's `generate` drafts in its own way. A draft model that is named is loaded only to look for a lean."""
    if drafting.needs_loop:
        raise ParityError(
            f"adaptive and draft_vocabulary belong to {OWN_LOOP}, and the candidate has a generate of its own; "
            "drop them, or set loop to parity"
        )
    if drafting.checkpoint is not None:
        drafter = cache(lambda: _load_drafter(_engine("torch"), request, drafting))
        runner.draft_logits = lambda ids: drafter().logits(ids)
