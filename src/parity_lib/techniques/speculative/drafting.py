"""Give a loaded engine a drafter: through the engine's own speculative decoding, or through parity's loop."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import public_name
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.generation import FEATURES, PER_ROW, Generation, Sampling
from parity_lib.core.settings import Settings
from parity_lib.runtime.checkpoint import TORCH, Checkpoint, find_checkpoint
from parity_lib.runtime.runner import Addition, Load, Runner
from parity_lib.runtime.tokens import encoding as tokens
from parity_lib.techniques.speculative.drafters import Drafter, Lookup, SmallModel
from parity_lib.techniques.speculative.evidence import DRAFTER, LOOP_ALONE, LOOP_IN_BATCH, NO_LOOP
from parity_lib.techniques.speculative.loop import Loop
from parity_lib.techniques.speculative.parameters import DRAFTS, SpeculativeParameters
from parity_lib.techniques.speculative.rows import Recomputed, Rows

DRAFTERS = {"lookup": "prompt lookup", "mtp": "its MTP head"}
OWN_LOOP = "parity's loop"
RECOMPUTED = (
    "parity's loop could not rewind this engine's cache, so it scored each row afresh in every cycle. That checks the "
    "loop and the forward pass, and says nothing of a cache or of speed."
)


@dataclass(frozen=True)
class Drafting(Addition):
    """What drafts for a candidate, and how."""

    kind: Literal["lookup", "mtp", "model"]
    checkpoint: Checkpoint | None = None
    loop: Literal["auto", "parity"] = "auto"
    adaptive: bool = False
    vocabulary: int | None = None

    @property
    def needs_loop(self) -> bool:
        """Whether it asks for what only parity's own loop does."""
        return self.loop == "parity" or self.adaptive or self.vocabulary is not None

    @property
    def asks(self) -> str:
        return OWN_LOOP if self.needs_loop else self.kind

    def attach(self, runner: Runner, request: Load, inputs: Inputs) -> None:
        _attach(self, runner, request, inputs.vocab_size)

    def fingerprints(self) -> dict[str, str]:
        return {"draft": self.checkpoint.fingerprint()} if self.checkpoint else {}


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


def _attach(drafting: Drafting, runner: Runner, request: Load, width: int) -> None:
    """From now on, `runner.generate` speculates as deep as `Sampling.depth` says."""
    if runner.driven is None and runner.generate is not None and drafting.loop != "parity":
        _beside_own_generate(runner, request, drafting)
        return
    if runner.logits is None:
        raise ParityError(f"{OWN_LOOP} needs logits(ids), and the candidate has none; set loop to auto")
    engine = adapter_for(runner.framework if runner.driven is not None else "torch")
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
    runner.generate, runner.presumed_order = generate, False
    runner.features = (FEATURES if runner.driven is None else runner.features) - {PER_ROW}
    runner.batches, runner.one_loop = batches, batches and not native
    runner.details |= {
        DRAFTER: public_name(drafting.checkpoint.name) if drafting.checkpoint else DRAFTERS[drafting.kind],
        LOOP_ALONE: engine.NAME if native else OWN_LOOP,
        LOOP_IN_BATCH: OWN_LOOP if batches else NO_LOOP,
    }
    if not (native or cached):
        runner.notes += (RECOMPUTED,)


def adapter_for(framework: str) -> Any:
    return importlib.import_module(f"{__package__}.on_{framework}")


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
        drafter = cache(lambda: _load_drafter(adapter_for("torch"), request, drafting))
        runner.draft_logits = lambda ids: drafter().logits(ids)


def drafting_of(settings: Settings) -> Drafting | None:
    settings = SpeculativeParameters.of(settings)
    if settings.draft is None:
        return None
    how = (settings.loop, settings.adaptive, settings.draft_vocabulary)
    if settings.draft in DRAFTS:
        return Drafting("mtp" if settings.draft == "mtp" else "lookup", None, *how)
    try:
        return Drafting("model", find_checkpoint(settings.draft, settings.trust_remote_code), *how)
    except ParityError as error:
        raise ParityError(f"draft is {', '.join(DRAFTS)} or a model, and {error}") from None
