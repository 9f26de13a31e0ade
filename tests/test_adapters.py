"""A PEFT adapter on its base, unmerged and merged."""

import shutil

import peft
import plants
import pytest
import tiny
from safetensors.torch import load_file, save_file

from parity_lib import ParityError, verify

BRIEF = {"dtype": "float32", "max_tokens": 2}


@pytest.fixture
def adapted(llama):
    tiny.seed()
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(plants.stock(llama, "float32"), config)


@pytest.fixture
def adapter(adapted, tmp_path):
    adapted.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_merged_against_unmerged(check, adapted, adapter, tmp_path):
    merged = check("torch+merged", model=adapter, **BRIEF)
    assert merged.verdict == "equivalent" and merged.analyses[0].ratio() > 0
    tiny.save(adapted.merge_and_unload(), tiny.tokenizer(), tmp_path / "merged")
    assert check("torch", model=adapter, candidate_model=tmp_path / "merged", **BRIEF).verdict == "equivalent"


def test_the_base_alone_is_different_and_an_edit_is_stale(check, llama, adapter, tmp_path):
    assert check("torch", model=adapter, candidate_model=llama, out=tmp_path / "out", **BRIEF).verdict == "different"
    assert verify(tmp_path / "out", model=str(adapter)).stale == []
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=4)
    assert "has changed" in verify(tmp_path / "out", model=str(adapter)).stale[0]


def test_what_would_drop_some_of_the_adapter_is_refused(check, adapter):
    with pytest.raises(ParityError, match="merge it"):
        check("mlx", model=adapter, **BRIEF)
    with pytest.raises(ParityError, match="nothing to merge"):
        check("torch+merged", **BRIEF)
    tensors = load_file(path := adapter / "adapter_model.safetensors")
    save_file({name: each.clone() for name, each in list(tensors.items())[1:]}, path)
    with pytest.raises(ParityError, match="does not fit its base"):
        check("torch", model=adapter, **BRIEF)


def test_dora(check, llama, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, use_dora=True)
    adapted = peft.get_peft_model(plants.stock(llama, "float32"), config)
    for name, parameter in adapted.named_parameters():
        parameter.data *= 1.2 if "magnitude" in name else 1
    adapted.save_pretrained(tmp_path / "dora")
    shutil.copy(f"{llama}/config.json", tmp_path / "dora")
    tiny.save(adapted.merge_and_unload(), tiny.tokenizer(), tmp_path / "merged")
    assert check("torch", model=tmp_path / "dora", candidate_model=tmp_path / "merged", **BRIEF).verdict == "equivalent"


def test_a_budget_hides_no_fault_in_a_merged_model(check, adapted, adapter, tmp_path):
    merged = tiny.save(adapted.merge_and_unload(), tiny.tokenizer(), tmp_path / "merged")
    given = BRIEF | {"model": adapter, "candidate_model": merged, "budget": 10}
    assert check(plants.four_bits, **given).evidence.comparisons[0].weights == "candidate"
    assert check(plants.four_bits_with_rope_base, **given).verdict == "different"
