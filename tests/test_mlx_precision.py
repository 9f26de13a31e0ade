"""What mlx-lm rounds to 16 bits at every dtype is no fault of its logic. What a user's port rounds is one."""

from pathlib import Path
from types import SimpleNamespace

import hybrids
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny
import torch
import transformers
from conftest import failing, noted
from mlx.utils import tree_flatten
from mlx_lm.models import gemma3_text
from safetensors.torch import load_file, save_file

from parity_lib.common.arrays import to_float32
from parity_lib.common.errors import EngineError
from parity_lib.core.plugins import parse_engine
from parity_lib.engines.mlx import model as mlx_engine
from parity_lib.runtime.checkpoint import find_checkpoint
from parity_lib.runtime.runner import Load
from parity_lib.techniques.speculative.drafting import Drafting

NORM = "language_model.model.layers.0.input_layernorm.weight"
FORWARD = "forward pass (float32)"
BRIEF = {"max_tokens": 2, "only": ["proverb", "sql", "tide-63"]}


def in_bfloat16(folder):
    """As on the hub, with norms that are not round numbers."""
    path = Path(folder) / "model.safetensors"
    tensors = {name: t + 0.2 * torch.randn(t.shape) if "norm" in name else t for name, t in load_file(path).items()}
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return str(folder)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """mlx-lm adds 1 to its norms as it loads them."""
    return in_bfloat16(hybrids.untrained(tmp_path_factory.mktemp("models") / "qwen"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """mlx-lm scales its embeddings by the root of 80, in bfloat16."""
    tiny.seed()
    folder = tmp_path_factory.mktemp("models") / "gemma"
    own = {
        "hidden_size": 80, "num_hidden_layers": 2, "head_dim": 16, "rope_parameters": None, "initializer_range": 0.1,
        "sliding_window_pattern": 2, "pad_token_id": 2,
    }  # fmt: skip
    model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**tiny.DECODER | own))
    tiny.save(model, tiny.tokenizer(), folder)
    return in_bfloat16(folder)


def cast(change=lambda port: None):
    def load(model, dtype):
        port, _ = mlx_lm.load(model)
        port.set_dtype(getattr(mx, dtype))
        change(port)
        return port

    return load


def load(folder, dtype, engine="mlx"):
    return mlx_engine.load(Load(parse_engine(engine), find_checkpoint(folder), dtype))


def tensors(runner):
    return dict(tree_flatten(runner.driven.parameters()))


def test_norms_that_are_stored_less_one(check, qwen):
    result = check("mlx", model=qwen, dtype="float32", max_tokens=2)
    assert result.verdict == "equivalent" and noted(result, f"computes 7 of the tensors, such as {NORM}")


def test_a_constant_in_a_model_that_the_user_loads_and_casts(check, gemma):
    result = check(cast(), model=gemma, **BRIEF)
    assert [comparison.precision for comparison in result.analyses] == ["bfloat16", "float32"]
    assert not failing(result) and result.analyses[1].ratio() < 3
    assert noted(result, "rounds the constant 8.94427 to 8.9375 whatever the dtype. For the float32 run")


def test_a_model_that_the_user_wraps(check, qwen):
    class Wrapper:
        def __init__(self, model, dtype):
            self.port = cast()(model, dtype)

        def logits(self, ids):
            return self.port(mx.array([ids]))

    assert check(Wrapper, model=qwen, dtype="float32").verdict == "equivalent"


def test_a_tensor_that_the_user_changed_is_not_put_right(check, qwen):
    def change(port):
        port.layers[0].input_layernorm.weight *= 1.002

    result = check(cast(change), model=qwen, dtype="float32", **BRIEF)
    assert FORWARD in failing(result) and noted(result, "computes 6 of the tensors")


def test_a_constant_that_the_user_s_own_code_rounds_is_judged(check, gemma):
    class Scaled(gemma3_text.MLP):
        def __call__(self, x):
            return super().__call__(x * mx.array(0.3, mx.bfloat16).astype(x.dtype) / 0.3)

    def change(port):
        port.layers[0].mlp.__class__ = Scaled

    assert FORWARD in failing(check(cast(change), model=gemma, dtype="float32", **BRIEF))


@pytest.mark.parametrize("engine", ["mlx", "mlx+4bit"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_norm_has_all_the_digits_of_its_dtype_and_integer_weights_stay(qwen, engine, dtype):
    stored = load_file(Path(qwen) / "model.safetensors")[NORM.removeprefix("language_model.")]
    narrow, wide = (tensors(load(qwen, each, engine)) for each in ("bfloat16", dtype))
    np.testing.assert_array_equal(to_float32(wide[NORM]), (stored.float() + 1).to(getattr(torch, dtype)).float())
    assert load(qwen, dtype, engine).precision == dtype
    packed = [name for name in wide if wide[name].dtype == mx.uint32]
    assert bool(packed) == (engine != "mlx") and all(mx.array_equal(narrow[name], wide[name]) for name in packed)


def test_the_stored_dtype_runs_as_mlx_lm_has_it_and_other_models_are_left_alone(gemma):
    def logits(port):
        return to_float32(port(mx.array([[5, 6, 7]])))

    before, narrow, wide = logits(cast()(gemma, "float32")), load(gemma, "bfloat16"), load(gemma, "float32")
    assert not narrow.notes and np.array_equal(logits(narrow.driven), logits(mlx_lm.load(gemma)[0]))
    assert not np.array_equal(logits(wide.driven), before) and np.array_equal(logits(cast()(gemma, "float32")), before)


def test_a_draft_model(llama, gemma):
    runner, drafts = load(llama, "float32"), Drafting("model", find_checkpoint(gemma))
    request = Load(parse_engine("mlx"), find_checkpoint(llama), "float32", additions=(drafts,))
    drafts.attach(runner, request, SimpleNamespace(vocab_size=701))
    expected = transformers.AutoModelForCausalLM.from_pretrained(gemma, dtype=torch.float32)(torch.tensor([[5, 6, 7]]))
    np.testing.assert_allclose(to_float32(runner.draft_logits([5, 6, 7])), expected.logits.detach(), atol=3e-5)
    assert [note.partition(" rounds")[0] for note in runner.notes] == ["In the draft model: mlx-lm's Gemma3Model"]


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU runs mixtures in 16 bits")
@pytest.mark.parametrize("candidate", ["mlx", cast()], ids=["built in", "function"])
def test_a_mixture_in_16_bits_on_a_cpu_is_told_the_way_out(check, tmp_path, candidate):
    mixture = tiny.mixture(tmp_path, steps=0)
    with pytest.raises(EngineError, match="mixture of experts only in float32; set dtype to float32"):
        check(candidate, model=mixture, **BRIEF)
