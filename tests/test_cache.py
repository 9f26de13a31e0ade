"""The reference is paid for once, is never stale, and memory does not grow with the workload."""

import os
import resource
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import plants
import pytest
import tiny
import torch
import transformers

from parity_lib import ParityError, Settings, choose_workload, judge, load_evidence, measure, record, tokenize, verify
from parity_lib import check as parity_check
from parity_lib.core.evidence.scores import Scores, expand, write_compact, write_scores
from parity_lib.core.evidence.trace import ScoringRequest
from parity_lib.passes import forward
from parity_lib.runtime import cache, host
from parity_lib.techniques.coverage.passes import long_answers


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def scored(check, monkeypatch):
    """Run a check, and count the spans that the reference had to compute."""
    calls, call = [], host._Process.call

    def counting(self, method, arguments):
        if method == "score":
            calls.extend(method for each in arguments[0][0] if not (each.compact and each.compact.exists()))
        return call(self, method, arguments)

    monkeypatch.setattr(host._Process, "call", counting)

    def run(candidate=plants.stock, **more):
        calls.clear()
        assert check(candidate, dtype="float32", limit=3, require="identical", **more).verdict != "inconclusive"
        return calls.count("score")

    return run


def test_a_second_candidate_does_not_pay_again(scored):
    assert scored() > 0
    assert scored(plants.eager_attention) == 0


def test_it_keeps_bulky_logits_as_hidden_states_and_gets_the_same_from_them(check, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE_GB", "0.1")
    config = transformers.Gemma2Config(**tiny.DECODER | {"vocab_size": 8000, "num_hidden_layers": 1, "head_dim": 16})
    model = tiny.save(transformers.Gemma2ForCausalLM(config), tiny.tokenizer(), tmp_path / "capped")
    given = {"model": model, "dtype": "float32", "passes": [forward()]}
    cold = check("torch+eager", **given)
    assert (
        sum(path.stat().st_size for path in (folder / "scores").iterdir())
        < cold.evidence.scored_positions * 8000 * 4 / 10
    )
    assert check("torch+eager", **given).positions().equals(cold.positions())


def test_hidden_states_that_give_other_logits_are_not_used(tmp_path):
    logits = np.random.default_rng(0).normal(size=(3, 100)).astype(np.float32)
    write_scores(tmp_path / "whole", [logits], 3, ScoringRequest((1, 2, 3), start=1), None, keep_logits=True)
    write_compact(Scores(tmp_path / "whole"), logits / 2, tmp_path / "compact")
    assert not expand(Scores(tmp_path / "compact"), lambda hidden: hidden * 2.001, tmp_path / "again")
    assert expand(Scores(tmp_path / "compact"), lambda hidden: hidden * 2, tmp_path / "again")
    assert np.array_equal(Scores(tmp_path / "again").logits, logits[1:])


def test_a_damaged_block_is_noticed_and_computed_again(scored, folder):
    scored()
    with max((folder / "scores").iterdir(), key=lambda path: path.stat().st_size).open("r+b") as file:
        file.seek(-8192, os.SEEK_END)
        file.write(bytes(4096))
    assert (scored(), scored()) == (1, 0)


def test_a_changed_weight_misses_even_if_size_and_date_are_kept(scored, llama_copy):
    cold, weights = scored(model=llama_copy), llama_copy / "model.safetensors"
    stamp, data = weights.stat(), bytearray(weights.read_bytes())
    data[-4] ^= 1
    weights.write_bytes(data)
    os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert scored(model=llama_copy) == cold


def test_a_changed_tokenizer_or_config_misses(scored, llama_copy):
    cold = scored(model=llama_copy)
    tiny.edit_json(llama_copy / "tokenizer_config.json", padding_side="left")
    assert scored(model=llama_copy) == cold
    tiny.edit_json(llama_copy / "config.json", max_position_embeddings=1025)
    assert scored(model=llama_copy) == cold


def test_another_library_version_misses(scored, monkeypatch):
    cold, call = scored(), host._Process.call

    def upgraded(self, method, arguments):
        result = call(self, method, arguments)
        return replace(result, environment=result.environment | {"transformers": "99"}) if method == "load" else result

    monkeypatch.setattr(host._Process, "call", upgraded)
    assert scored() == cold


def test_the_user_s_reference_is_never_cached(check, folder):
    def changed(model, dtype):
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), rms_norm_eps=1e-2)

    assert check(plants.stock, reference=changed, require="identical").verdict == "different"
    assert not list((folder / "scores").glob("*"))


