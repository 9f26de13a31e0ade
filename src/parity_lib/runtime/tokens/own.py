"""Set the candidate's own tokenizer and chat template beside the reference's, case by case."""

from contextlib import suppress
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.core.evidence.inputs import AddedCase, Departures, Inputs
from parity_lib.runtime.tokens.encoding import encode_case
from parity_lib.workloads import Case, Workload


def compare_tokens(
    workload: Workload, inputs: Inputs, tokenizer: Any, seed: int
) -> tuple[dict[str, list[int]], Departures]:
    """Its ids for the cases where they are not the reference's, and how else it departs."""
    differing, departures = dict[str, list[int]](), Departures(no_template=not tokenizer.chat_template)

    def mending(case: Case, right: list[list[int]]) -> dict[str, Any] | None:
        for defaults in choices:
            with suppress(ParityError):
                if encode_case(case.with_defaults(defaults), tokenizer, inputs.task, seed).ids in right:
                    return defaults
        return None

    # An engine may fill in an argument that the case leaves out. It is then told the template's own default.
    choices = [{name: value} for name, value in inputs.template_defaults.items()]
    choices += [inputs.template_defaults] if len(choices) > 1 else []
    added = ((each.source, each) for each in inputs.added if each.source and not departures.no_template)
    for case, expected in (*zip(workload.cases_as_run, inputs.cases, strict=True), *added):
        try:
            found, right = encode_case(case, tokenizer, inputs.task, seed), inputs.spellings(expected)
        except ParityError:
            if not isinstance(expected, AddedCase):
                raise
            differing[case.id] = []  # its template refuses what the reference's takes
            continue
        if found.ids in right:
            if found.segments != expected.segments:
                departures.segments[case.id] = (expected.segments, found.segments)
        elif case.is_templated and (mended := mending(case, right)):
            departures.defaults |= mended
        else:
            differing[case.id] = found.ids
            if case.is_templated and inputs.task == "causal" and _reads_back(tokenizer, expected.ids):
                departures.rendered.append(case.id)
    return differing, departures


def _reads_back(tokenizer: Any, ids: list[int]) -> bool:
    """Whether it gives the reference's ids for the reference's text. Then it was given another text."""
    return bool(tokenizer.chat_template) and tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) == ids
