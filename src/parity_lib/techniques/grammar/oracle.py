"""What a grammar allows after an output, from a new matcher that never rolls back."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import xgrammar

from parity_lib.common.arrays import Array
from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.tokens import encoding as tokens
from parity_lib.techniques.grammar.compiler import compile_with, make_compiler
from parity_lib.techniques.grammar.grammars import Grammar

REMEMBERED = 512


class Compiled:
    """The grammars of a run, for the model's tokenizer, width and stop tokens."""

    def __init__(self, checkpoint: Checkpoint, inputs: Inputs, grammars: list[Grammar]) -> None:
        if not inputs.stop_ids:
            raise ParityError(f'"{checkpoint.name}" has no stop token, so no output could end; set its eos_token_id')
        self.tokenizer, self.inputs, self.sources = tokens.load_tokenizer(checkpoint), inputs, grammars
        self.compiler = make_compiler(self.tokenizer, inputs.vocab_size, inputs.stop_ids)
        self.grammar = lru_cache(None)(lambda index: compile_with(self.compiler, grammars[index]))


class Oracle(Compiled):
    """It shares no line with parity's processor beyond the compiling, so that it can judge that too."""

    def __init__(self, checkpoint: Checkpoint, inputs: Inputs, grammars: list[Grammar]) -> None:
        super().__init__(checkpoint, inputs, grammars)
        self.allowed = lru_cache(REMEMBERED)(self._allowed)

    def replay(self, grammar: int, output: Sequence[int]) -> tuple[Any, int]:
        """The matcher after as much of the output as it accepts, and how many tokens that is."""
        matcher = xgrammar.GrammarMatcher(self.grammar(grammar))
        for count, token in enumerate(output):
            if matcher.is_terminated() or not matcher.accept_token(token):
                return matcher, count
        return matcher, len(output)

    def _allowed(self, grammar: int, output: tuple[int, ...]) -> Array | None:
        """None where the output has ended, or has left the grammar."""
        matcher, count = self.replay(grammar, output)
        return None if count < len(output) or matcher.is_terminated() else self.next_tokens(matcher)

    def next_tokens(self, matcher: Any) -> Array:
        words = xgrammar.allocate_token_bitmask(1, self.inputs.vocab_size)
        matcher.fill_next_token_bitmask(words)
        return ((words.numpy().reshape(-1, 1) >> np.arange(32, dtype=np.int32)) & 1).ravel()[
            : self.inputs.vocab_size
        ] == 1
