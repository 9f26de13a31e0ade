"""The reference's tokenizer, for what passes to and from a server as text. It stays in the worker's process."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.tokens.encoding import load_tokenizer
from parity_lib.runtime.worker import Worker
from parity_lib.techniques.server.replies import Name

BROKEN = "\ufffd"
MARK = "\ue000"
END = re.compile(r"end_?of_?(text|turn)|\beo[stm]|im_end|</s>", re.IGNORECASE)
"""llama.cpp stops at every token with such a name, whatever the checkpoint says."""


class TextCodec:
    def __init__(self, worker: Worker, checkpoint: Checkpoint) -> None:
        self.worker, self.checkpoint = worker, checkpoint
        added, self.has_template = worker.apply(_attach, checkpoint)
        self.added: set[int] = set(added.values())
        self.ends = {token for text, token in added.items() if END.search(text)}

    def encode(self, text: str) -> list[int]:
        return self.worker.apply(_encode, text)

    def decode(self, ids: Sequence[int], before: Sequence[int] = ()) -> str:
        """The text that these tokens add, without the special ones."""
        return self.worker.apply(_added_text, list(before[-4:]), list(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return self.worker.detokenize(self.checkpoint, [([], list(ids))])[0]

    def as_prompt(self, ids: Sequence[int]) -> str | None:
        """A text that the tokenizer turns into exactly these ids, if there is one."""
        return self.worker.apply(_as_prompt, list(ids))

    def split(self, text: str, before: Sequence[int]) -> list[int]:
        """The likeliest tokens of a generated text, as far as it has whole characters."""
        return self.worker.apply(_split, list(before[-4:]), text.partition(BROKEN)[0])

    def as_turn(self, ids: Sequence[int], arguments: dict[str, Any]) -> str | None:
        """A user's turn that the chat template turns into exactly these ids, if there is one."""
        return self.worker.apply(_as_turn, list(ids), arguments)

    def spellings(self, prompt: str | list[dict[str, Any]], arguments: dict[str, Any] | None = None) -> list[list[int]]:
        """Its ids by transformers, and by the checkpoint's tokenizer.json. None of a chat that the template refuses."""
        return self.worker.apply(_spellings, prompt, arguments or {}, self.checkpoint.folder / "tokenizer.json")

    def identify(self, name: Name | None) -> int | None:
        return self._by_text.get(name) if isinstance(name, str) else name

    @cached_property
    def _by_text(self) -> dict[str, int]:
        return self.worker.apply(_unique_texts)


def _attach(runner: Runner, checkpoint: Checkpoint) -> tuple[dict[str, int], bool]:
    runner.tokenizer = tokenizer = load_tokenizer(checkpoint)
    runner.kept.pop(__name__, None)
    return dict(tokenizer.get_added_vocab()), bool(tokenizer.chat_template)


def _encode(runner: Runner, text: str) -> list[int]:
    return runner.tokenizer.encode(text)


def _rendered(tokenizer: Any, messages: Any, arguments: dict[str, Any]) -> str:
    return tokenizer.apply_chat_template(messages, tokenize=False, **arguments | {"add_generation_prompt": True})


def _as_turn(runner: Runner, ids: list[int], arguments: dict[str, Any]) -> str | None:
    def around(content: str) -> str:
        return _rendered(runner.tokenizer, [{"role": "user", "content": content}], arguments)

    before, _, after = around(MARK).partition(MARK)
    content = _text(runner.tokenizer, ids).removeprefix(before).removesuffix(after)
    return content if runner.tokenizer.encode(around(content), add_special_tokens=False) == ids else None


def _spellings(runner: Runner, prompt: Any, arguments: dict[str, Any], path: Path) -> list[list[int]]:
    from tokenizers import Tokenizer

    tokenizer, special = runner.tokenizer, isinstance(prompt, str)
    try:
        text = prompt if special else _rendered(tokenizer, prompt, arguments)
    except Exception:  # it has no template, or one that raises what it likes
        return []
    found = [tokenizer.encode(text, add_special_tokens=special)]
    if path.is_file():
        own = runner.kept[__name__] = runner.kept.get(__name__) or Tokenizer.from_file(str(path))
        added = len(found[0]) - len(tokenizer.encode(text, add_special_tokens=False))
        shipped = own.encode(text, add_special_tokens=special).ids
        # Only its way of splitting text is an alternative: a BOS that transformers adds must be there.
        if len(shipped) - len(own.encode(text, add_special_tokens=False).ids) == added:
            found.append(shipped)
    return found


def _text(tokenizer: Any, ids: list[int], skip: bool = False) -> str:
    return tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)


def _added_text(runner: Runner, before: list[int], ids: list[int]) -> str:
    start, whole = (_text(runner.tokenizer, each, skip=True) for each in (before, before + ids))
    return whole.removeprefix(start) if whole.startswith(start) else _text(runner.tokenizer, ids, skip=True)


def _as_prompt(runner: Runner, ids: list[int]) -> str | None:
    texts = (_text(runner.tokenizer, ids[start:]) for start in (0, 1))  # the tokenizer may add the first itself
    return next((text for text in texts if text and runner.tokenizer.encode(text) == ids), None)


def _split(runner: Runner, before: list[int], text: str) -> list[int]:
    """A SentencePiece tokenizer puts a space before a text, so this one is read after a line break."""
    tokenizer = runner.tokenizer
    lead, whole, alone = (tokenizer.encode(each, add_special_tokens=False) for each in ("\n", f"\n{text}", text))
    if _added_text(runner, before, alone) != text and whole[: len(lead)] == lead:
        return whole[len(lead) :]
    return alone


def _unique_texts(runner: Runner) -> dict[str, int]:
    """Each token by the text that it adds and, where that names no other, by its entry in the vocabulary."""
    tokenizer, found = runner.tokenizer, defaultdict(list)
    vocabulary, lead = tokenizer.get_vocab(), tokenizer.encode("a", add_special_tokens=False)
    start = len(_text(tokenizer, lead))
    for token in vocabulary.values():
        found[_text(tokenizer, [*lead, token])[start:]].append(token)
    entries = {entry: token for entry, token in vocabulary.items() if entry not in found}
    return entries | {text: ids[0] for text, ids in found.items() if len(ids) == 1 and text and BROKEN not in text}
