"""Turn cases into token ids, and token ids back into text."""

import random
import string
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.common.fingerprints import fingerprint_value
from parity_lib.core.evidence.inputs import Encoded, Inputs, Task
from parity_lib.core.generation import shared_length
from parity_lib.core.thresholds import Thresholds
from parity_lib.runtime.boundaries import boundaries_of, context_of
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.tokens import chats, influence
from parity_lib.workloads import Case, Workload

MASKED_SHARE = 0.15
LONGEST_CHARACTER = 4
"""In tokens: a byte-level tokenizer may spend one on each byte."""


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    from transformers import AutoTokenizer

    if not checkpoint.has_tokenizer:
        raise ParityError(f'"{checkpoint.name}" has no tokenizer files; save the tokenizer beside the weights')
    return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)


def tokenizer_fingerprints(tokenizer: Any) -> dict[str, str]:
    return {
        "vocabulary": fingerprint_value(tokenizer.get_vocab()),
        "template": fingerprint_value(tokenizer.chat_template),
    }


def encode_workload(workload: Workload, checkpoint: Checkpoint, max_tokens: int, seed: int) -> Inputs:
    from transformers import AutoConfig

    task = checkpoint.task
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)
    tokenizer = load_tokenizer(checkpoint)
    sources = workload.cases_as_run
    cases = [encode_case(case, tokenizer, task, seed) for case in sources]
    _group(cases, workload.cases, task)
    if task == "causal":
        _choose_decoded(cases, workload.cases)

    text_config = config.get_text_config()
    context, boundaries = longest_sequence(text_config, tokenizer, task), boundaries_of(text_config)
    for case in cases:
        case.decode &= all(each.decodes or len(case.ids) + max_tokens <= each.length for each in boundaries)
        _check_fits(case, context, max_tokens, text_config.vocab_size)
        _check_segments(case, task, getattr(text_config, "type_vocab_size", 0))
        case.pieces = pieces(tokenizer, case.ids)

    def encode(case: Case, now: datetime = chats.FIXED_DATE) -> list[int]:
        return encode_case(case, tokenizer, task, seed, now).ids

    days = chats.days_around(tokenizer)
    dated = {case.id: [encode(case, day) for day in days] for case in sources if days and case.is_templated}
    dated = {case.id: dated[case.id] for case in cases if any(ids != case.ids for ids in dated.get(case.id, []))}
    notes = influence.unread_note(influence.unread_fields(sources, encode))
    if dated:
        notes.append(f"The chat template holds the date. Both sides ran with {chats.FIXED_DATE:%Y-%m-%d} for it.")
    if any(case.segments for case in cases) and not getattr(text_config, "type_vocab_size", 0):
        notes.append("The model's config has no type_vocab_size, so it may make nothing of the cases' token_type_ids.")

    return Inputs(
        workload=workload.name,
        available=workload.available,
        task=task,
        vocab_size=config.num_labels if task == "classifier" else text_config.vocab_size,
        classes=_classes(config) if task == "classifier" else [],
        stop_ids=stop_ids(checkpoint, tokenizer) if task == "causal" else [],
        cases=cases,
        rope_switch=next((each.length for each in boundaries if each.rescales), None),
        fingerprints={"workload": workload.fingerprint, "tokenizer": checkpoint.tokenizer_fingerprint()}
        | tokenizer_fingerprints(tokenizer),
        disputed=_disputed(checkpoint, workload, cases, tokenizer, seed),
        template_defaults=influence.template_defaults(sources, chats.free_arguments(tokenizer), encode),
        on_other_days=dated,
        notes=notes,
    )


def longest_sequence(config: Any, tokenizer: Any, task: Task) -> int:
    context = context_of(config) or tokenizer.model_max_length
    # RoBERTa counts two positions that no token can use; the tokenizer of an encoder states the true limit.
    return context if task == "causal" else min(context, tokenizer.model_max_length)


