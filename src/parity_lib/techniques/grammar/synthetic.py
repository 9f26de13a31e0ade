"""Scripts of calls that take a processor where a few greedy answers do not. They need no model."""

from dataclasses import replace

import numpy as np

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.runner import Runner
from parity_lib.techniques.grammar.grammars import Grammar
from parity_lib.techniques.grammar.oracle import Oracle
from parity_lib.techniques.grammar.scripts import Output, Request, SyntheticTest

MOST_GRAMMARS = 8
SHORT_WALK, WALK, LONG_WALK = 8, 32, 300
LONG_WALKS = 2
DEPTHS = (40, 1, 5, 2, 20, 4, 8, 1, 3)
"""Drafts in each cycle. The first is deeper than a processor's usual window, and goes back to the start."""
EXTRA_COLUMNS = 128
DETOURS = 8


def plan(
    _runner: Runner, checkpoint: Checkpoint, inputs: Inputs, grammars: list[Grammar], owners: list[int], seed: int
) -> list[SyntheticTest]:
    """`owners` has a case for each grammar. A grammar that does not compile is refused here, before a model loads."""
    oracle = Oracle(checkpoint, inputs, grammars)
    for grammar, case in enumerate(owners):
        try:
            if not oracle.next_tokens(oracle.replay(grammar, [])[0]).any():
                raise ParityError("it allows no token of this model to come first")
        except ParityError as error:
            raise ParityError(f'case "{inputs.cases[case].id}": {error}') from None
    walker = _Walker(oracle, seed)
    chosen = sorted(walker.rng.permutation(len(grammars))[:MOST_GRAMMARS].tolist())
    rows = [(owners[grammar], grammar) for grammar in chosen]
    synthetic_tests = [synthetic for case, grammar in rows for synthetic in _one_row(walker, case, grammar)]
    long = sorted(((walker.walk(row[1], LONG_WALK, lasting=True), row) for row in rows), key=lambda pair: -len(pair[0]))
    for output, (case, grammar) in long[:LONG_WALKS]:
        synthetic_tests.append(
            SyntheticTest("random walks", [(case, grammar)], [_straight(inputs.cases[case].ids, output)])
        )
    # Free rows come first, between and last, and two rows share a grammar and a prompt.
    free = (owners[0], None)
    batch = _together(walker, [free, rows[0], free, *rows, free])
    padded = replace(_together(walker, [rows[0], free, rows[0]]), trial="padding", extra_columns=EXTRA_COLUMNS)
    return [*synthetic_tests, batch, _together(walker, [*rows[::-1], rows[-1], free]), padded]


class _Walker:
    """Random outputs within a grammar. A uniform choice would never leave a string, so punctuation is favoured."""

    def __init__(self, oracle: Oracle, seed: int) -> None:
        self.oracle, self.rng, self.stops = oracle, np.random.default_rng(seed), oracle.inputs.stop_ids
        spelt = oracle.grammar(0).tokenizer_info.decoded_vocab
        marks, closers = np.zeros((2, oracle.inputs.vocab_size), bool)
        marks[: len(spelt)] = [len(text) == 1 and not text.isalpha() and not text.isspace() for text in spelt]
        closers[: len(spelt)] = [any(mark in text for mark in b'"]}),.') for text in spelt]
        self.favoured = [np.ones_like(marks), marks, closers]

    def walk(self, grammar: int, length: int, start: Output | None = None, lasting: bool = False) -> Output:
        """Up to `length` more tokens. A lasting walk avoids the tokens after which it could only stop."""
        output = list(start or [])
        matcher, _ = self.oracle.replay(grammar, output)
        for _ in range(length):
            if matcher.is_terminated() or not (allowed := self.oracle.next_tokens(matcher)).any():
                break
            for detours_left in reversed(range(DETOURS if lasting else 1)):
                liked = allowed & self.favoured[self.rng.integers(len(self.favoured))]
                token = int(self.rng.choice(np.flatnonzero(liked if liked.any() else allowed)))
                if not matcher.accept_token(token):
                    return output
                if not detours_left or not (token in self.stops or self._must_stop(matcher)):
                    break
                matcher.rollback(1)
            output.append(token)
        return output

    def _must_stop(self, matcher: object) -> bool:
        allowed = self.oracle.next_tokens(matcher)
        return allowed.sum() == allowed[self.stops].sum()

    def ended(self, output: Output) -> bool:
        return bool(output) and output[-1] in self.stops

    def filled(self, output: Output, length: int) -> Output:
        """Engines go on calling a row that has stopped."""
        return output + [self.stops[0]] * (length - len(output))


def _prefixes(output: Output, first: int = 0) -> list[Output]:
    return [output[:length] for length in range(first, len(output) + 1)]


def _straight(prompt: list[int], output: Output) -> Request:
    return Request([prompt], [_prefixes(output[:-1])])


def _one_row(walker: _Walker, case: int, grammar: int) -> list[SyntheticTest]:
    prompt, row = walker.oracle.inputs.cases[case].ids, [(case, grammar)]

    def walk(after: list[int], length: int = SHORT_WALK) -> Request:
        return _straight(after, walker.walk(grammar, length))

    answer = walker.walk(grammar, 2 * WALK)
    other = (prompt[0] + 1) % walker.oracle.inputs.vocab_size
    later_prompts = [
        [*prompt, *answer, *prompt, *prompt[-1:]],  # the next turn of the chat
        prompt,
        prompt,
        [other, *prompt[1:]],
        [other, other, *prompt],
        prompt[len(prompt) // 2 :],
    ]
    return [
        *(SyntheticTest("random walks", row, [walk(prompt, WALK)]) for _ in range(2)),
        *(SyntheticTest("prompt ending", row, [walk(prompt + walker.walk(grammar, size))]) for size in (1, 3)),
        SyntheticTest("rollback", row, [Request([prompt], [_speculating(walker, grammar)])]),
        SyntheticTest("reuse", row, [_straight(prompt, answer), *map(walk, later_prompts)]),
        SyntheticTest("padding", row, [walk(prompt, WALK)], EXTRA_COLUMNS),
    ]


def _speculating(walker: _Walker, grammar: int) -> list[Output]:
    """Draft, sometimes past the stop token; verify the block from its start, or not; keep a part, and go elsewhere."""
    output: Output = []
    calls: list[Output] = []
    for cycle, depth in enumerate(DEPTHS):
        drafted = walker.walk(grammar, depth, output, lasting=cycle % 2 == 0)
        live = len(drafted) - walker.ended(drafted)
        calls += _prefixes(walker.filled(drafted, len(drafted) + walker.ended(drafted)), len(output))
        if cycle % 3 == 0:
            calls += _prefixes(drafted, len(output))
        # Where it can, it takes back one token, so that the next call is as long as the last; or all; or some.
        kept = (live - 1, len(output), int(walker.rng.integers(len(output), live + 1)))[(cycle + 2) % 3]
        following = walker.walk(grammar, 1, drafted[: max(kept, len(output))], lasting=True)
        output = following[:-1] if walker.ended(following) else following
    return [*calls, output]


def _together(walker: _Walker, rows: list[tuple[int, int | None]]) -> SyntheticTest:
    inputs = walker.oracle.inputs
    prompts = [inputs.cases[case].ids for case, _ in rows]
    outputs = [walker.filled(walker.walk(grammar or 0, WALK), WALK) for _, grammar in rows]
    padded = [walker.filled([], max(map(len, prompts)) - len(prompt)) + prompt for prompt in prompts]
    return SyntheticTest("mixed rows", rows, [Request(padded, [_prefixes(output) for output in outputs])])
