import contextlib
import csv
import io
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from mangling import mangled

from parity_lib import ParityError, load_workload
from parity_lib.workloads import files

ROWS = [
    {"id": "a", "prompt": 'Größe, "quoted"; and\na second line'},
    {"id": "b", "messages": [{"role": "user", "content": "你好"}]},
    {"id": "c", "ids": [5, 6, 7]},
    {"id": "d", "state": "It rains.", "question": "Go out?", "type": "choice", "options": ["yes", "no", "1.10"]},
]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [case.model_dump(exclude_none=True) for case in load_workload(tmp_path / name).cases]


def as_csv(rows, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), delimiter=separator)
    writer.writeheader()
    writer.writerows(
        {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()} for row in rows
    )
    return text.getvalue()


WRITERS = {
    "w.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "w.json": json.dumps,
    "under_cases.json": lambda rows: json.dumps({"cases": rows}),
    "w.yaml": yaml.safe_dump,
    "w.csv": as_csv,
    "semicolons.csv": lambda rows: as_csv(rows, ";"),
    "w.tsv": lambda rows: as_csv(rows, "\t"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_cases(tmp_path, name):
    assert read(tmp_path, name, WRITERS[name](ROWS)) == ROWS


@pytest.mark.parametrize("name", WRITERS)
def test_as_windows_saves_it(tmp_path, name):
    text = WRITERS[name](ROWS).replace("\r\n", "\n").replace("\n", "\r\n")
    assert read(tmp_path, name, f"\ufeff{text}\r\n\r\n") == ROWS


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")).filter(str.strip), min_size=1)
)
def test_any_prompt_survives(tmp_path_factory, name, prompts):
    rows = [{"id": str(number), "prompt": prompt} for number, prompt in enumerate(prompts)]
    assert read(tmp_path_factory.getbasetemp(), name, WRITERS[name](rows)) == rows


def test_a_spreadsheet_with_a_title_and_blank_rows(tmp_path):
    text = "Our questions;;\n;;\n Question ;OPTIONS;Owner\n;;\nTea, or coffee?;tea | coffee;ana\n"
    assert read(tmp_path, "w.csv", text) == [
        {"id": "case 1", "question": "Tea, or coffee?", "options": ["tea", "coffee"]}
    ]


def test_a_role_as_people_type_it(tmp_path):
    (case,) = read(tmp_path, "w.jsonl", '[{"role": " User ", "content": "Hello"}]')
    assert case["messages"] == [{"role": "user", "content": "Hello"}]


def test_a_space_after_each_comma(tmp_path):
    assert read(tmp_path, "w.csv", 'id, prompt\na, "one, two"\n') == [{"id": "a", "prompt": "one, two"}]


def test_yaml_keeps_words_that_look_like_other_types(tmp_path):
    assert read(tmp_path, "w.yml", "- {question: 010, options: [no, 1.10, 2024-01-01]}") == [
        {"id": "case 1", "question": "010", "options": ["no", "1.10", "2024-01-01"]}
    ]


def test_plain_text_is_one_prompt_a_line(tmp_path):
    assert [case["prompt"] for case in read(tmp_path, "w.txt", "one\u2028still one\r\n\n  two\n")] == [
        "one\u2028still one",
        "  two",
    ]


def test_spec_bench_questions_are_chats(tmp_path):
    rows = [
        {"question_id": 81, "category": "writing", "turns": ["Describe a harbour.", "Now in verse."]},
        {"question_id": 161, "category": "translation", "turns": ["Übersetze: Tee"], "reference": ["tea"]},
    ]
    assert read(tmp_path, "question.jsonl", WRITERS["w.jsonl"](rows)) == [
        {"id": "writing/81", "messages": [{"role": "user", "content": "Describe a harbour."}]},
        {"id": "translation/161", "messages": [{"role": "user", "content": "Übersetze: Tee"}]},
    ]


@pytest.mark.parametrize("name", [*WRITERS, "w.txt"])
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.data())
def test_a_mangled_file_gives_cases_or_a_message(tmp_path_factory, name, data):
    whole = WRITERS.get(name, str)(ROWS).encode()
    with contextlib.suppress(ParityError):
        assert read(tmp_path_factory.getbasetemp(), name, data.draw(mangled(whole)))


