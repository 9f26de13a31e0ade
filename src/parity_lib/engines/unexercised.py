"""What of a checkpoint a workload may leave untried: its tokenizer on other text, and some of its settings."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from parity_lib.documents import read_json
from parity_lib.engines.base import Runner
from parity_lib.engines.checkpoint import Checkpoint
from parity_lib.engines.tokens import load_tokenizer
from parity_lib.evidence.conversion import Misread, Spelling
from parity_lib.sampling import shared_length

SHOWN_TOKENS = 4
TEXTS = {
    "digits after whitespace": "a\n\n1. one\n\n2.  22   333\t4444 x  5",
    "long numbers": "Pi is 3.14159265358979, and 1234567890 is 1,234,567,890.",
    "code": "def f(x):\n\tif x:\r\n        return {'a': [x]}  # it's\n\n\n",
    "spaces at both ends": "  two before, two after  ",
    "capitals and accents": "I'LL say: École, e\u0301cole, STRASSE, Straße, ﬁn, Ⅸ",
    "other scripts": "你好，世界。こんにちは Привет مرحبا नमस्ते 🙂👍🏽",
    "a long text": " ".join(f"Line {line} of a text that goes on." for line in range(1500)),
}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": " What is 1 + 1?\n"}
ASSISTANT = {"role": "assistant", "content": "2."}
CHATS = {"one turn": [USER], "a system turn": [SYSTEM, USER], "several turns": [USER, ASSISTANT, USER]}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
LENGTH_KEY = re.compile(r"^(?!.*mtp).*(rope|window|position|chunk|context|layer_types|seq_len)")
DEFAULTS = {
    "temperature": 1, "top_k": None, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "max_new_tokens": None,
    "suppress_tokens": None, "bad_words_ids": None,
}  # fmt: skip
"""What a server may take from generation_config.json for a request that is silent, with the value that does nothing."""

Encoder = Callable[[], list[int]]


def try_spelling(_runner: Runner, source: Checkpoint, other: Checkpoint) -> Spelling:
    """Through transformers, and through tokenizer.json itself, which transformers may not follow."""
    ours, theirs = load_tokenizer(source), load_tokenizer(other)
    expected, found = _loaded(ours), _loaded(theirs)
    misread = [_misread(name, "tokenizer", expected[name], found[name]) for name in expected]
    if (source.folder / "tokenizer.json").is_file() and (other.folder / "tokenizer.json").is_file():
        before, after = _from_file(source), _from_file(other)
        misread += [
            _misread(name, "tokenizer.json", before[name], after[name], as_loaded=after[name] == expected[name])
            for name in TEXTS
        ]
    return Spelling(tried=len(expected), misread=[each for each in misread if each is not None])


def _loaded(tokenizer: Any) -> dict[str, list[int]]:
    def chat(messages: list[dict[str, str]], **options: Any) -> list[int]:
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        except Exception:  # it has no template, or one that refuses this chat; then so must the other side's
            return []
        return tokenizer.encode(text, add_special_tokens=False)

    encoders: dict[str, Encoder] = {name: partial(tokenizer.encode, text) for name, text in TEXTS.items()}
    encoders |= {f"a chat of {name}": partial(chat, messages) for name, messages in CHATS.items()}
    encoders["a chat with a tool"] = partial(chat, [USER], tools=[TOOL])
    return {name: encode() for name, encode in encoders.items()}


def _from_file(checkpoint: Checkpoint) -> dict[str, list[int]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    return {name: tokenizer.encode(text).ids for name, text in TEXTS.items()}


def _misread(text: str, by: str, expected: list[int], found: list[int], as_loaded: bool = False) -> Misread | None:
    if expected == found:
        return None
    at = shared_length(expected, found)
    shown = slice(at, at + SHOWN_TOKENS)
    return Misread(text=text, by=by, at=at, expected=expected[shown], found=found[shown], as_loaded=as_loaded)


def untried_settings(_runner: Runner, source: Checkpoint, other: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """Those that differ, of the settings that may act only on long text, and of the defaults that a run overrides."""
    from transformers import AutoConfig

    ours, theirs = (
        AutoConfig.from_pretrained(each.folder, trust_remote_code=each.trust_remote_code).get_text_config().to_dict()
        | _defaults(each)
        for each in (source, other)
    )
    for each in (ours, theirs):  # mlx-lm's converter adds this older spelling of rope_type
        (each.get("rope_parameters") or {}).pop("type", None)
    # An older key that repeats one of rope_parameters adds nothing.
    repeated = {key for key, value in (ours.get("rope_parameters") or {}).items() if theirs.get(key) == value}
    keys = sorted(key for key in (ours.keys() | theirs.keys()) - repeated if LENGTH_KEY.match(key) or key in DEFAULTS)
    return {key: (ours.get(key), theirs.get(key)) for key in keys if ours.get(key) != theirs.get(key)}


def _defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    path = checkpoint.folder / "generation_config.json"
    stated = read_json(path) if path.is_file() else {}
    return {key: neutral if stated.get(key) is None else stated[key] for key, neutral in DEFAULTS.items()}
