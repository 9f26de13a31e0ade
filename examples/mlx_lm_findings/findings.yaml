# What confirm.py shows. docs/mlx-lm.md describes each finding.
# A change replaces each `old` in a file. `quiet` names tensors to scale down, so that an epsilon after them shows.
# The changes are the least that show a cause, and not finished repairs.

neox-gelu:
  architectures: [gpt_neox]
  changes:
    - {file: mlx_lm/models/gpt_neox.py, old: "nn.gelu_approx(", new: "nn.gelu("}

gemma-gelu:
  architectures: [gemma]
  changes:
    - {file: mlx_lm/models/gemma.py, old: "nn.gelu(", new: "nn.gelu_approx("}

bigcode-gelu:
  architectures: [gpt_bigcode]
  changes:
    - {file: mlx_lm/models/gpt_bigcode.py, old: "nn.gelu(", new: "nn.gelu_approx("}

starcoder2-gelu:
  architectures: [starcoder2]
  changes:
    - {file: mlx_lm/models/starcoder2.py, old: "nn.gelu(", new: "nn.gelu_approx("}

gemma2-window:
  architectures: [gemma2]
  changes:
    - file: mlx_lm/models/gemma2.py
      old: "    rope_traditional: bool"
      new: "    sliding_window: int = 4096\n    rope_traditional: bool"
    - file: mlx_lm/models/gemma2.py
      old: "for layer, c in zip(self.layers, cache):"
      new: |-
        masks = [create_attention_mask(h, cache[0], self.args.sliding_window, True), mask]
                for layer, c, mask in zip(self.layers, cache, masks * len(cache)):

mistral-window:
  architectures: [mistral]
  changes:
    - file: mlx_lm/models/llama.py
      old: "cache[self.fa_idx])"
      new: >-
        cache[self.fa_idx], self.sliding_window if self.args.model_type == "mistral" and self.swa_idx is None else None)

starcoder2-window:
  architectures: [starcoder2]
  changes:
    - file: mlx_lm/models/starcoder2.py
      old: "    norm_epsilon: float"
      new: "    sliding_window: Optional[int] = None\n    norm_epsilon: float"
    - {file: mlx_lm/models/starcoder2.py, old: "(h, cache[0])", new: "(h, cache[0], self.args.sliding_window)"}

gemma2-batch-mask:
  architectures: [gemma2]
  changes:
    - file: mlx_lm/models/gemma2.py
      old: "if mask is not None:"
      new: |-
        if mask is not None:
                    mask = mx.expand_dims(mask, -3) if self.repeats > 1 else mask

bigcode-batch-positions:
  architectures: [gpt_bigcode]
  changes:
    - file: mlx_lm/models/gpt_bigcode.py
      old: "mx.array(np.arange(cache[0].offset, cache[0].offset + L))"
      new: "mx.array(cache[0].offset).reshape(-1, 1) + mx.arange(L)"

