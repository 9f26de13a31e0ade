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
    """Its ids where it shows them; its counts beside the reference's; and notes.

    Where transformers departs from the checkpoint's own tokenizer.json, a server may follow either.
    """
    server, shows_ids = caller.server, caller.probe.tokenizes
    differing: dict[str, list[int]] = {}
    counts: dict[str, tuple[int, int]] = {}
    asked, answered = set[bool](), set[bool]()
    prompts = sorted(_prompts(workload, inputs, caller), key=lambda pair: -len(pair[0].ids))
    for case, prompt in track(prompts, "server: tokenizing"):
        right, is_chat = [case.ids, inputs.disputed.get(case.id, case.ids)], not isinstance(prompt, str)
        ids = server.tokenize(prompt) if shows_ids else None
        if ids is not None and ids not in right:
            differing[case.id] = ids
        # What it runs need not be what it shows, so the longest of each kind is counted all the same.
        uncounted = (is_chat or caller.probe.takes_ids) if ids is None else (ids in right and is_chat not in asked)
        if (count := server.count(prompt) if uncounted else None) is not None:
            counts[case.id] = (count if count in map(len, right) else len(case.ids), count)
        asked.add(is_chat)
        answered |= set() if ids is None and count is None else {is_chat}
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
