"""A model that is loaded already, given as the candidate."""

from pathlib import Path

import pytest
import torch
from conftest import noted
from transformers import AutoModelForCausalLM

import parity_lib as parity


def loaded(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


class Plain(torch.nn.Module):
    def __init__(self, model, dropout=0.0):
        super().__init__()
        self.body, self.dropout, self.head = model.model, torch.nn.Dropout(dropout), model.lm_head

    def forward(self, ids):
        return self.head(self.dropout(self.body(ids).last_hidden_state))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_it_is_judged_at_its_own_precision_and_again_after_an_edit(check, llama, dtype):
    model = loaded(llama, getattr(torch, dtype))
    result = check(candidate=model)
    assert result.passed and [each.precision for each in result.evidence.comparisons] == [dtype]
    assert result.sentence.startswith("the loaded LlamaForCausalLM gives the same answers")
    model.model.layers[1].self_attn.scaling *= 2
    assert check(candidate=model).verdict == "different"


def test_its_failure_is_reproduced_with_the_model_itself(check, llama, monkeypatch):
    monkeypatch.chdir(Path(llama).parent)
    model = loaded(llama)
    model.model.layers[1].self_attn.scaling *= 2
    names = {"your_loaded_candidate": model}
    exec(check(candidate=model).reproduction(), names)
    assert names["result"].verdict == "different"


def test_it_is_left_as_it_was(check, llama):
    model, ids = loaded(llama), torch.tensor([[5, 6, 7]])
    before = model(ids).logits
    check(candidate=model)
    assert torch.equal(model(ids).logits, before)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_its_own_checkpoint_is_the_default_reference(llama):
    assert parity.Settings(candidate=loaded(llama)).model == str(llama)
    assert parity.Settings(candidate=loaded(llama), model="org/other").model == "org/other"
    with pytest.raises(parity.ParityError, match="which checkpoint"):
        parity.Settings(candidate=Plain(loaded(llama)))


def test_a_plain_module_from_ids_to_logits(check, llama):
    result = check(candidate=Plain(loaded(llama)))
    assert result.passed and not noted(result, "dropout")


def test_dropout_that_was_left_on_fails_and_is_named(check, llama):
    result = check(candidate=Plain(loaded(llama), dropout=0.1))
    assert result.verdict == "different" and noted(result, "model.eval()")


def test_an_object_that_cannot_be_called(check, llama):
    model = loaded(llama)

    class Engine:
        @torch.no_grad()
        def logits(self, ids):
            return model(torch.tensor([ids])).logits[0]

    assert check(candidate=Engine()).passed


def test_what_mlx_lm_loads_with_or_without_its_tokenizer(check, llama):
    import mlx_lm

    pair = mlx_lm.load(str(llama))
    assert check(candidate=pair).passed and check(candidate=pair[0]).passed
    assert len(parity.Settings(candidates=[pair[0], pair[0], mlx_lm.load(str(llama))[0]]).candidates) == 2


@pytest.mark.parametrize("library", ["torch", "mlx"])
def test_a_notebook_neither_copies_it_nor_takes_it_for_changed(llama, library):
    import mlx_lm

    def load():
        return loaded(llama) if library == "torch" else mlx_lm.load(str(llama))[0]

    model = load()
    names = {"model": str(llama), "candidate": model, "candidates": [model]}
    report = parity.Report(names)
    assert report.settings.candidate.model is model and report.changed() is None
    names["candidate"] = load()
    assert '"candidate" has changed' in report.changed()


def test_anything_else_is_refused_by_name():
    with pytest.raises(parity.ParityError, match="a loaded model, and got a dict"):
        parity.Settings(candidate={"weights": 1})
