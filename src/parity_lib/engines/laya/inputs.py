"""Turn cases into the rows and batches of a laya model, with laya's own code."""

import json
from collections import defaultdict
from typing import Any

from laya import Agent
from laya.common import render_options, temp_bucket

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import Decision, Encoded, Inputs
from parity_lib.core.evidence.records import OwnTokens
from parity_lib.core.evidence.trace import Question
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.tokens.encoding import pieces, tokenizer_fingerprints
from parity_lib.runtime.tokens.influence import optional_fields, unread_note
from parity_lib.workloads import Case, Workload
from parity_lib.workloads.cases import structured
from parity_lib.workloads.laya_format import laya_definition

LARGEST_BATCH = 32
POOLED_BATCH = 6
"""States with one question each share a batch, as in `predict_batch`, so that padding is always put to the test."""
SPELT_TOKENS = 24
"""A report quotes no more than the end of a row."""


def encode(agent: Any, question: Question) -> dict[str, Any]:
    """One row, as this agent's `predict` builds it. Of a list, laya keeps the end and not the start."""
    state, definition = question
    # An ONNXAgent has no defaults for these.
    limits = agent.cfg.get("max_len", 512), agent.cfg.get("head_max_len", 192)
    internal = {"question": agent._to_internal(json.loads(definition))}
    return agent._encode_state(structured(state), list(internal), internal, *limits)[0]


def _temperature(agent: Any, row: dict[str, Any]) -> float:
    bucket = temp_bucket(row["qtype"], len(row["markers"]))
    return float(agent.temperature_by_options.get(bucket, agent.temperature[row["qtype"]]))


def encode_workload(workload: Workload, checkpoint: Checkpoint) -> Inputs:
    agent = Agent(str(checkpoint.folder), device="cpu")
    batches = {case: batch for batch in _batches(workload.cases) for case in batch}
    groups: dict[str, int] = {}
    cases = []
    for index, case in enumerate(workload.cases):
        cases.append(encoded := _encode_case(agent, case, batches[index]))
        encoded.group = groups.setdefault(case.subject or case.text, index)
    return Inputs(
        workload=workload.name,
        available=workload.available,
        task="decision",
        vocab_size=max(len(case.options) for case in cases),
        actions=agent.model.act_head[-1].out_features,
        stop_ids=[],
        cases=cases,
        fingerprints={"workload": workload.fingerprint, "tokenizer": checkpoint.tokenizer_fingerprint()}
        | tokenizer_fingerprints(agent.tok),
        notes=unread_note(sorted({name for case in workload.cases_as_run for name in optional_fields(case)})),
    )


def _encode_case(agent: Any, case: Case, batch: list[int]) -> Encoded:
    if case.question is None:
        raise ParityError(
            f'case "{case.id}" is not a question, and laya answers nothing else; '
            "set workload to presets, questions or a file of questions"
        )
    definition = laya_definition(case)
    question = (case.state or "", json.dumps(definition, ensure_ascii=False))
    try:
        Agent._check_question(case.id, definition)
        row = encode(agent, question)
    except ValueError as error:
        raise ParityError(f'laya refuses case "{case.id}": {error}') from None
    names = ["false", "true"] if case.kind == "yes_no" else case.choices
    head, tail = row["ids"][:-SPELT_TOKENS], row["ids"][-SPELT_TOKENS:]
    return Encoded(
        id=case.id,
        kind=case.kind,
        ids=row["ids"],
        pieces=[""] * len(head) + pieces(agent.tok, tail, head),
        question=case.question,
        options=[names[option] for option in definition.get("option_order", range(len(names)))],
        labels=list(range(len(row["markers"]))),
        decision=Decision(
            question=question,
            batch=batch,
            temperature=_temperature(agent, row),
            dropped=_uncut_length(agent, definition, row) - len(row["ids"]),
        ),
    )


def _uncut_length(agent: Any, definition: dict[str, Any], row: dict[str, Any]) -> int:
    """Of [CLS] question [SEP], a marker before each option, and [SEP] state [SEP]. laya counts only the state's cut."""
    internal = agent._to_internal(definition)
    texts = [f"{internal['t']} question: {internal['ins']}", *(f" {option}" for option in render_options(internal))]
    encoded = agent.tok([text.replace(agent.tok.mask_token, " ") for text in texts], add_special_tokens=False)
    return sum(map(len, encoded["input_ids"])) + len(row["markers"]) + row["state_stats"]["state_tokens"] + 4


def _batches(cases: list[Case]) -> list[list[int]]:
    """All the questions about a state, as in `predict`."""
    by_state = defaultdict(list)
    for index, case in enumerate(cases):
        by_state[case.state].append(index)
    pools = [(members, LARGEST_BATCH) for members in by_state.values() if len(members) > 1]
    pools.append(([members[0] for members in by_state.values() if len(members) == 1], POOLED_BATCH))
    return [members[start : start + size] for members, size in pools for start in range(0, len(members), size)]


def own_tokens(agent: Any, inputs: Inputs) -> OwnTokens:
    rows = [(case, encode(agent, case.decision.question)) for case in inputs.cases if case.decision]
    return OwnTokens(
        differing={case.id: row["ids"] for case, row in rows if row["ids"] != case.ids},
        template=tokenizer_fingerprints(agent.tok)["template"],
        temperatures={case.id: _temperature(agent, row) for case, row in rows},
    )
