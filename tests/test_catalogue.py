"""Each kind of fault is `different`, in the check where it lives; each honest difference passes."""

import plants
import pytest
from conftest import PLANTS, failing, reason, verdicts

import parity_lib
from parity_lib.techniques.scoreboard.checks import caught, scored

FORWARD, ALONE, BATCH = "forward pass", "decoding alone", "decoding in a batch"
WHERE = {
    "rope_base": {FORWARD},
    "norm_epsilon": {FORWARD},
    "rarest_tenth_suppressed": {FORWARD},
    "four_bits": {FORWARD},
    "two_bos_tokens": {"token ids"},
    "prompt_cut_silently": {FORWARD},
    "decode_has_other_frequencies": {ALONE, BATCH},
    "decode_position_off_by_one": {ALONE, BATCH},
    "only_row_0_written": {BATCH},
    "left_padding_attended": {BATCH},
}


@pytest.fixture(scope="module")
def board(llama):
    """In float32, where every fault must show. The other tests of this file climb from 16 bits."""
    kinds = ["forward", "decoding", "inputs", "weights"]
    return parity_lib.check_faults(model=llama, plants=kinds, dtype="float32", max_tokens=7)


def test_every_fault_is_caught_and_no_honest_difference_is_blamed(board):
    faults, honest = scored(board.evidence.scoreboard)
    assert board.verdict == "equivalent", board
    assert len(faults) >= 30 and all(caught(outcome, outcome.judged) for outcome in faults)
    assert len(honest) >= 10 and {outcome.judged.verdict for outcome in honest} == {"equivalent"}


@pytest.mark.parametrize("name", WHERE)
def test_a_fault_shows_where_it_lives(board, name):
    (outcome,) = (outcome for outcome in board.evidence.scoreboard.outcomes if outcome.name == name)
    found = {check.name.partition(" (")[0] for check in outcome.judged.checks if check.verdict == "different"}
    assert found - {"answers", "blocks", "constants"} == WHERE[name]


def test_only_the_climb_sees_a_small_fault(check):
    def slightly_scaled(model, dtype):
        llama = plants.stock(model, dtype)
        llama.model.layers[1].self_attn.scaling *= 1.002
        return llama

    found = verdicts(check(slightly_scaled))
    assert (found["forward pass (bfloat16)"], found["forward pass (float32)"]) == ("equivalent", "different")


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
