"""The built-in engines, on real tiny models of each kind."""

import json
import subprocess
import sys

import mlx.core as mx
import mlx_lm
import numpy as np
import plants
import pytest
import tiny
import torch
import transformers
from conftest import failing, noted, reason, verdicts
from safetensors.torch import load_file, save_file

from parity_lib import ParityError, Settings, choose_workload, tokenize
from parity_lib.engines.torch.devices import device_name


def mlx_candidate(bits=None, **config):
    def candidate(model, dtype):
        llama, tokenizer = mlx_lm.load(model, model_config=config)
        llama.set_dtype(getattr(mx, dtype))
        if bits:
            mlx_lm.utils.quantize_model(llama, {}, 64, bits)
        return llama, tokenizer

    return candidate


class TestMlx:
    def test_the_port_is_equivalent(self, check):
        result = check("mlx")
        assert result.verdict == "equivalent"
        assert {"token ids", "decoding alone (float32)", "decoding in a batch (bfloat16)"} <= set(verdicts(result))

    def test_a_checkpoint_saved_by_transformers_loses_its_rope_base(self, check, llama_copy):
        config = json.loads((llama_copy / "config.json").read_text())
        del config["rope_theta"]
        (llama_copy / "config.json").write_text(json.dumps(config))
        assert check("mlx", candidate_model=llama_copy, dtype="float32").verdict == "different"

    def test_8_bits_are_right_but_need_a_budget(self, check):
        result = check("mlx+8bit", dtype="float32")
        assert failing(result) == {"budget (float32)"}
        assert "no budget was stated" in result.sentence

    def test_4_bits_pass_within_a_budget(self, check):
        result = check("mlx+4bit", budget=5)
        assert result.verdict == "equivalent"
        assert {"same answer as original", "max |candidate − original|"} <= set(result.answers_by_type())

    def test_a_fault_inside_4_bits_is_caught(self, check):
        assert "forward pass (float32)" in failing(
            check(mlx_candidate(4, rope_theta=10_000), budget=50, dtype="float32")
        )

    def test_a_checkpoint_that_exists_only_quantized(self, check, llama, tmp_path):
        mlx_lm.convert(llama, str(tmp_path / "q4"), quantize=True)
        honest = check(mlx_candidate(), model=tmp_path / "q4", dtype="float32")
        assert honest.verdict == "equivalent"
        assert noted(honest, "exists only quantized")
        assert check(mlx_candidate(rope_theta=10_000), model=tmp_path / "q4", dtype="float32").verdict == "different"

    def test_as_the_reference(self, check):
        assert check("torch", reference="mlx", dtype="float32").verdict == "equivalent"


def test_compile(check, workload):
    """Scoring only: each way of decoding compiles another graph. `identical` would mean that nothing was compiled."""
    cases = workload(*({"ids": list(range(first, 2 * first)), "decode": False} for first in range(20, 29)))
    assert check("torch+compile", dtype="float32", workload=cases).verdict == "equivalent"


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return tiny.masked(tmp_path_factory.mktemp("masked"))


def encoder(loader, **config):
    return lambda model, dtype: loader.from_pretrained(model, dtype=getattr(torch, dtype), **config)


