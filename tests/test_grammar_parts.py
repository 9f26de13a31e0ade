"""The public processor in users' own loops, the forms of a grammar, and the independent parsers."""

import json
import re
import socket
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
import tiny
import torch
import transformers
import xgrammar
from mlx_lm.tokenizer_utils import TokenizerWrapper
from xgrammar.testing import _is_grammar_accept_string

from parity_lib import GrammarProcessor, ParityError, compile_grammar, load_workload
from parity_lib.techniques.grammar.grammars import Grammar, assign_grammars, read_grammar
from parity_lib.techniques.grammar.parsers import parse

PATTERN = "[a-f]{3}-[0-9]{2}"


@pytest.fixture(scope="module")
def words():
    return tiny.tokenizer()


@pytest.fixture(scope="module")
def code(words):
    return compile_grammar(f"regex:{PATTERN}", words)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}], ids=["beams", "samples"])
def test_one_processor_serves_beams_and_samples_of_a_mixed_batch_twice(words, code, options):
    tiny.seed()
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.DECODER | {"vocab_size": 768}))
    processor = GrammarProcessor([None, code])
    for prompts in ([[5, 6, 7], [8, 9, 10]], [[11, 12], [13, 14]]):
        more = {"max_new_tokens": 8, "num_return_sequences": 3, "pad_token_id": 1, "logits_processor": [processor]}
        output = model.generate(torch.tensor(prompts), **options, **more)[:, len(prompts[0]) :]
        fits = [bool(re.fullmatch(PATTERN, text)) for text in words.batch_decode(output, skip_special_tokens=True)]
        assert fits == [False] * 3 + [True] * 3


def test_one_processor_serves_interleaved_requests_as_each_token_says(words):
    """As mlx-lm's batches call a shared processor. The expected set owes nothing to a bitmask."""
    grammar, rng = compile_grammar("json", TokenizerWrapper(words)), np.random.default_rng(0)
    processor, requests = GrammarProcessor(grammar), [([7, 8], []), ([9], []), ([7, 8], [])]
    for _ in range(6):
        for prompt, output in requests:
            matcher = xgrammar.GrammarMatcher(grammar)
            assert all(map(matcher.accept_token, output))
            if not matcher.is_terminated():
                expected = [token for token in range(len(words)) if matcher.fork().accept_token(token)]
                logits = processor(mx.array(prompt + output), mx.ones((1, 800), mx.bfloat16))
                assert logits.dtype == mx.bfloat16
                assert np.flatnonzero(np.array(logits[0] == 1)).tolist() == expected
                output.append(int(rng.choice(expected)))


def test_after_a_forbidden_draft_only_stopping_is_open_until_it_is_taken_back(words, code):
    processor, (good, bad) = GrammarProcessor(code), words.convert_tokens_to_ids(["a", "z"])
    calls = [[5], [5, good], [5, good, bad], [5, good]]
    masks = [processor(torch.tensor([ids]), torch.zeros(1, len(words)))[0].isfinite() for ids in calls]
    assert masks[2].nonzero().flatten().tolist() == [words.eos_token_id]
    assert torch.equal(masks[1], masks[3]) and masks[1][good]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ('{"type": "object",}', r"not JSON: .* \(line 1, column"),
        ({"properties": {"a": {"minLength": "2"}}}, r"not valid at \$.properties.a.minLength"),
        ({"$ref": "#/$defs/none"}, "which it does not hold"),
        ("schema:[1]", "a schema is a JSON object"),
        ("regex:", "the regex is empty"),
        ("missing.json", "is not a file"),
        ("[a-z]+", "is not a grammar; give json"),
        (3, "expected json"),
    ],
)
def test_a_bad_grammar_is_refused(given, message):
    with pytest.raises(ParityError, match=message):
        read_grammar(given)