def encode_case(case: Case, tokenizer: Any, task: Task, seed: int, now: datetime = chats.FIXED_DATE) -> Encoded:
    labels: list[int] = []
    segments = case.token_type_ids or []
    if case.ids is not None:
        ids = case.ids
    elif case.question is not None and task != "classifier":
        ids, labels = _question(case, tokenizer, task, now)
    else:
        ids = _chat(case, tokenizer, now) if case.messages and task == "causal" else _text(case, tokenizer)
        if case.text_pair is not None and task != "causal":
            segments = tokenizer(case.prompt, case.text_pair).get("token_type_ids", [])
        ids = _mask_some(ids, tokenizer, f"{seed} {case.id}") if task == "masked" else ids
    if not ids:
        raise ParityError(f'case "{case.id}" has no tokens')
    return Encoded(
        id=case.id,
        kind=case.kind,
        ids=ids,
        segments=segments if any(segments) else [],
        question=case.question,
        options=case.choices if labels else [],
        labels=labels,
        answer_row=-1 - ids[::-1].index(tokenizer.mask_token_id) if labels and task == "masked" else -1,
    )


def pieces(tokenizer: Any, ids: Sequence[int], before: Sequence[int] = ()) -> list[str]:
    """The text that each token adds. A character that takes several tokens goes to the last of them."""
    known = len(tokenizer)
    found: list[str] = []
    context, pending = [token for token in before[-1:] if token < known], []
    for token in ids:
        if token >= known:
            found.append(f"<{token}>")
            continue
        pending.append(token)
        start, text = tokenizer.decode(context), tokenizer.decode(context + pending)
        if text.endswith("\ufffd") and len(pending) < LONGEST_CHARACTER:
            found.append("")
        else:
            found.append(text.removeprefix(start))
            context, pending = pending, []
    if pending:
        found[-1] += "\ufffd"
    return found