def test_two_runs_at_once_spoil_neither_the_cache_nor_the_report(check, llama, tmp_path):
    given = {"workload": "quick", "dtype": "float32", "max_tokens": 2, "candidate": "torch+eager"}
    code = f"import sys, parity_lib\nassert parity_lib.check(model=sys.argv[1], out=sys.argv[2], **{given})"
    runs = [subprocess.Popen([sys.executable, "-c", code, llama, tmp_path / "out"]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert verify(tmp_path / "out").state == "verified"
    from_the_cache = check(**given)
    assert from_the_cache.checks == judge(load_evidence(tmp_path / "out")).checks
    assert not list((tmp_path / "cache" / "scratch").glob("*/*.safetensors"))


def test_a_damaged_file_is_computed_again(scored, folder):
    cold = scored()
    for path in (folder / "scores").iterdir():
        path.write_bytes(path.read_bytes()[:-5])
    assert scored() == cold


def test_the_cap_holds_and_no_scratch_is_left(scored, folder, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE_GB", "0.0002")
    scored()
    assert 0 < sum(path.stat().st_size for path in (folder / "scores").iterdir()) <= 200_000
    assert not list((folder / "scratch").iterdir())


def test_only_a_dead_run_s_scratch_is_swept(folder):
    living, dead = cache.Scratch(), folder / "scratch" / "dead"
    dead.mkdir()
    for path in (living.path, dead):
        os.utime(path, (0, 0))
    cache.Scratch()
    assert (living.path.exists(), dead.exists()) == (True, False)


def test_too_little_disk_is_refused_at_once():
    with pytest.raises(ParityError, match="GB of disk"):
        cache.Scratch(needs=1e18)


def test_running_out_of_room_in_the_climb_is_no_pass(check):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fills_the_disk(model, dtype):
        if dtype == "float32":
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        return plants.norm_epsilon(model, dtype)

    try:
        with pytest.raises(ParityError, match=r"candidate: .*File too large"):
            check(fills_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_memory_follows_the_longest_case(workload, tmp_path):
    width, length = 20_000, 30
    config = transformers.LlamaConfig(**tiny.DECODER | {"vocab_size": width, "num_hidden_layers": 1})
    model = tiny.save(transformers.LlamaForCausalLM(config), tiny.tokenizer(), tmp_path / "wide")
    ids = np.random.default_rng(0).integers(5, width, (40, length)).tolist()
    settings = Settings(
        model=model, candidate=plants.stock, workload=workload(*({"ids": row, "decode": False} for row in ids))
    )
    inputs = tokenize(cases := choose_workload(settings), settings)
    few = settings.model_copy(update={"limit": 1})
    measure(record(one := choose_workload(few), first := tokenize(one, few), few), first, few)  # for its imports
    tracemalloc.start()
    evidence = measure(record(cases, inputs, settings), inputs, settings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert evidence.scored_positions > 39 * length
    assert peak < 10 * length * width * 4  # a quarter of all the logits


def test_thinned_logits_come_back_from_hidden_states_as_they_were(tmp_path):
    """A long answer keeps only some rows whole, and a second run must be compared with those very rows."""
    hidden, head = np.random.default_rng(0).standard_normal((2, 20, 8), np.float32)
    logits, span = hidden @ head.T, ScoringRequest(tuple(range(20)), start=4, stride=3)
    write_scores(tmp_path / "first", [logits], len(logits), span, None, keep_logits=True)
    write_compact(first := Scores(tmp_path / "first"), hidden, tmp_path / "compact")
    assert expand(Scores(tmp_path / "compact"), lambda kept: kept @ head.T, tmp_path / "second")
    assert np.array_equal(Scores(tmp_path / "second").logits, first.logits)


def test_a_default_check_of_a_wide_vocabulary_gives_the_same_errors_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("parity_lib.runtime.cache.SHARE_FOR_LOGITS", 0)
    sizes = tiny.DECODER | {"vocab_size": 24_000, "num_hidden_layers": 1}
    model = tiny.save(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), tiny.tokenizer(), tmp_path)
    given = {"model": model, "workload": "quick", "quick": False, "dtype": "float32", "blocks": False}
    cold, warm = (parity_check(passes=[forward(), long_answers()], **given) for _ in range(2))
    assert any(case.stride > 1 for case in cold.evidence.inputs.added)
    assert cold.passed and warm.passed
    assert np.array_equal(cold.positions()["kl"], warm.positions()["kl"], equal_nan=True)
