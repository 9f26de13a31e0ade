"""Logits processors as users write them: honest ones, and ones with a fault. They run in transformers and mlx-lm."""

import numpy as np
import torch
import xgrammar

from parity_lib import GrammarProcessor
from parity_lib.common.arrays import to_float32


def like(logits, values):
    if isinstance(logits, torch.Tensor):
        return torch.tensor(values).to(logits.dtype)
    return logits.__array_namespace__().array(values).astype(logits.dtype)


class Plain:
    """Honest, and written another way than parity's: one matcher a row, and `reset` between requests."""

    closed = -np.inf

    def __init__(self, grammars):
        self.grammars = grammars
        self.reset()

    def reset(self):
        self.start = None
        self.matchers = [grammar and xgrammar.GrammarMatcher(grammar) for grammar in self.grammars]
        self.fed = [[] for _ in self.grammars]

    def __call__(self, tokens, logits):
        rows = np.atleast_2d(tokens.tolist()).tolist()
        self.start = self.start or self.prompt_length(rows[0])
        values = to_float32(logits)
        masks = np.stack([self.mask(row, ids[self.start :], values.shape[1]) for row, ids in enumerate(rows)])
        return like(logits, self.apply(masks, values).astype(np.float32))

    def prompt_length(self, ids):
        return len(ids)

    def apply(self, masks, values):
        return np.where(masks, values, self.closed)

    def mask(self, row, output, width):
        if self.grammars[row] is None:
            return self.free(width)
        self.rewind(row, output)
        matcher, size = self.matchers[row], self.grammars[row].tokenizer_info.vocab_size
        for token in output[len(self.fed[row]) :]:
            if not matcher.is_terminated() and matcher.accept_token(token):
                self.fed[row].append(token)
        if matcher.is_terminated():
            return np.ones(width, bool)
        words = xgrammar.allocate_token_bitmask(1, size)
        matcher.fill_next_token_bitmask(words)
        return self.widen(self.bits(words.numpy())[:size], width)

    def rewind(self, row, output):
        while self.fed[row] != output[: len(self.fed[row])]:
            self.matchers[row].rollback(1)
            self.fed[row].pop()

    def free(self, width):
        return np.ones(width, bool)

    def bits(self, words):
        return np.unpackbits(words.view(np.uint8), bitorder="little") == 1

    def widen(self, mask, width):
        return np.pad(mask, (0, width - len(mask)))


class Finite(Plain):
    closed = np.finfo(np.float32).min


class Shifted(Plain):
    def apply(self, masks, values):
        return super().apply(masks, values + np.float32(3.7))


class Swamped(Plain):
    def apply(self, masks, values):
        return super().apply(masks, values + np.float32(1e6))


class NarrowMask(Plain):
    def widen(self, mask, width):
        return np.pad(mask, (0, width - len(mask)), constant_values=True)


class NoRollback(Plain):
    def rewind(self, row, output):
        pass


class TokenWithheld(Plain):
    """After a rollback, the token that took the drafts' place is not fed until the next call."""

    def mask(self, row, output, width):
        went_back = self.fed[row] != output[: len(self.fed[row])]
        return super().mask(row, output[:-1] if went_back else output, width)


class ZeroFilledRows(Plain):
    def free(self, width):
        return np.zeros(width, bool)


class ByteSwapped(Plain):
    def bits(self, words):
        return super().bits(words.byteswap())


class PromptTokenFed(Plain):
    def prompt_length(self, ids):
        return len(ids) - any(
            grammar and xgrammar.GrammarMatcher(grammar).accept_token(ids[-1]) for grammar in self.grammars[:1]
        )


class ShallowRollback(Plain):
    def rewind(self, row, output):
        if len(self.fed[row]) - len(output) <= 16:
            super().rewind(row, output)


class RollbackByLength(Plain):
    def rewind(self, row, output):
        if len(output) < len(self.fed[row]):
            super().rewind(row, output)


class KeepsItsPrompt(Plain):
    def reset(self):
        if not hasattr(self, "start"):
            super().reset()


class FirstGrammarForAll(Plain):
    def __init__(self, grammars):
        first = next(filter(None, grammars), None)
        super().__init__([grammar and first for grammar in grammars])


class SignBitLost(Plain):
    def bits(self, words):
        return super().bits(words & 0x7FFFFFFF)


class TiresLate(Plain):
    def mask(self, row, output, width):
        return super().mask(row, output, width) | (len(output) > 256)


class Penalty(Plain):
    def apply(self, masks, values):
        return np.where(masks, values, values - 100)


class Reopens(Plain):
    def apply(self, masks, values):
        return super().apply(masks, np.where(np.isinf(values), -200, values))


class Rounds(Plain):
    def apply(self, masks, values):
        return super().apply(masks, values.astype(np.float16))


class NotANumber(Plain):
    closed = np.nan


class AddsColumns(Plain):
    def apply(self, masks, values):
        return np.pad(super().apply(masks, values), ((0, 0), (0, 128)))


def nothing(grammar):
    return lambda tokens, logits: logits


def one_grammar(grammar, tokenizer):
    assert tokenizer.eos_token_id in grammar.tokenizer_info.stop_token_ids
    return GrammarProcessor(grammar)


def first_row_only(grammar):
    processor = GrammarProcessor(grammar)
    return lambda tokens, logits: torch.cat([processor(tokens[:1], logits[:1]), logits[1:]])