def test_a_schema_never_opens_a_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for schema in (
            {"$ref": address},
            {"items": {"anyOf": [{"$dynamicRef": address}]}},
            {"$id": address, "$ref": "b"},
        ):
            with pytest.raises(ParityError, match="parity fetches nothing"):
                read_grammar(schema)
        named = {"$schema": address, "$id": address, "$ref": "#/$defs/a", "$defs": {"a": {"type": "integer"}}}
        assert [parse(read_grammar(named), text).state for text in ("1", "[]")] == ["valid", "invalid"]
        with pytest.raises(BlockingIOError):
            server.accept()


def test_each_case_has_its_own_grammar_unless_one_is_given(tmp_path):
    (tmp_path / "rules.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= "a"\r\n')
    fields = [{}, {"grammar": "free"}, {"regex": "a"}, {"grammar": "rules.gbnf"}, {"schema": {"type": "null"}}]
    path = tmp_path / "cases.json"
    path.write_text(json.dumps([{"prompt": "x"} | each for each in fields]))
    own, common = (assign_grammars(load_workload(path), given, path) for given in (None, "regex:b"))
    assert [grammar and grammar.kind for grammar in own] == ["json", None, "regex", "ebnf", "schema"]
    assert own[3].text == 'root ::= "a"'
    assert [grammar and grammar.text for grammar in common] == ["b", None, "b", "b", "b"]


def test_a_schema_in_yaml_is_not_read_with_its_numbers_as_text(tmp_path):
    path = tmp_path / "cases.yaml"
    path.write_text("- {prompt: x, grammar: {enum: [1, 2]}}")
    with pytest.raises(ParityError, match=r'case "case 1": .* write the schema as JSON'):
        assign_grammars(load_workload(path), None, path)


@pytest.mark.parametrize("text", ['{"a": NaN}', '{"a": 1} x', '{"a": "\n"}', "```json\n{}\n```"])
def test_only_json_is_json(text):
    assert parse(Grammar(kind="json"), text).state == "invalid"


@pytest.mark.parametrize(
    ("given", "alphabet"),
    [
        (r"regex:^a.[\s\d]\s?\W{0,2}\u{e9}?$", "a\n\xa01é"),
        ('root ::= a-b "+" | ("x" root "y"){1,2} # a "comment"\na-b ::= "" | [0-1]{2,}', "+xy01"),
        (r'root ::= [^\]/a-c]* "\"" ("\\" | "\u00e9" | "/" | "\n")? [#^-]+', ']/a"\\é\n#^-'),
        ('root ::=\n  item{2} | "b"\nitem ::= ("a" | "") "c"{0,1} tail\ntail ::= "d" (="a")', "abcd"),
    ],
)
def test_the_parsers_agree_with_xgrammar_on_random_text(given, alphabet):
    grammar, rng = read_grammar(given), np.random.default_rng(0)
    theirs = {"regex": xgrammar.Grammar.from_regex, "ebnf": xgrammar.Grammar.from_ebnf}[grammar.kind](grammar.text)
    texts = sorted({"".join(rng.choice(list(alphabet), rng.integers(6))) for _ in range(400)})
    expected = {text: "valid" if _is_grammar_accept_string(theirs, text) else "invalid" for text in texts}
    assert {text: parse(grammar, text).state for text in texts} == expected
    assert set(expected.values()) == {"valid", "invalid"}


def test_rules_that_the_parser_cannot_read_are_not_called_valid():
    assert parse(Grammar(kind="ebnf", text="root ::= Token(1, 2)"), "a").state == "unparsed"


def test_planning_imports_neither_xgrammar_nor_torch_into_the_caller(llama):
    script = f"""
import sys
import parity_lib as parity
settings = parity.Settings(model={str(llama)!r}, workload="quick", limit=1)
cases = parity.choose_workload(settings)
assert parity.plan_trials(cases, parity.tokenize(cases, settings), settings).synthetic_tests
assert not {{"xgrammar", "torch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
