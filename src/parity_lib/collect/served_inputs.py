"""How a server turns the text and the chats of the workload into tokens."""

from collections.abc import Iterator

from parity_lib.engines.servers.caller import Caller
from parity_lib.engines.servers.dialects import Messages
from parity_lib.evidence.inputs import Encoded, Inputs
from parity_lib.evidence.records import OwnTokens
from parity_lib.fingerprints import fingerprint_value
from parity_lib.progress import track
from parity_lib.workloads import Workload


def compare_tokenization(
    workload: Workload, inputs: Inputs, caller: Caller
) -> tuple[OwnTokens | None, dict[str, tuple[int, int]], list[str]]:
    """Its ids where it shows them, or else its counts beside the reference's; and notes.

    Where transformers departs from the checkpoint's own tokenizer.json, a server may follow either.
    """
    server, shows_ids = caller.server, caller.probe.tokenizes
    differing: dict[str, list[int]] = {}
    counts: dict[str, tuple[int, int]] = {}
    asked, answered = set(), set()
    for case, prompt in track(list(_prompts(workload, inputs, caller)), "server: tokenizing"):
        right = [case.ids, inputs.disputed.get(case.id, case.ids)]
        asked.add(is_chat := not isinstance(prompt, str))
        if shows_ids and (ids := server.tokenize(prompt)) is not None:
            differing |= {} if ids in right else {case.id: ids}
            answered.add(is_chat)
        elif (is_chat or caller.probe.takes_ids) and (count := server.count(prompt)) is not None:  # or it ran as text
            counts[case.id] = (count if count in map(len, right) else len(case.ids), count)
            answered.add(is_chat)
    notes = []
    if True not in answered and caller.words.has_template:
        why = "it answered no chat" if True in asked else "no case is a chat that ends with the user's turn"
        notes.append(f"Its chat template was not checked: {why}.")
    template = server.facts.get("template")
    template = fingerprint_value(template) if template and differing else inputs.fingerprints["template"]
    return OwnTokens(differing=differing, template=template) if shows_ids and answered else None, counts, notes


def _prompts(workload: Workload, inputs: Inputs, caller: Caller) -> Iterator[tuple[Encoded, str | Messages]]:
    """Each case as a user would send it. Servers differ on a chat that ends with the assistant, so that is text."""
    for source, case in zip(workload.cases, inputs.cases, strict=True):
        messages = [message.model_dump() for message in source.messages or []]
        if messages and source.question is None and caller.words.has_template and messages[-1]["role"] != "assistant":
            yield case, messages
        elif source.ids is None and (text := caller.words.as_prompt(case.ids)) is not None:
            yield case, text
