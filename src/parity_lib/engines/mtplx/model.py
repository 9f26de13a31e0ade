"""MTPLX: its plain generation, its MTP generation and its session bank. It runs in an environment of its own."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx

from parity_lib.common.errors import ParityError
from parity_lib.common.privacy import foreign
from parity_lib.core.generation import Generation, Sampling
from parity_lib.engines.mlx import model as mlx_engine
from parity_lib.engines.mlx.precision import undo_rounding
from parity_lib.runtime.runner import Load, Runner

try:
    from mtplx import generation, runtime
    from mtplx.cache_bank.cold_tier import SessionBankColdTier
    from mtplx.cache_state import restore_cache, snapshot_cache
    from mtplx.sampling import SamplerConfig
    from mtplx.session_bank import SessionBank
except OSError as error:
    if sys.platform == "darwin":
        raise
    raise ParityError(
        f"MTPLX loads the clock of macOS as it is imported; record it on a Mac, or see docs/cache.md: {foreign(error)}"
    ) from None

ORDER = ("temperature", "top_p", "top_k")
SESSION = "parity"
ENTRY = {"hidden_variant": "post_norm", "mtp_history_policy": "cycle"}
"""What `generate_ar` asks of an entry in the bank."""

working_devices = mlx_engine.working_devices


def load(request: Load) -> Runner:
    asked, checkpoint = {addition.asks for addition in request.additions if addition.asks}, request.checkpoint
    if asked - {"mtp"}:
        raise ParityError("MTPLX drafts with the model's MTP head; set draft to mtp")
    mlx_engine.use_device(request.device)
    headless = ParityError(f'MTPLX finds no MTP head that it can load in "{checkpoint.name}"')
    try:
        engine = runtime.load(checkpoint.folder, mtp=bool(asked))
    except RuntimeError as error:
        raise headless if "MTP injection failed" in str(error) else error from None
    if asked and not engine.mtp_enabled:
        raise headless
    mlx_engine.cast(engine.model, getattr(mx, request.dtype))
    mx.eval(engine.model.parameters())

    def generate(prompts: list[list[int]], sampling: Sampling) -> list[Generation]:
        if sampling.depth:
            return [_speculate(engine, prompt, sampling) for prompt in prompts]
        return [_plain(engine, prompt, sampling)[0] for prompt in prompts]

    runner = mlx_engine.describe(engine.model)
    runner.logits = lambda ids: engine.forward_ar(mx.array([ids]), cache=engine.make_cache())
    runner.generate, runner.store, runner.order = generate, Store(engine), ORDER
    runner.notes = (
        "MTPLX was given the prompts of a batch one at a time.",
        *undo_rounding(engine.model, checkpoint, request.dtype),
    )
    return runner


def _options(sampling: Sampling) -> dict[str, Any]:
    return {
        "max_tokens": sampling.max_tokens,
        "sampler": SamplerConfig(temperature=sampling.temperature, top_p=sampling.top_p, top_k=sampling.top_k),
        "seed": sampling.seed,
        "stop_token_ids": set(sampling.stop_ids),
    }


def _plain(engine: Any, prompt: list[int], sampling: Sampling, **more: Any) -> tuple[Generation, Any]:
    """`generate_ar` shows no logits, so its sampler is watched."""
    with mock.patch.object(generation, "_sample_from_logits", wraps=generation._sample_from_logits) as sampler:
        output = generation.generate_ar(engine, prompt, **_options(sampling), **more)
    rows = [call.args[0] for call in sampler.call_args_list]
    logits = mx.stack(rows) if len(rows) == len(output.tokens) else None
    return Generation(output.tokens, cached_tokens=output.stats.cached_tokens, logits=logits), output.final_state


def _speculate(engine: Any, prompt: list[int], sampling: Sampling) -> Generation:
    output = generation.generate_mtpk(engine, prompt, speculative_depth=sampling.depth, **_options(sampling))
    rounds = [event for event in output.stats.events if "accepted_depths" in event]
    # A round drafts with the head, or copies a block from the context.
    drafted = [len(event["drafts"]) or event.get("context_copy", {}).get("block", 0) for event in rounds]
    cycles = [(size, event["accepted_depths"]) for size, event in zip(drafted, rounds, strict=True) if size]
    return Generation(output.tokens, cycles=cycles)


class Store:
    """Commits the final state of each request to a `SessionBank`, as MTPLX's server does."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.bank, self.latest = engine, SessionBank(), None
        self.model = engine.model  # where `module_of` finds it, so that its calls are counted

    def generate(self, prompts: list[list[int]], sampling: Sampling) -> list[Generation]:
        return [self._serve(prompt, sampling) for prompt in prompts]

    def _serve(self, prompt: list[int], sampling: Sampling) -> Generation:
        banking = {"session_bank": self.bank, "session_id": SESSION, "store_prefix_snapshot": False}
        served, final = _plain(self.engine, prompt, sampling, capture_final_state=True, **banking)
        if final is None or not final.safe_to_commit:
            return served
        served.state, served.final_logits = snapshot_cache(final.final_trunk_cache).states, final.final_logits
        self._commit([*prompt, *served.tokens], final.final_trunk_cache, final.final_logits)
        return served

    def _commit(self, ids: list[int], cache: Any, logits: Any) -> None:
        self.latest = self.bank.put(
            runtime=self.engine,
            token_ids=ids,
            cache=cache,
            logits=logits,
            hidden=None,
            session_id=SESSION,
            snapshot_epoch=len(ids),
            **ENTRY,
        )

    def replay(self, ids: list[int]) -> tuple[Any, Any]:
        cache = self.engine.make_cache()
        logits = self.engine.forward_ar(mx.array([ids]), cache=cache)
        return snapshot_cache(cache).states, logits[0, -1]

    def forget(self) -> None:
        self.bank = SessionBank()

    def save(self, folder: Path) -> None:
        if self.latest is not None:
            with _disk(folder) as disk:
                disk.put_entry(self.latest)
                disk.flush()
            (folder / "ids.json").write_text(json.dumps(self.latest.token_ids))

    def restore(self, folder: Path) -> None:
        """A bank takes from disk only entries with a hidden state for MTP, so this one is looked up for it."""
        if not (folder / "ids.json").exists():
            return
        ids, engine = json.loads((folder / "ids.json").read_text()), self.engine
        with _disk(folder) as disk:
            entry = disk.lookup(ids, model_path=str(engine.model_path), mtp_enabled=engine.mtp_enabled, **ENTRY)
        if entry is not None:
            restore_cache(cache := engine.make_cache(), entry.cache_snapshot)
            self._commit(ids, cache, entry.logits)


def _disk(folder: Path) -> Any:
    return closing(SessionBankColdTier(base_dir=folder / "bank", mode="on", min_prefix_tokens=1))
