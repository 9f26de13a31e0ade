"""Compile a grammar for a tokenizer."""

import re
from collections.abc import Sequence
from typing import Any

import transformers
import xgrammar

from parity_lib.common.errors import ParityError
from parity_lib.techniques.grammar.grammars import Grammar

LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


def make_compiler(tokenizer: Any, width: int | None = None, stop_ids: Sequence[int] | None = None) -> Any:
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):  # mlx-lm wraps one
        stop_ids, tokenizer = stop_ids or sorted(tokenizer.eos_token_ids), tokenizer._tokenizer
    stops = list(stop_ids) if stop_ids else None
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=width, stop_token_ids=stops)
    )


def compile_with(compiler: Any, grammar: Grammar) -> Any:
    if grammar.kind == "json":
        return compiler.compile_builtin_json_grammar()
    method = {"schema": compiler.compile_json_schema, "regex": compiler.compile_regex, "ebnf": compiler.compile_grammar}
    try:
        return method[grammar.kind](grammar.text)
    except (RuntimeError, ValueError) as error:
        reason = " ".join(LOG_PREFIX.sub("", str(error)).split())
        raise ParityError(f"xgrammar cannot compile the {grammar.kind}: {reason}") from None
