"""The faster 16-bit product gives the stock path's floor, and never stands in for its bits."""

import pytest
import tiny
import torch
import transformers

import parity_lib
from parity_lib.engines.torch import products
from parity_lib.runtime.runner import ANY_ORDER


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_rounds_as_torch_does(dtype, monkeypatch):
    monkeypatch.setattr(products, "_is_emulated", lambda _: True)
    torch.manual_seed(0)
    layer, values = torch.nn.Linear(1024, 1500).to(dtype).requires_grad_(False), torch.randn(1, 9, 1024).to(dtype)
    exact, stock = values.double() @ layer.weight.double().T + layer.bias.double(), layer(values)
    products.widen_products(layer)
    assert layer(values).equal(stock)
    token = ANY_ORDER.set(True)
    widened = layer(values)
    ANY_ORDER.reset(token)
    assert widened.dtype == dtype
    assert 0.6 < (widened - exact).norm() / (stock - exact).norm() < 1.01


def test_the_stock_path_is_still_identical_on_a_model_with_large_matrices(tmp_path):
    tiny.seed()
    config = transformers.LlamaConfig(**tiny.DECODER | {"intermediate_size": 2048, "num_hidden_layers": 2})
    tiny.save(transformers.LlamaForCausalLM(config), tiny.tokenizer(), tmp_path)
    given = {"model": tmp_path, "workload": "quick", "max_tokens": 4}
    verdicts = [parity_lib.check(candidate=name, **given).verdict for name in ("torch+eager", "torch")]
    assert verdicts == ["equivalent", "identical"]