class TestEncoders:
    def test_a_masked_model(self, check, masked):
        result = check("torch+eager", model=masked)
        question = result.evidence.inputs.cases[-1]
        assert result.verdict == "equivalent"
        assert question.pieces[question.answer_row].strip() == "<mask>"
        assert len(result.answers()) == 6
        assert noted(result, "Batches and their padding were not checked")

    @pytest.mark.parametrize("fault", [{"local_attention": 18}, {"hidden_activation": "gelu_pytorch_tanh"}], ids=str)
    def test_faults_of_a_masked_model(self, check, masked, fault):
        assert check(encoder(transformers.AutoModelForMaskedLM, **fault), model=masked).verdict == "different"

    def test_a_classifier(self, check, tmp_path):
        model = tiny.classifier(tmp_path)
        honest = check("torch+eager", model=model, workload="sample")
        faulty = encoder(transformers.AutoModelForSequenceClassification, local_attention=18)
        assert honest.verdict == "equivalent"
        assert honest.answers_by_type()[["type", "n"]].to_numpy().tolist() == [["class", 35]] * 2
        assert check(faulty, model=model).verdict == "different"

    def test_an_offset_matters_to_a_single_score(self, check, tmp_path):
        def offset(model, dtype):
            reranker = encoder(transformers.AutoModelForSequenceClassification)(model, dtype)
            reranker.classifier.bias.data += 0.5
            return reranker

        assert check(offset, model=tiny.classifier(tmp_path, labels=1), dtype="float32").verdict == "different"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny.mixture(tmp_path_factory.mktemp("mixture"))


class TestMixtureOfExperts:
    def test_changes_of_expert_in_16_bits_are_honest(self, check, mixture):
        assert check(plants.positions_shifted, model=mixture, workload="sample").verdict == "equivalent"

    def test_a_fault_is_caught(self, check, mixture):
        assert failing(check(plants.rope_base, model=mixture)) >= {"forward pass (bfloat16)", "forward pass (float32)"}

    def test_so_is_a_small_one(self, check, mixture):
        assert check(plants.attention_scale, model=mixture, dtype="float32").verdict == "different"

    @pytest.mark.parametrize(("margin", "verdict"), [(2e-6, "equivalent"), (1e-2, "different")])
    def test_a_change_of_expert_in_float32_is_honest_only_at_a_tie(self, check, mixture, tmp_path, margin, verdict):
        """The router is edited so that one token's second and third experts lie `margin` apart, and then swapped."""
        model, words = plants.stock(mixture, "float32"), tiny.tokenizer()
        ids = tokenize(choose_workload(settings := Settings(model=mixture, workload="quick")), settings).cases[8].ids
        router, seen = model.model.layers[1].mlp.gate, []
        router.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(0, -2)[40]))
        with torch.no_grad():
            model(torch.tensor([ids]))
            state = seen[0]
            scores, experts = (router.weight @ state).topk(3)
            router.weight[experts[2]] += (scores[1] - scores[2] - margin) * state / state.square().sum()
        edited = tiny.save(model, words, tmp_path / "edited")

        def swapping(model, dtype):
            def nudge(_, inputs):
                states = inputs[0].flatten(0, -2).clone()
                if len(states) == len(ids):
                    towards = router.weight[experts[2]] - router.weight[experts[1]]
                    states[40] += 3 * margin * towards / towards.square().sum()
                return (states,)

            candidate = plants.stock(model, dtype)
            candidate.model.layers[1].mlp.gate.register_forward_pre_hook(nudge)
            return candidate

        result = check(swapping, model=edited, dtype="float32")
        assert result.verdict == verdict
        assert ("near-tie in an MoE router" in reason(result, "forward pass (float32)")) == (verdict == "equivalent")


def test_a_question_is_answered_by_its_labels(eager, llama):
    case = next(case for case in eager.evidence.inputs.cases if case.kind == "yes_no")
    words = tiny.tokenizer()
    with torch.no_grad():
        logits = plants.stock(llama, "float32")(torch.tensor([case.ids])).logits[0, -1]
    expected = logits[[words.encode(label)[0] for label in ("Yes", "No")]].softmax(-1)
    assert "".join(case.pieces).endswith("Answer Yes or No.</s>\n<s>assistant\n")
    assert np.allclose(eager.answers().query("case == @case.id")["p_reference"].iloc[0], expected, atol=1e-6)


def test_a_shared_prefix_is_scored_once(eager):
    first, second = (case for case in eager.evidence.inputs.cases if case.id in ("chat-one-word", "tone/praise/warmth"))
    assert (first.start, "".join(second.pieces[: second.start])) == (0, "<s>user\n")