def doubling(value):
    return "\n".join(["- &a0 {prompt: x}", *(f"- &a{step + 1} {value.format(step)}" for step in range(40))])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("w.jsonl", "\n \n", "w.jsonl: the file holds no cases"),
        ("w.json", "[]", "holds no cases"),
        ("w.yaml", "", "holds no cases"),
        ("w.csv", "prompt\n", "holds no cases"),
        ("w.jsonl", '{"prompt": "a"}\n{"prompt": ', "w.jsonl line 2: not JSON"),
        ("w.json", '{"prompt": "a"}\n{"prompt": "b"}', "name the file .jsonl"),
        ("w.yaml", "- a\n- {b", "line 2: not YAML"),
        ("w.jsonl", '{"promt": "a"}', 'did you mean "prompt"'),
        ("w.jsonl", '{"prompt": "a", "ids": [1]}', 'both "prompt" and "ids"'),
        ("w.jsonl", '{"ids": [1, -2]}', '"ids.1": input should be greater'),
        ("w.jsonl", '{"id": 1, "prompt": "a"}\n{"id": 1, "prompt": "b"}', 'line 2: the id "1" is taken'),
        ("w.jsonl", '{"question": "a", "type": "scor", "options": ["x", "y"]}', 'did you mean "score"'),
        ("w.jsonl", '{"prompt": "\\ud83d"}', "line 1"),
        ("w.csv", "question,options\nq,a|b\nq,a\n", 'w.csv row 3: "options" has 1 entry; a choice needs at least 2'),
        ("w.csv", "id,prompt\n1,one\n2,\n", "row 3: a case needs one of"),
        ("w.csv", "id,prompt\n1,one, two\n", "row 2: 3 cells under 2 columns"),
        ("w.csv", 'prompt\n"never closed\nnext\n', "check its quotes"),
        ("w.csv", "name,size\na,1\n", "no header row"),
        ("w.txt", "café".encode("cp1252"), "save the file as UTF-8"),
        ("w.txt", "text".encode("utf-16-le"), "save it as UTF-8"),
        ("w.json", "[" * 100_000, "limit of 64 levels"),
        ("w.jsonl", '{"prompt": "a", "more": ' + "[" * 70 + "]" * 70 + "}", "line 1: its values are nested past"),
        ("w.yaml", "- &a {prompt: x, more: *a}", "limit of 64 levels"),
        ("w.yaml", doubling("[*a{0}, *a{0}]"), "aliases expand past the limit"),
        ("w.yaml", doubling("{{<<: [*a{0}, *a{0}]}}"), "aliases expand past the limit"),
        ("w.yaml", "- prompt: !!int x", "not YAML"),
        ("w.jsonl", '{"prompt": "a", "length": 1000000000000}', '"length": input should be less'),
        ("w.jsonl", '{"ids": [' + "9" * 5000 + "]}", "line 1"),
        ("w.jsonl", '{"question_id": 1, "turns": []}', 'line 1: "turns" is a list'),
        ("w.xlsx", "x", "ends in one of"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_gets_one_message(tmp_path, name, content, message):
    with pytest.raises(ParityError) as refusal:
        read(tmp_path, name, content)
    assert message in str(refusal.value)


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_YAML_BYTES", "MOST_CASES"])
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(files, limit, 2)
    with pytest.raises(ParityError, match="over the limit"):
        read(tmp_path, "w.yaml", "[a, b, c]")


def test_the_built_in_questions_have_their_shape():
    cases = load_workload("questions").cases
    assert len({case.id.split("/")[0] for case in cases}) == 5
    assert len({case.state for case in cases}) == 12
    assert {case.kind for case in cases} == {"choice", "score", "yes_no"}


def test_the_sample_keeps_every_length_boundary_and_every_question_set():
    cases = load_workload("sample").cases
    assert {edge + step for edge in (64, 128, 256) for step in (-1, 0, 1)} <= {case.length for case in cases}
    assert len({case.id.split("/")[0] for case in cases if case.question}) == 5


@pytest.mark.parametrize("name", ["prompts", "questions", "sample"])
@pytest.mark.parametrize("limit", [10, 17])
def test_limit_keeps_the_spread(name, limit):
    everything, kept = load_workload(name).cases, load_workload(name, limit).cases
    assert len({case.id for case in kept}) == limit
    assert {case.kind for case in kept} == {case.kind for case in everything}
    for extreme in (min, max):
        assert extreme(case.size for case in kept) == extreme(case.size for case in everything)
    assert kept == load_workload(name, limit).cases != load_workload(name, limit, seed=1).cases


@pytest.mark.parametrize("name", ["prompts", "questions", "sample", "quick"])
def test_eight_built_in_cases_are_enough_for_a_verdict(name):
    cases = load_workload(name, 8).cases
    assert len({case.state or case.text for case in cases if case.decode is not False}) == 8
