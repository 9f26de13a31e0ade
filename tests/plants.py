"""Faults and honest differences, each as a candidate function for a Llama-style model.

The tests plant them in a tiny model and benchmarks/catalogue.py in a real one. Each changes only its own instance.
"""

import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from parity_lib import Generation

FAULTS, HONEST = {}, {}


def stock(model, dtype, **options):
    return AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), **options)


def planted(registry):
    """Turn `change(llama)` into a candidate function. The change may return a wrapper to use instead of the model."""

    def register(change):
        def candidate(model, dtype):
            llama = stock(model, dtype)
            with torch.no_grad():
                return change(llama) or llama

        candidate.__name__ = change.__name__
        registry[change.__name__] = candidate
        return candidate

    return register


def attend_with(llama, change):
    """Run `change(module, query, key, value, mask)` on the inputs of attention."""

    def attention(module, query, key, value, mask, **options):
        return sdpa_attention_forward(module, *change(module, query, key, value, mask), **options)

    name = f"planted{id(attention)}"
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, sdpa_mask)
    llama.set_attn_implementation(name)


def change_positions(llama, change):
    rotary = llama.model.rotary_emb
    forward = rotary.forward
    rotary.forward = lambda x, position_ids: forward(x, change(position_ids))


def frequencies(llama, theta):
    count = len(llama.model.rotary_emb.inv_freq)
    return theta ** -(torch.arange(count) / count)


class Chunked:
    """Prefill in chunks of 32 through a cache, then decode one row at a time. Shows tokens only."""

    def __init__(self, llama):
        self.llama = llama

    @torch.no_grad()
    def prefill(self, ids):
        cache = DynamicCache()
        chunks = torch.tensor([ids]).split(32, dim=1)
        return torch.cat([self.llama(chunk, cache=cache).logits[0] for chunk in chunks]), cache

    def logits(self, ids):
        return self.prefill(ids)[0]

    @torch.no_grad()
    def generate(self, prompts, sampling):
        generations = []
        for prompt in prompts:
            logits, cache = self.prefill(prompt)
            tokens = [int(logits[-1].argmax())]
            while len(tokens) < sampling.max_tokens and tokens[-1] not in sampling.stop_ids:
                tokens.append(int(self.llama(torch.tensor([tokens[-1:]]), cache=cache).logits[0, -1].argmax()))
            generations.append(Generation(tokens))
        return generations


@planted(FAULTS)
def rope_base(llama):
    llama.model.rotary_emb.inv_freq = frequencies(llama, 10_000)


@planted(FAULTS)
def positions_in_16_bits(llama):
    change_positions(llama, lambda positions: positions.to(torch.bfloat16))


