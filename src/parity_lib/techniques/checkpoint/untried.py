"""What of a checkpoint a workload may leave untried: its tokenizer on other text, and some of its settings."""

import inspect
import math
import re
from pathlib import Path
from typing import Any

from parity_lib.common.documents import read_json
from parity_lib.core.evidence.parting import parting
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.runner import Runner
from parity_lib.runtime.tensor_files import import_gguf
from parity_lib.runtime.tokens.encoding import load_tokenizer, stop_ids
from parity_lib.runtime.tokens.trials import CHATS, TEXTS, USER
from parity_lib.techniques.checkpoint.evidence import Misread, Spelling

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
LENGTH_KEY = re.compile(r"rope|window|position|chunk|context|layer_types|seq_len")
"""A runtime may read such a key though transformers has no field for it."""
IDLE_KEY = re.compile(
    r"mtp|nextn|dtype|quantization|dropout|_token_id$|^_|^output_|label|^return_dict|^architectures|^model_type"
    r"|^transformers_version|^use_cache|^initializer_range|^pretraining_tp|^chunk_size_feed_forward"
)
"""Those that converters rewrite, and that play no part in inference or have a check of their own."""
DEFAULTS = {
    "temperature": 1, "top_k": None, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "max_new_tokens": None,
    "suppress_tokens": None, "bad_words_ids": None,
}  # fmt: skip
"""What a server may take from generation_config.json for a request that is silent, with the value that does nothing."""

GGUF_KEYS = {
    "rms_norm_eps": "*.attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "*.attention.layer_norm_epsilon",
    "layer_norm_epsilon": "*.attention.layer_norm_epsilon",
    "max_position_embeddings": "*.context_length",
    "sliding_window": "*.attention.sliding_window",
}


def try_spelling(_runner: Runner, source: Checkpoint, other: Checkpoint) -> Spelling:
    """Through transformers, and through tokenizer.json itself, which transformers may not follow."""
    ours, theirs = load_tokenizer(source), load_tokenizer(other)
    expected, found = _loaded(ours), _loaded(theirs)
    misread = [_misread(name, "tokenizer", expected[name], found[name]) for name in expected]
    if (source.folder / "tokenizer.json").is_file() and (other.folder / "tokenizer.json").is_file():
        before, after = _from_file(source), _from_file(other)
        built = getattr(ours, "backend_tokenizer", None)
        as_loaded = built is not None and built.to_str() == after.to_str()
        misread += [
            _misread(name, "tokenizer.json", before.encode(text).ids, after.encode(text).ids, as_loaded)
            for name, text in TEXTS.items()
        ]
    return Spelling(tried=len(expected), misread=[each for each in misread if each is not None])


def _loaded(tokenizer: Any) -> dict[str, list[int]]:
    return {name: tokenizer.encode(text) for name, text in TEXTS.items()} | _chats(tokenizer)


def _chats(tokenizer: Any) -> dict[str, list[int]]:
    def chat(messages: list[dict[str, str]], **options: Any) -> list[int]:
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        except Exception:  # it has no template, or one that refuses this chat; then so must the other side's
            return []
        return tokenizer.encode(text, add_special_tokens=False)

    found = {f"a chat of {name}": chat(messages) for name, messages in CHATS.items()}
    return found | {"a chat with a tool": chat([USER], tools=[TOOL])}


def _from_file(checkpoint: Checkpoint) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))


def _misread(text: str, by: str, expected: list[int], found: list[int], as_loaded: bool = False) -> Misread | None:
    if expected == found:
        return None
    return Misread(text=text, by=by, as_loaded=as_loaded, **vars(parting(expected, found)))


def untried_settings(_runner: Runner, source: Checkpoint, other: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """Those that differ. One may act only on long text, or under rounding, or on a request that relies on defaults."""
    (ours, fields), (theirs, _) = _settings(source), _settings(other)
    # An older key that repeats one of rope_parameters adds nothing.
    repeated = {key for key, value in (ours.get("rope_parameters") or {}).items() if theirs.get(key) == value}
    keys = sorted(key for key in (ours.keys() | theirs.keys()) - repeated if key in fields or LENGTH_KEY.search(key))
    return {
        key: (ours.get(key), theirs.get(key))
        for key in keys
        if ours.get(key) != theirs.get(key) and not IDLE_KEY.search(key)
    }


def _settings(checkpoint: Checkpoint) -> tuple[dict[str, Any], set[str]]:
    """As transformers reads them, and the names of those that its class defines."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code)
    text = config.get_text_config()
    more = _defaults(checkpoint) | {"stop tokens": sorted(stop_ids(checkpoint, load_tokenizer(checkpoint)))}
    found = text.to_dict() | more
    (found.get("rope_parameters") or {}).pop("type", None)  # mlx-lm's converter adds this older spelling of rope_type
    return found, {
        *inspect.signature(type(text).__init__).parameters,
        *getattr(text, "__dataclass_fields__", ()),
        *more,
    }


def read_gguf(_runner: Runner, source: Checkpoint, path: Path) -> tuple[Spelling, dict[str, tuple[Any, Any]]]:
    """Its chat template on the trial chats, and those of its settings that are not the source's."""
    reader = import_gguf().GGUFReader(path)

    def stated(key: str) -> Any:
        field = reader.fields.get(key.replace("*", reader.fields["general.architecture"].contents()))
        return None if field is None else field.contents()

    tokenizer = load_tokenizer(source)
    expected = _chats(tokenizer)
    tokenizer.chat_template = stated("tokenizer.chat_template")
    found = _chats(tokenizer)
    misread = [_misread(name, "chat template", expected[name], found[name]) for name in expected]

    config = _settings(source)[0]
    rope = config.get("rope_parameters") or {}
    pairs: dict[str, tuple[Any, Any]] = {key: (config.get(key), stated(name)) for key, name in GGUF_KEYS.items()}
    pairs["rope_theta"] = rope.get("rope_theta"), stated("*.rope.freq_base")
    pairs = {key: pair for key, pair in pairs.items() if None not in pair}  # llama.cpp knows some by architecture
    if rope.get("rope_type") in ("default", "linear", "yarn"):
        pairs["rope scaling factor"] = rope.get("factor", 1), stated("*.rope.scaling.factor") or 1
    elif rope.get("rope_type") in ("llama3", "longrope"):
        pairs["tensors of rope factors"] = True, any(tensor.name.startswith("rope_f") for tensor in reader.tensors)
    differing = {key: pair for key, pair in pairs.items() if not math.isclose(*pair, rel_tol=1e-6)}
    return Spelling(tried=len(expected), misread=[each for each in misread if each is not None]), differing


def _defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    path = checkpoint.folder / "generation_config.json"
    stated = read_json(path) if path.is_file() else {}
    return {key: neutral if stated.get(key) is None else stated[key] for key, neutral in DEFAULTS.items()}
