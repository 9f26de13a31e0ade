"""A logits processor for transformers and mlx-lm that keeps the output within a grammar."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xgrammar

from parity_lib.common.arrays import Array
from parity_lib.core.generation import shared_length
from parity_lib.techniques.grammar.compiler import compile_with, make_compiler
from parity_lib.techniques.grammar.grammars import read_grammar

MOST_SEQUENCES = 2**16
MOST_MATCHERS = 256


def compile_grammar(grammar: Any, tokenizer: Any, stop_ids: Sequence[int] | None = None) -> Any:
    """Compile "json", a schema, "regex:PATTERN", "ebnf:RULES" or a file. By default, the tokenizer's EOS ends it."""
    return compile_with(make_compiler(tokenizer, stop_ids=stop_ids), read_grammar(grammar))


class GrammarProcessor:
    """Closes every token that the grammar forbids next, and leaves the other logits as they are.

    `grammars` is one compiled grammar for all rows, or a list with one for each row and None for a free row.

    The mask follows from the tokens of a call, and not from the order of the calls, so drafts may be taken back, beams
    reordered and requests interleaved. Tokens that it has seen before, with at most one more, continue that request;
    any others are a new prompt. So a prompt that is an earlier call plus one token needs a new processor.
    """

    def __init__(self, grammars: Any) -> None:
        self.grammars = list(grammars) if isinstance(grammars, list | tuple) else [grammars]
        self._prompt_lengths: dict[int, int] = {}
        self._cursor = lru_cache(MOST_MATCHERS)(lambda grammar, _row, _prompt: _Cursor(self.grammars[grammar]))

    def __call__(self, tokens: Any, logits: Any) -> Any:
        rows = tokens.tolist() if tokens.ndim == 2 else [tokens.tolist()]
        if len(rows) % len(self.grammars):
            raise ValueError(f"there are {len(self.grammars)} grammars for a batch of {len(rows)} rows")
        closed = np.zeros((len(rows), logits.shape[-1]), bool)
        for row, ids in enumerate(rows):
            grammar = row * len(self.grammars) // len(rows)  # beams and repeated samples of a prompt are neighbours
            if self.grammars[grammar] is not None:
                start = self._prompt_length(grammar, ids)
                closed[row] = ~self._cursor(grammar, row, hash(tuple(ids[:start]))).allowed(ids[start:], len(closed[0]))
        if isinstance(logits, torch.Tensor):
            return logits.masked_fill(torch.from_numpy(closed).to(logits.device).view(logits.shape), -torch.inf)
        mx = logits.__array_namespace__()
        return mx.where(mx.array(closed).reshape(logits.shape), -mx.inf, logits)

    def _prompt_length(self, grammar: int, ids: list[int]) -> int:
        known, key = self._prompt_lengths, hash((grammar, *ids))
        known[key] = known.pop(key, known.get(hash((grammar, *ids[:-1])), len(ids)))
        if len(known) > MOST_SEQUENCES:
            del known[next(iter(known))]
        return known[key]


class _Cursor:
    """A matcher, and the tokens that it has accepted."""

    def __init__(self, grammar: Any) -> None:
        self.matcher = xgrammar.GrammarMatcher(grammar)
        self.size = grammar.tokenizer_info.vocab_size
        self.bitmask = xgrammar.allocate_token_bitmask(1, self.size)
        self.accepted: list[int] = []

    def allowed(self, output: list[int], width: int) -> Array:
        """Past a stop token or a forbidden draft, only stopping is allowed: a row with nothing open would give NaN."""
        if self._move_to(output):
            self.matcher.fill_next_token_bitmask(self.bitmask)
            bits = np.unpackbits(self.bitmask.numpy().astype("<i4").view(np.uint8), count=self.size, bitorder="little")
        else:
            bits = np.isin(np.arange(self.size), self.matcher.stop_token_ids).astype(np.uint8)
        return np.pad(bits[:width].astype(bool), (0, max(width - self.size, 0)))

    def _move_to(self, output: list[int]) -> bool:
        shared = shared_length(self.accepted, output)
        self.matcher.rollback(len(self.accepted) - shared)
        del self.accepted[shared:]
        for token in output[shared:]:
            if self.matcher.is_terminated() or not self.matcher.accept_token(token):
                return False
            self.accepted.append(token)
        return not self.matcher.is_terminated()