class TestRefusals:
    def test_an_unknown_model(self, check, tmp_path, monkeypatch):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(ParityError, match='"no-one/no-model" is not a folder, and the hub did not give it'):
            check("torch", model="no-one/no-model")
        with pytest.raises(ParityError, match="neither a folder nor the name of a hub model"):
            check("torch", model=tmp_path / "absent")
        with pytest.raises(ParityError, match=r"has no config\.json"):
            check("torch", model=tmp_path)

    @pytest.mark.parametrize(
        ("ids", "message"),
        [([5] * 1020, "1,020 tokens and max_tokens adds 12, beyond the model's context of 1,024"), ([701], "outside")],
        ids=["too long", "unknown token"],
    )
    def test_a_case_that_the_model_cannot_take(self, check, workload, ids, message):
        with pytest.raises(ParityError, match=message):
            check("torch", workload=workload({"ids": ids}))

    def test_missing_weights(self, check, llama_copy):
        tensors = load_file(llama_copy / "model.safetensors")
        del tensors["model.layers.1.mlp.up_proj.weight"]
        save_file(tensors, llama_copy / "model.safetensors", {"format": "pt"})
        with pytest.raises(ParityError, match=r"reference: .* lacks 1 of the tensors"):
            check(plants.stock, model=llama_copy, dtype="float32")

    @pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
    def test_an_absent_device(self, check):
        with pytest.raises(ParityError, match='no device "cuda"'):
            check("torch", device="cuda")

    def test_a_gpu_goes_by_the_name_that_torch_gives_it(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: f"GPU {device.index}")
        assert device_name(torch.device("cuda:1")) == "GPU 1"

    def test_a_missing_engine(self, check, monkeypatch):
        monkeypatch.setitem(sys.modules, "mlx_lm", None)
        with pytest.raises(ParityError, match=r"pip install 'parity\[mlx\]'"):
            check("mlx")

    def test_a_model_s_own_code_runs_only_if_asked(self, check, llama_copy, tmp_path, monkeypatch):
        monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
        monkeypatch.setattr("parity_lib.runtime.host._idle", {})
        (llama_copy / "own.py").write_text(
            f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
            "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
            "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
        )
        classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        tiny.edit_json(llama_copy / "config.json", model_type="own", auto_map=classes)
        with pytest.raises(ParityError, match="set trust_remote_code"):
            check("torch", model=llama_copy, trust_remote_code="false")
        assert not (tmp_path / "ran").exists()
        assert check("torch", model=llama_copy, trust_remote_code="true", require="identical").passed

    def test_a_reference_that_does_not_repeat(self, check):
        def with_dropout(model, dtype):
            loader = transformers.AutoModelForCausalLM
            return loader.from_pretrained(model, dtype=getattr(torch, dtype), attention_dropout=0.1).train()

        with pytest.raises(ParityError, match="must repeat bit for bit"):
            check("torch", reference=with_dropout, dtype="float32")

    @pytest.mark.parametrize(
        ("body", "message"),
        [("os.kill(os.getpid(), 11)", "was killed by SIGSEGV"), ("sys.exit(0)", "SystemExit")],
    )
    def test_a_candidate_that_dies(self, check, tmp_path, body, message):
        (tmp_path / "dies.py").write_text(f"import os, sys\ndef load(model):\n    {body}\n")
        with pytest.raises(ParityError, match=message):
            check(f"{tmp_path}/dies.py:load")

    def test_a_misspelt_function(self, check, tmp_path):
        (tmp_path / "mine.py").write_text("def load(model): ...\n")
        with pytest.raises(ParityError, match='did you mean "load"'):
            check(f"{tmp_path}/mine.py:laod")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has batch threads")
def test_only_mlx_s_own_threads_become_batch_threads():
    script = """
import os
from parity_lib.engines.mlx.model import use_device
os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
use_device("cpu")
assert os.sched_getscheduler(0) == os.SCHED_OTHER
assert os.SCHED_BATCH in {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
