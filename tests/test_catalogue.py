"""Each kind of fault is `different`, in the check where it lives; each honest difference passes."""

import plants
import pytest
from conftest import PLANTS, failing, reason, verdicts

FORWARD, ALONE, BATCH = "forward pass", "decoding alone", "decoding in a batch"
DECODE_ONLY = {
    "decode_has_other_frequencies": {ALONE, BATCH},
    "only_row_0_written": {BATCH},
    "left_padding_attended": {BATCH},
}


@pytest.mark.parametrize("name", plants.FAULTS)
def test_fault_is_different(check, name):
    result = check(plants.FAULTS[name])
    in_float32 = {check.removesuffix(" (float32)") for check in failing(result) if check.endswith("(float32)")}
    assert result.verdict == "different"
    if name in DECODE_ONLY:
        assert in_float32 == DECODE_ONLY[name]
    else:
        assert FORWARD in in_float32


@pytest.mark.parametrize("name", plants.HONEST)
def test_honest_difference_passes(check, name):
    result = check(plants.HONEST[name])
    assert result.passed, result
    assert [rung.precision for rung in result.rungs] == ["bfloat16", "float32"]


def test_only_the_climb_sees_a_small_fault(check):
    def slightly_scaled(model, dtype):
        llama = plants.stock(model, dtype)
        llama.model.layers[1].self_attn.scaling *= 1.002
        return llama

    found = verdicts(check(slightly_scaled))
    assert (found["forward pass (bfloat16)"], found["forward pass (float32)"]) == ("equivalent", "different")


@pytest.mark.parametrize(("name", "verdict"), [("norm_epsilon", "different"), ("positions_shifted", "equivalent")])
def test_float32_alone(check, name, verdict):
    result = check(getattr(plants, name), dtype="float32")
    assert (result.verdict, [rung.precision for rung in result.rungs]) == (verdict, ["float32"])


def test_overflow_shows_in_float16_only(check):
    result = check(plants.float16_overflow, dtype="float16")
    assert "NaN or infinity" in reason(result, "forward pass (float16)")
    assert verdicts(result)["forward pass (float16)"] == "different"
    assert not any(name.endswith("(float32)") for name in failing(result))


def test_a_late_fault_is_located(check):
    slices = check(plants.positions_in_16_bits, dtype="float32").slices().query("facet == 'positions'")
    assert set(slices.query("verdict == 'different'")["slice"]) == {"at positions 256 to 511"}


def test_patched_classes_reach_neither_the_reference_nor_the_next_run(check):
    assert check(f"{PLANTS}:patches_the_classes").verdict == "different"
    assert check("torch+eager").verdict == "equivalent"


def test_a_patch_made_before_the_run_does_not_reach_the_reference(check, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", lambda x: x.flip(-1))
    assert check(plants.stock, dtype="float32", seed=41).verdict == "different"