def _text(case: Case, tokenizer: Any) -> list[int]:
    if case.text_pair is not None:
        return tokenizer.encode(case.prompt, case.text_pair)
    ids = tokenizer.encode(case.text)
    if case.length is None:
        return ids
    text = "\n".join([case.text] * (2 * case.length // max(len(ids), 1) + 1)) if len(ids) < case.length else case.text
    return tokenizer.encode(text, truncation=True, max_length=case.length)


def _chat(case: Case, tokenizer: Any, now: datetime) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(f"{case.text}\nassistant:")
    messages = [message.model_dump() for message in case.messages or []]
    return tokenizer.encode(chats.render(case, tokenizer, messages, now), add_special_tokens=False)


def _question(case: Case, tokenizer: Any, task: Task, now: datetime) -> tuple[list[int], list[int]]:
    """The ids up to the answer, and the token that begins each option's label there."""
    if len(case.choices) > len(string.ascii_uppercase):
        raise ParityError(f'case "{case.id}" has {len(case.choices)} options, and this model needs a letter for each')
    if case.kind == "yes_no":
        labels, menu = [option.capitalize() for option in case.choices], "Answer Yes or No."
    else:
        numbered = case.kind == "score" and len(case.choices) <= 9
        labels = list("123456789" if numbered else string.ascii_uppercase)[: len(case.choices)]
        lines = [f"{label}. {option}" for label, option in zip(labels, case.choices, strict=True)]
        menu = "\n".join([*lines, f"Answer with one {'digit' if numbered else 'letter'}."])
    text = f"{case.text}\n{menu}"
    chat = task == "causal" and bool(tokenizer.chat_template)
    prompt = chats.render(case, tokenizer, [{"role": "user", "content": text}], now) if chat else f"{text}\nAnswer: "
    special = task == "causal" and not chat
    answers = [tokenizer.encode(prompt + label, add_special_tokens=special) for label in labels]
    fork = min(shared_length(first, second) for first, second in pairwise(answers))
    tokens = [answer[fork] for answer in answers if len(answer) > fork]
    if len(set(tokens)) < len(labels):
        raise ParityError(f'case "{case.id}": the tokenizer has no separate token for each of {", ".join(labels)}')
    if task == "masked":
        return tokenizer.encode(f"{prompt}{tokenizer.mask_token}."), tokens
    return answers[0][:fork], tokens


def _mask_some(ids: list[int], tokenizer: Any, seed: str) -> list[int]:
    """Hide some tokens, unless the user has: a masked model is all but certain of every token that it can see."""
    if tokenizer.mask_token_id in ids:
        return ids
    rng, special = random.Random(seed), set(tokenizer.all_special_ids)
    return [tokenizer.mask_token_id if token not in special and rng.random() < MASKED_SHARE else token for token in ids]


def _group(cases: list[Encoded], sources: list[Case], task: Task) -> None:
    """Score a shared prefix once, and put the cases that are not independent into one group."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(len(cases)))
    first_with: dict[Any, int] = {}
    tree: dict[int, tuple[int, dict[int, Any]]] = {}  # token -> (the first case that came this way, its subtree)
    for index, (case, source) in enumerate(zip(cases, sources, strict=True)):
        for key in filter(None, [source.subject, tuple(case.ids)]):
            groups.merge(index, first_with.setdefault(key, index))
        if task != "causal":
            continue
        node, owner, shared, ends_there = tree, index, 0, False
        for token in case.ids:
            if token in node:
                owner, shared, ends_there = node[token][0], shared + 1, not node[token][1]
            node = node.setdefault(token, (index, {}))[1]
        if ends_there or shared == len(case.ids):
            groups.merge(index, owner)
        case.start = min(shared, len(case.ids) - 1)
    for index, case in enumerate(cases):
        case.group = min(groups.subset(index))


def _choose_decoded(cases: list[Encoded], sources: list[Case]) -> None:
    """Decode from the prompts and, while they are too few for a verdict, from the shortest questions too."""
    for case, source in zip(cases, sources, strict=True):
        case.decode = source.question is None if source.decode is None else source.decode
    groups = {case.group for case in cases if case.decode}
    for case, source in sorted(zip(cases, sources, strict=True), key=lambda pair: len(pair[0].ids)):
        if len(groups) < 3 * Thresholds().fewest_cases // 2 and source.decode is None and case.group not in groups:
            case.decode = True
            groups.add(case.group)


def _check_fits(case: Encoded, context: int, max_tokens: int, vocabulary: int) -> None:
    if len(case.ids) + case.decode * max_tokens > context:
        extra = f" and max_tokens adds {max_tokens}" if case.decode else ""
        raise ParityError(
            f'case "{case.id}" has {len(case.ids):,} tokens{extra}, beyond the model\'s context of {context:,}; '
            "shorten it or leave it out"
        )
    if max(case.ids) >= vocabulary:
        raise ParityError(f'case "{case.id}" has token {max(case.ids)}, outside the model\'s {vocabulary:,} tokens')


def _check_segments(case: Encoded, task: Task, known: int) -> None:
    if case.segments and task == "causal":
        raise ParityError(f'case "{case.id}" has token_type_ids, and a causal model decodes without them; remove them')
    if case.segments and 0 < known <= max(case.segments):
        raise ParityError(
            f'case "{case.id}" has the token type {max(case.segments)}, and the model has only those under {known}; '
            "give it ids with token_type_ids that the model knows"
        )


def _classes(config: Any) -> list[str]:
    """Where the outputs do not go through a softmax, an offset does matter; a fixed logit of 0 makes it show."""
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    softmax = config.num_labels > 1 and config.problem_type in (None, "single_label_classification")
    return names if softmax else [*names, "(zero)"]


def stop_ids(checkpoint: Checkpoint, tokenizer: Any) -> list[int]:
    """From the generation config, or else the model's config, or else the tokenizer."""
    from transformers import GenerationConfig

    stop = checkpoint.config.get("text_config", checkpoint.config).get("eos_token_id")
    if (checkpoint.folder / "generation_config.json").is_file():
        stop = GenerationConfig.from_pretrained(checkpoint.folder).eos_token_id
    stop = tokenizer.eos_token_id if stop is None else stop
    return [] if stop is None else [stop] if isinstance(stop, int) else list(stop)


def _disputed(
    checkpoint: Checkpoint, workload: Workload, cases: list[Encoded], tokenizer: Any, seed: int
) -> dict[str, list[int]]:
    """transformers may rebuild a tokenizer its own way, and then the reference is the side that departs."""
    from transformers import PreTrainedTokenizerFast

    path = checkpoint.folder / "tokenizer.json"
    if not path.is_file():
        return {}
    shipped = PreTrainedTokenizerFast(
        tokenizer_file=str(path), chat_template=tokenizer.chat_template, **tokenizer.special_tokens_map
    )
    others = (encode_case(case, shipped, checkpoint.task, seed) for case in workload.cases_as_run)
    return {case.id: other.ids for case, other in zip(cases, others, strict=True) if other.ids != case.ids}