dynamic-rope-batch:
  architectures: [internlm3]
  changes:
    - file: mlx_lm/models/rope_utils.py
      old: "seq_len = max("
      new: |-
        if isinstance(offset, mx.array):
                    return mx.concatenate([self(row[None], start) for row, start in zip(x, offset.tolist())])
                seq_len = max(

yarn-truncate:
  architectures: [gpt_oss]
  changes:
    - {file: mlx_lm/models/rope_utils.py, old: "beta_slow=1,", new: "beta_slow=1, truncate=True,"}
    - {file: mlx_lm/models/rope_utils.py, old: '"beta_slow",', new: '"beta_slow", "truncate",'}
    - {file: mlx_lm/models/rope_utils.py, old: "math.floor(yarn", new: "(math.floor if truncate else float)(yarn"}
    - {file: mlx_lm/models/rope_utils.py, old: "math.ceil(yarn", new: "(math.ceil if truncate else float)(yarn"}

# Each row chooses by its own length, so its padding is handed in. This is enough to show the cause. A full repair must
# also compute the cached keys again when a text grows past the first context, as transformers does for phi3.
longrope-short-factors:
  architectures: [phi3, phimoe]
  changes:
    - file: mlx_lm/models/rope_utils.py
      old: "self._freqs = mx.array(long_factor"
      new: |-
        self._short = mx.array(short_factor, dtype=mx.float32) * freqs
                self._freqs = mx.array(long_factor
    - file: mlx_lm/models/rope_utils.py
      old: "def __call__(self, x, offset: Union[int, mx.array] = 0):"
      new: |-
        def __call__(self, x, offset=0):
                padding = getattr(self, "_padding", None)
                lengths = mx.array(offset + x.shape[-2] - (0 if padding is None else padding)).reshape(-1, 1, 1, 1)
                scaled = x.at[..., : self.dim].multiply(self._scale)
                short = mx.fast.rope(
                    scaled, self.dim, traditional=False, base=None, scale=1.0, offset=offset, freqs=self._short
                )
                return mx.where(lengths > self.original_max_position_embeddings, self.long(x, offset), short)

            def long(self, x, offset):
    - file: mlx_lm/models/phi3.py
      old: "B, L, D = x.shape"
      new: 'B, L, D = x.shape; self.rope._padding = getattr(cache, "_right_padding", None)'
    - file: mlx_lm/models/phimoe.py
      old: "B, L, D = x.shape"
      new: 'B, L, D = x.shape; self.rope._padding = getattr(cache, "_right_padding", None)'

# This one is in transformers, which keeps the short factors at every length.
phimoe-long-factors:
  architectures: [phimoe]
  changes:
    - file: transformers/models/phimoe/modeling_phimoe.py
      old: "inv_freq, attention_scaling = self.rope_init_fn(self.config)"
      new: "inv_freq, attention_scaling = self.inv_freq, self.attention_scaling"

glm-partial-rope:
  architectures: [glm]
  changes:
    - file: mlx_lm/models/glm.py
      old: "    rope_theta: float"
      new: "    partial_rotary_factor: float = 0.5\n    rope_theta: float"
    - {file: mlx_lm/models/glm.py, old: "dims=self.head_dim", new: "dims=int(self.head_dim * args.partial_rotary_factor)"}

falcon-h1-key-multiplier:
  architectures: [falcon_h1]
  changes:
    - {file: mlx_lm/models/falcon_h1.py, old: ' or name.endswith("k_proj.weight")', new: ""}
    - {file: mlx_lm/models/falcon_h1.py, old: "key_proj.weight", new: "k_proj.weight"}

falcon-h1-norm-groups:
  architectures: [falcon_h1]
  changes:
    - file: mlx_lm/models/falcon_h1.py
      old: "mx.fast.rms_norm(\n            hidden_states, self.weight, self.variance_epsilon\n        )"
      new: >-
        self.weight * mx.fast.rms_norm(
        mx.unflatten(hidden_states, -1, (self.n_groups, -1)), None, self.variance_epsilon).flatten(-2)

mamba-padding:
  architectures: [mamba, falcon_mamba]
  changes:
    - file: mlx_lm/models/mamba.py
      old: "        output, (new_conv_cache,"
      new: |-2
                ends = mx.full(x.shape[:1], x.shape[1])
                if cache is not None and cache.lengths is not None:
                    ends = mx.clip(cache.lengths, 0, ends)
                    cache.advance(x.shape[1])
                output, (new_conv_cache,
    - {file: mlx_lm/models/mamba.py, old: "x, conv_cache, state_cache", new: "x, conv_cache, state_cache, ends"}
    - file: mlx_lm/models/mamba.py
      old: "x_full[:, -(K - 1) :, :]"
      new: "mx.take_along_axis(x_full, ends[:, None, None] + mx.arange(K - 1)[:, None], 1)"
    - {file: mlx_lm/models/mamba.py, old: "A, current_state)", new: "A, current_state, (t < ends)[:, None])"}
    - {file: mlx_lm/models/mamba.py, old: "state=None):", new: "state=None, real=True):"}
    - {file: mlx_lm/models/mamba.py, old: "self.dt_proj(delta))", new: "self.dt_proj(delta)) * real"}

mamba2-norm-groups:
  architectures: [mamba2]
  changes:
    - {file: mlx_lm/models/mamba2.py, old: "self.norm(y, gate)", new: "self.norm(y, gate, self.n_groups)"}
    - {file: mlx_lm/models/mamba2.py, old: "gate: mx.array = None", new: "gate: mx.array = None, groups: int = 1"}
    - file: mlx_lm/models/mamba2.py
      old: "mx.fast.rms_norm(hidden_states, self.weight, self.eps)"
      new: "self.weight * mx.fast.rms_norm(mx.unflatten(hidden_states, -1, (groups, -1)), None, self.eps).flatten(-2)"

nemotron-h-padding:
  architectures: [nemotron_h]
  changes:
    - file: mlx_lm/models/nemotron_h.py
      old: "self.time_step_limit,\n            mask,"
      new: "self.time_step_limit, mask, cache.lengths if cache else None,"

jamba-router:
  architectures: [jamba]
  changes:
    - {file: mlx_lm/models/jamba.py, old: "self.router(x)", new: "mx.softmax(self.router(x), axis=-1, precise=True)"}
    - {file: mlx_lm/models/jamba.py, old: "scores = mx.softmax(scores, axis=-1, precise=True)", new: ""}

jamba-padding:
  architectures: [jamba]
  changes:
    - file: mlx_lm/models/jamba.py
      old: "        output, (conv_state,"
      new: |-2
                ends = mx.full(x.shape[:1], x.shape[1])
                if cache is not None and cache.lengths is not None:
                    ends = mx.clip(cache.lengths, 0, ends)
                    cache.advance(x.shape[1])
                output, (conv_state,
    - {file: mlx_lm/models/jamba.py, old: "x, conv_state, ssm_state", new: "x, conv_state, ssm_state, ends"}
    - {file: mlx_lm/models/jamba.py, old: "x, A, ssm_state)", new: "x, A, ssm_state, mx.arange(x.shape[1]) < ends[:, None])"}
    - file: mlx_lm/models/jamba.py
      old: "x_full[:, -(K - 1) :, :]"
      new: "mx.take_along_axis(x_full, ends[:, None, None] + mx.arange(K - 1)[:, None], 1)"
    - {file: mlx_lm/models/jamba.py, old: "A, state=None):", new: "A, state, real):"}
    - {file: mlx_lm/models/jamba.py, old: "self.dt_proj(delta))", new: "self.dt_proj(delta)) * real[..., None]"}

recurrent-gemma-scale:
  architectures: [recurrent_gemma]
  changes:
    - file: mlx_lm/models/recurrent_gemma.py
      old: "math.sqrt(x.shape[-1])"
      new: "mx.array(math.sqrt(x.shape[-1]), mx.bfloat16)"

recurrent-gemma-epsilon:
  architectures: [recurrent_gemma]
  changes:
    - {file: mlx_lm/models/recurrent_gemma.py, old: "eps: float = 1e-5", new: "eps: float = 1e-6"}

recurrent-gemma-padding:
  architectures: [recurrent_gemma]
  changes:
    - file: mlx_lm/models/recurrent_gemma.py
      old: "        x, cache[0] = self.conv_1d(x=x,"
      new: |-2
                ends = mx.full(x.shape[:1], x.shape[1])
                if getattr(cache, "lengths", None) is not None:
                    ends = mx.clip(cache.lengths, 0, ends)
                    cache.advance(x.shape[1])
                x, cache[0] = self.conv_1d(x=x, ends=ends,
    - {file: mlx_lm/models/recurrent_gemma.py, old: "(self, x, cache=None)", new: "(self, x, ends, cache=None)"}
    - file: mlx_lm/models/recurrent_gemma.py
      old: "x[:, -K + 1 :, :]"
      new: "mx.take_along_axis(x, ends[:, None, None] + mx.arange(K - 1)[:, None], 1)"
    - {file: mlx_lm/models/recurrent_gemma.py, old: "self.rg_lru(x=x,", new: "self.rg_lru(x=x, ends=ends,"}
    - {file: mlx_lm/models/recurrent_gemma.py, old: "cache=None,\n    ):\n        B, L, _", new: "ends, cache=None):\n        B, L, _"}
    - file: mlx_lm/models/recurrent_gemma.py
      old: "log_a = -8.0 * gate_a"
      new: "log_a = -8.0 * (mx.arange(L) < ends[:, None])[..., None].astype(x.dtype) * gate_a"

indexer-epsilon:
  architectures: [deepseek_v32, glm_moe_dsa]
  quiet: indexer\.wk\.
  changes:
    - {file: mlx_lm/models/deepseek_v32.py, old: "nn.LayerNorm(self.head_dim)", new: "nn.LayerNorm(self.head_dim, eps=1e-6)"}

glm4-lite-latent-epsilon:
  architectures: [glm4_moe_lite]
  quiet: (q_a_proj|kv_a_proj_with_mqa)\.
  changes:
    - file: transformers/models/glm4_moe_lite/modeling_glm4_moe_lite.py
      old: "RMSNorm(self.q_lora_rank)"
      new: "RMSNorm(self.q_lora_rank, config.rms_norm_eps)"
    - file: transformers/models/glm4_moe_lite/modeling_glm4_moe_lite.py
      old: "RMSNorm(config.kv_lora_rank)"
      new: "RMSNorm(config.kv_lora_rank, config.rms_norm_eps)"

longcat-latent-epsilon:
  architectures: [longcat_flash]
  quiet: (q_a_proj|kv_a_proj_with_mqa)\.
  changes:
    - {file: mlx_lm/models/longcat_flash.py, old: "nn.RMSNorm(self.q_lora_rank)", new: "nn.RMSNorm(self.q_lora_rank, eps=1e-6)"}
    - {file: mlx_lm/models/longcat_flash.py, old: "nn.RMSNorm(self.kv_lora_rank)", new: "nn.RMSNorm(self.kv_lora_rank, eps=1e-6)"}

kimi-linear-latent-epsilon:
  architectures: [kimi_linear]
  quiet: kv_a_proj_with_mqa\.
  changes:
    - {file: mlx_lm/models/kimi_linear.py, old: "lora_rank, eps=args.rms_norm_eps)", new: "lora_rank, eps=1e-6)"}

minicpm3-latent-epsilon:
  architectures: [minicpm3]
  quiet: (q_a_proj|kv_a_proj_with_mqa)\.
  changes:
    - {file: mlx_lm/models/minicpm3.py, old: "nn.RMSNorm(self.q_lora_rank)", new: "nn.RMSNorm(self.q_lora_rank, eps=1e-6)"}
    - {file: mlx_lm/models/minicpm3.py, old: "nn.RMSNorm(self.kv_lora_rank)", new: "nn.RMSNorm(self.kv_lora_rank, eps=1e-6)"}

minicpm3-tied-logit-scale:
  architectures: [minicpm3]
  changes:
    - file: mlx_lm/models/minicpm3.py
      old: "embed_tokens.as_linear(out)"
      new: "embed_tokens.as_linear(out * self.args.dim_model_base / self.args.hidden_size)"

mimo-window:
  architectures: [mimo_v2_flash]
  changes:
    - file: transformers/models/mimo_v2_flash/configuration_mimo_v2_flash.py
      old: '["sliding_window_size"] + 1'
      new: '["sliding_window_size"]'

ernie-router-bias:
  architectures: [ernie4_5_moe]
  changes:
    - {file: mlx_lm/models/ernie4_5_moe.py, old: '"e_score_correction_bias",', new: ""}
    - file: mlx_lm/models/ernie4_5_moe.py
      old: "self.k = args.moe_k"
      new: "self.k, self.moe_statics = args.moe_k, {'e_score_correction_bias': mx.zeros((1, args.moe_num_experts))}"
    - file: mlx_lm/models/ernie4_5_moe.py
      old: "argpartition(-gates,"
      new: "argpartition(-gates - self.moe_statics['e_score_correction_bias'],"
