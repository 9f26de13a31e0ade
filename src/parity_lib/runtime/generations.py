"""A generation as the evidence keeps it."""

from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import SequenceOutput
from parity_lib.core.generation import Generation, Sampling


def item_of(
    asked: SequenceOutput, row: int, generation: Generation, sampling: Sampling, inputs: Inputs
) -> SequenceOutput:
    chosen, prompt = [int(token) for token in generation.tokens], asked.prompt(inputs)
    if len(chosen) > sampling.max_tokens and chosen[: len(prompt)] == prompt:
        raise ParityError("a Generation holds the new tokens only, and this one begins with its prompt")
    if any(not 0 <= token < inputs.vocab_size for token in chosen):
        raise ParityError(f"the vocabularies do not match: a generated token is outside 0 to {inputs.vocab_size - 1}")
    logprobs = getattr(generation, "logprobs", None)
    if logprobs is not None and len(logprobs) != len(chosen):
        raise ParityError(f"a Generation has {len(chosen)} tokens and {len(logprobs)} logprobs")
    stop = next((index + 1 for index, token in enumerate(chosen) if token in sampling.stop_ids), sampling.max_tokens)
    end = min(stop, sampling.max_tokens)
    # It may keep to the model's own stop tokens where it was given others, and pad the rest of a batch's row.
    unasked = set(inputs.stop_ids) - set(sampling.stop_ids)
    own = (
        index + 1 for index, token in enumerate(chosen[:end]) if token in unasked and len(set(chosen[index + 1 :])) < 2
    )
    if own_end := next(own, None):
        chosen, end = chosen[:own_end], own_end
    return SequenceOutput(
        **asked.asked.model_dump(exclude_unset=True),
        row=row,
        cycles=_cycles(getattr(generation, "cycles", None)),
        tokens=chosen[:end],
        logprobs=None if logprobs is None else [float(value) for value in logprobs][:end],
        ending="overrun" if len(chosen) > end else "silent" if len(chosen) < end else "complete",
    )


def _cycles(given: Any) -> list[tuple[int, int]] | None:
    try:
        cycles = None if given is None else [(int(drafted), int(accepted)) for drafted, accepted in given]
    except (TypeError, ValueError):
        raise ParityError("the cycles of a Generation must be pairs of counts, (drafted, accepted)") from None
    for drafted, accepted in cycles or []:
        if not 0 <= accepted <= drafted:
            raise ParityError(
                f"a cycle accepted {accepted} of {drafted} drafts; a cycle is (drafted, accepted), and the token that "
                "the target adds counts in neither"
            )
    return cycles