@planted(FAULTS)
def rope_pair_layout(llama):
    def interleave(module, inputs, output):
        return output.unflatten(-1, (-1, 2, llama.config.head_dim // 2)).transpose(-1, -2).flatten(-3)

    for layer in llama.model.layers:
        layer.self_attn.q_proj.register_forward_hook(interleave)
        layer.self_attn.k_proj.register_forward_hook(interleave)


@planted(FAULTS)
def norm_epsilon(llama):
    for module in llama.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 1e-6


@planted(FAULTS)
def attention_scale(llama):
    for layer in llama.model.layers:
        layer.self_attn.scaling *= 1.069


@planted(FAULTS)
def grouped_heads_tiled(llama):
    def tile(module, query, key, value, mask):
        groups = query.shape[1] // key.shape[1]
        module.num_key_value_groups = 1
        return query, key.repeat(1, groups, 1, 1), value.repeat(1, groups, 1, 1), mask

    attend_with(llama, tile)


@planted(FAULTS)
def last_tile_unmasked(llama):
    def pad(module, query, key, value, mask):
        rows, keys = query.shape[2], key.shape[2]
        if mask is None:
            mask = torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows)[None, None]
        key, value = (torch.nn.functional.pad(tensor, (0, 0, 0, -keys % 64)) for tensor in (key, value))
        return query, key, value, torch.nn.functional.pad(mask, (0, -keys % 64), value=True)

    attend_with(llama, pad)


@planted(FAULTS)
def gemm_drops_its_tail(llama):
    layers = llama.model.layers
    layers[len(layers) * 2 // 5].mlp.down_proj.weight[:, -8:] = 0


@planted(FAULTS)
def decode_has_other_frequencies(llama):
    rotary = llama.model.rotary_emb
    right, wrong = rotary.inv_freq, frequencies(llama, 10_000)
    rotary.register_forward_pre_hook(
        lambda _, args: setattr(rotary, "inv_freq", wrong if args[0].shape[1] == 1 else right)
    )


@planted(FAULTS)
def causal_mask_at_the_wrong_corner(llama):
    def top_left(module, query, key, value, mask):
        rows, keys = query.shape[2], key.shape[2]
        return query, key, value, torch.ones(rows, keys, dtype=torch.bool).tril()[None, None] if rows > 1 else None

    attend_with(llama, top_left)
    return Chunked(llama)


@planted(FAULTS)
def only_row_0_written(llama):
    def zero_later_rows(module, query, key, value, mask):
        if query.shape[2] == 1:
            query[1:], key[1:, :, -1] = 0, 0
        return query, key, value, mask

    attend_with(llama, zero_later_rows)


@planted(FAULTS)
def left_padding_attended(llama):
    def all_ones(module, args, options):
        mask = options.get("attention_mask")
        return args, options if mask is None else options | {"attention_mask": torch.ones_like(mask)}

    llama.model.register_forward_pre_hook(all_ones, with_kwargs=True)


@planted(FAULTS)
def rarest_tenth_suppressed(llama):
    def suppress(module, inputs, logits):
        return logits - 20 * (torch.arange(logits.shape[-1]) >= logits.shape[-1] * 0.9).to(logits.dtype)

    llama.lm_head.register_forward_hook(suppress)


@planted({})
def float16_overflow(llama):
    """Exact in float32 and bfloat16, whose exponents have the room."""
    mlp = llama.model.layers[len(llama.model.layers) // 3].mlp
    mlp.up_proj.weight *= 2.0**15
    mlp.down_proj.weight *= 2.0**-15


@planted(HONEST)
def eager_attention(llama):
    llama.set_attn_implementation("eager")


@planted(HONEST)
def product_split_in_two(llama):
    def split(linear):
        half = linear.in_features // 2
        linear.forward = lambda x: x[..., :half] @ linear.weight[:, :half].T + x[..., half:] @ linear.weight[:, half:].T

    for layer in llama.model.layers:
        split(layer.mlp.down_proj)


@planted(HONEST)
def constant_added(llama):
    llama.lm_head.register_forward_hook(lambda module, inputs, logits: logits + 100)


@planted(HONEST)
def positions_shifted(llama):
    change_positions(llama, lambda positions: positions + 4000)


@planted(HONEST)
def cache_off(llama):
    llama.generation_config.use_cache = False


@planted(HONEST)
def chunked_prefill(llama):
    return Chunked(llama)


@planted(HONEST)
def other_thread_count(llama):
    def with_threads(count):
        return lambda *_: torch.set_num_threads(count)

    llama.register_forward_pre_hook(with_threads(1 if torch.get_num_threads() > 1 else 2))
    llama.register_forward_hook(with_threads(torch.get_num_threads()))


def round_to_4_bits(llama):
    for module in llama.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            step = module.weight.abs().amax(dim=1, keepdim=True) / 7
            module.weight.copy_((module.weight / step).round() * step)


@planted({})
def four_bits(llama):
    round_to_4_bits(llama)


@planted({})
def four_bits_with_rope_base(llama):
    round_to_4_bits(llama)
    llama.model.rotary_emb.inv_freq = frequencies(llama, 10_000)


def patches_the_classes(model, dtype):
    """Corrupts every Llama of its process, so that a reference beside it would agree with it."""
    from transformers.models.llama import modeling_llama

    modeling_llama.rotate_half = lambda x: x.flip(-1)
    return stock(model, dtype)
