"""A Llama written from scratch, with its own names, fused projections and RoPE on neighbouring pairs.

Usage: parity run torch -p candidate examples/fused_llama.py:load

It is a plain module from ids to logits. parity pairs its blocks with transformers' by their weights and their order.
"""

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM


def linear(*matrices):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(torch.cat(matrices))
    return layer


class Norm(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain, self.epsilon = nn.Parameter(source.weight.clone()), source.variance_epsilon

    def forward(self, x):
        return functional.rms_norm(x.float(), x.shape[-1:], eps=self.epsilon).type_as(x) * self.gain


class Mixer(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.width, self.base = source.head_dim, source.config.rope_parameters["rope_theta"]
        q, k = (
            each.weight.unflatten(0, (-1, 2, self.width // 2)).transpose(1, 2)
            for each in (source.q_proj, source.k_proj)
        )
        self.qkv = linear(q.flatten(0, 2), k.flatten(0, 2), source.v_proj.weight)
        self.out, self.heads = linear(source.o_proj.weight), [len(q), len(k), len(k)]

    def rotate(self, x):
        angles = torch.arange(x.shape[2])[:, None] * self.base ** -(torch.arange(0, self.width, 2) / self.width)
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.polar(torch.ones(1), angles).to(x.device)).flatten(-2).type_as(x)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.width)).transpose(1, 2).split(self.heads, 1)
        mixed = functional.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.both, self.out = linear(source.gate_proj.weight, source.up_proj.weight), linear(source.down_proj.weight)

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.out(gate * torch.sigmoid(gate) * up)


class Block(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.first, self.mixer = Norm(source.input_layernorm), Mixer(source.self_attn)
        self.second, self.ffn = Norm(source.post_attention_layernorm), FeedForward(source.mlp)

    def forward(self, x):
        x = x + self.mixer(self.first(x))
        return x + self.ffn(self.second(x))


class Llama(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(source.model.embed_tokens.weight.clone())
        self.trunk = nn.Sequential(*map(Block, source.model.layers))
        self.last, self.readout = Norm(source.model.norm), linear(source.lm_head.weight)

    def forward(self, tokens):
        return self.readout(self.last(self.trunk(self.table(tokens))))


@torch.no_grad()
def load(model, dtype):
    return Llama(AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)))
