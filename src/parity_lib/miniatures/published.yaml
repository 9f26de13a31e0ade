# Where transformers' default config for an architecture is not like its checkpoints, or lacks a field that they have.
# An entry is modelled on the checkpoint that its comment names, and was not compared with that file.
# Some have a shorter pattern of layers, to save time. Every architecture that is not here takes the defaults.

afmoe: {num_key_value_heads: 2, num_shared_experts: 1, route_scale: 2.826, route_norm: true, score_func: sigmoid, mup_enabled: true}  # Trinity Mini
apertus: {num_key_value_heads: 8, mlp_bias: false, post_norm: false, qk_norm: true}  # Apertus 8B
bailing_hybrid: {group_norm_size: 1}
bamba: {attn_layer_indices: [1]}
cohere2: {num_key_value_heads: 8, sliding_window_pattern: 4, max_position_embeddings: 131072}  # Command R7B
dbrx:  # DBRX
  attn_config: {clip_qkv: 8.0, kv_n_heads: 8, rope_theta: 500000}
  ffn_config: {ffn_hidden_size: 10752, moe_num_experts: 16, moe_top_k: 4, moe_normalize_expert_weights: 1.0}
  rope_theta: 500000
deepseek_v2:  # DeepSeek-V2
  first_k_dense_replace: 1
  n_group: 8
  topk_group: 3
  topk_method: group_limited_greedy
  num_experts_per_tok: 6
  routed_scaling_factor: 16.0
  max_position_embeddings: 163840
  rope_scaling: {type: yarn, factor: 40.0, beta_fast: 32.0, beta_slow: 1.0, mscale: 0.707, mscale_all_dim: 0.707, original_max_position_embeddings: 4096}
deepseek_v3: &deepseek  # DeepSeek-V3
  first_k_dense_replace: 1
  max_position_embeddings: 163840
  rope_scaling: {type: yarn, factor: 40.0, beta_fast: 32.0, beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0, original_max_position_embeddings: 4096}
deepseek_v32: *deepseek
dots1: {n_routed_experts: 128, n_shared_experts: 2, num_experts_per_tok: 6, first_k_dense_replace: 1, norm_topk_prob: true, routed_scaling_factor: 2.5, sliding_window: null}  # dots.llm1
exaone4:  # EXAONE 4.0 32B
  head_dim: 128
  num_key_value_heads: 8
  sliding_window_pattern: LLLG
  layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention]
  num_hidden_layers: 4
  max_position_embeddings: 131072
  rope_theta: 1000000.0
  rope_scaling: {rope_type: llama3, factor: 16.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192}
exaone_moe: {head_dim: 128, num_key_value_heads: 8, sliding_window: 128, num_hidden_layers: 4, is_moe_layer: [false, true, true, true]}  # K-EXAONE
falcon_h1:  # Falcon-H1 0.5B, with the grouped norm of the 34B
  mamba_rms_norm: true
  mamba_n_groups: 2
  hidden_size: 1024
  head_dim: 64
  num_attention_heads: 8
  num_key_value_heads: 2
  mamba_d_ssm: 1536
  mamba_n_heads: 24
  mamba_d_head: 64
  mamba_norm_before_gate: false
  embedding_multiplier: 5.656854249492381
  lm_head_multiplier: 0.0390625
  attention_out_multiplier: 0.9375
  key_multiplier: 0.390625
  mlp_multipliers: [0.8838834764831844, 0.5859375]
  ssm_in_multiplier: 1.25
  ssm_out_multiplier: 0.23570226039551587
  ssm_multipliers: [0.3535533905932738, 0.25, 0.3535533905932738, 0.5, 0.3535533905932738]
gemma3:  # Gemma 3 4B
  vocab_size: 262208
  text_config: {sliding_window_pattern: 3, sliding_window: 1024, rope_scaling: {rope_type: linear, factor: 8.0}, rope_theta: 1000000.0, rope_local_base_freq: 10000.0}
gemma3_text: {sliding_window: 512, num_key_value_heads: 1, sliding_window_pattern: 3, rope_theta: 1000000.0, rope_local_base_freq: 10000.0}  # Gemma 3 1B
gemma4:  # Gemma 4 E2B
  vocab_size: 262144
  text_config: &gemma4
    num_hidden_layers: 4
    layer_types: [sliding_attention, full_attention, sliding_attention, full_attention]
    intermediate_size: 6144
    global_head_dim: 512
    num_kv_shared_layers: 2
    use_double_wide_mlp: true
    final_logit_softcapping: 30.0
gemma4_text: *gemma4
gemma4_unified:
  vocab_size: 262144
  text_config: {<<: *gemma4, hidden_size_per_layer_input: 0, num_kv_shared_layers: 0, use_double_wide_mlp: false}
glm4_moe: {head_dim: 128, attention_bias: true, use_qk_norm: true, routed_scaling_factor: 2.5}  # GLM-4.5
glm_moe_dsa: {first_k_dense_replace: 1, topk_method: noaux_tc, scoring_func: sigmoid, moe_layer_freq: 1}  # GLM-5
gpt2: {n_ctx: 1024}
gpt_bigcode: {n_inner: 3072}  # StarCoder
gpt_neox: {rotary_emb_base: 10000, rotary_pct: 0.25}  # Pythia
gpt_oss:  # gpt-oss-20b
  quantization_config:
    quant_method: mxfp4
    modules_to_not_convert: ["model.layers.*.self_attn", "model.layers.*.mlp.router", model.embed_tokens, lm_head]
granite: &granite  # Granite 3.3 2B
  num_key_value_heads: 8
  embedding_multiplier: 12.0
  residual_multiplier: 0.22
  attention_multiplier: 0.015625
  logits_scaling: 8.0
  tie_word_embeddings: true
granitemoe: *granite
granitemoehybrid:  # Granite 4.0 H Tiny
  <<: *granite
  position_embedding_type: nope
  num_hidden_layers: 2
  layer_types: [mamba, attention]
hunyuan_v1_dense:  # Hunyuan 7B
  head_dim: 128
  num_key_value_heads: 8
  max_position_embeddings: 32768
  rope_scaling: {type: dynamic, alpha: 1000.0, factor: 1.0}
hunyuan_v1_moe: {head_dim: 128, num_experts: 64, moe_topk: 8}
internlm3: {max_position_embeddings: 32768, rope_theta: 50000000.0, rope_scaling: {rope_type: dynamic, factor: 6.0}}  # InternLM3 8B
jamba: {attn_layer_period: 3, attn_layer_offset: 2}
kimi_linear:  # Kimi Linear 48B
  num_hidden_layers: 2
  first_k_dense_replace: 1
  mla_use_nope: true
  rope_theta: 10000.0
  linear_attn_config: {kda_layers: [1], full_attn_layers: [2], head_dim: 128, num_heads: 32, short_conv_kernel_size: 4}
laguna: {num_hidden_layers: 4, layer_types: [full_attention, sliding_attention, sliding_attention, sliding_attention]}
lfm2: {num_hidden_layers: 4, full_attn_idxs: [2], block_dim: 2560, block_ff_dim: 12288}  # LFM2 1.2B
lfm2_moe: {num_hidden_layers: 4, layer_types: [conv, conv, full_attention, conv]}  # LFM2 8B-A1B
llama:  # Llama 3.2 1B
  num_key_value_heads: 8
  tie_word_embeddings: true
  max_position_embeddings: 131072
  rope_theta: 500000.0
  rope_scaling: {rope_type: llama3, factor: 32.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192}
longcat_flash: {attention_method: MLA, zero_expert_type: identity, mla_scale_q_lora: true, mla_scale_kv_lora: true}  # LongCat-Flash
mamba2: {intermediate_size: 8192}  # Mamba-Codestral 7B
mellum: {num_hidden_layers: 4, layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention]}
mimo_v2_flash:  # MiMo-V2-Flash
  num_hidden_layers: 2
  hybrid_layer_pattern: [0, 1]
  moe_layer_freq: [0, 1]
  add_swa_attention_sink_bias: true
  add_full_attention_sink_bias: false
  sliding_window: 128
  sliding_window_size: 128
  n_shared_experts: null
  topk_method: noaux_tc
  scoring_func: sigmoid
  layernorm_epsilon: 0.00001
  rope_theta: 5000000.0
  swa_rope_theta: 10000.0
  partial_rotary_factor: 0.334
  swa_num_attention_heads: 64
  swa_num_key_value_heads: 8
  swa_head_dim: 192
  swa_v_head_dim: 128
minicpm3:  # MiniCPM3 4B, whose two lists of factors are equal
  rope_scaling:
    type: longrope
    original_max_position_embeddings: 32768
    short_factor: &factors [1.06, 1.12, 1.26, 1.53, 2.1, 3.14, 4.94, 7.52, 10.48, 13.06, 14.86, 15.9, 16.47, 16.74, 16.88, 16.94]
    long_factor: *factors
minimax_m2: {shared_intermediate_size: 0, rotary_dim: 64, partial_rotary_factor: 0.5}  # MiniMax-M2
ministral: {head_dim: 128}
nemotron: {num_key_value_heads: 8}  # Minitron 4B
nemotron_h: {hybrid_override_pattern: "ME*-", num_hidden_layers: 4}  # Nemotron 3 Nano
olmo3:  # Olmo 3 7B
  max_position_embeddings: 65536
  rope_theta: 500000.0
  rope_scaling: {rope_type: yarn, factor: 8.0, attention_factor: 1.2079441541679836, beta_fast: 32.0, beta_slow: 1.0, original_max_position_embeddings: 8192}
phi3:  # Phi-3.5 mini, with 8 of its 48 factors
  hidden_size: 512
  max_position_embeddings: 131072
  sliding_window: 262144
  rope_scaling: &longrope
    type: longrope
    short_factor: [1.0, 1.03, 1.07, 1.16, 1.5, 2.02, 2.08, 2.84]
    long_factor: [1.08, 1.62, 4.81, 24.46, 50.34, 62.72, 63.93, 64.84]
phimoe:  # Phi-3.5 MoE
  hidden_size: 512
  attention_bias: true
  lm_head_bias: true
  max_position_embeddings: 131072
  original_max_position_embeddings: 4096
  rope_theta: 10000.0
  rope_scaling: {<<: *longrope, original_max_position_embeddings: 4096, short_mscale: 1.243163121016122, long_mscale: 1.243163121016122}
qwen2: {num_key_value_heads: 4, rope_theta: 1000000.0, tie_word_embeddings: true}  # Qwen2.5 1.5B
qwen2_5_vl: &qwen2_vl
  text_config: {rope_parameters: {rope_type: default, rope_theta: 1000000.0, mrope_section: [16, 24, 24]}}
qwen2_vl: *qwen2_vl
qwen3: {hidden_size: 1024, num_attention_heads: 16, num_key_value_heads: 8, rope_theta: 1000000.0, tie_word_embeddings: true}  # Qwen3 0.6B
qwen3_5: &qwen3_5  # Qwen3.5
  text_config: {full_attention_interval: 2, rope_parameters: {rope_type: default, rope_theta: 10000000.0, partial_rotary_factor: 0.25, mrope_section: [11, 11, 10], mrope_interleaved: true}}
qwen3_5_moe: *qwen3_5
qwen3_moe: {head_dim: 128, norm_topk_prob: true, rope_theta: 1000000.0}  # Qwen3 30B-A3B
qwen3_next: {full_attention_interval: 2, rope_theta: 10000000.0}  # Qwen3-Next
recurrent_gemma: {num_key_value_heads: 1}  # RecurrentGemma 2B
solar_open: {partial_rotary_factor: 1.0, intermediate_size: 10240, first_k_dense_replace: 0}  # Solar Open 100B
starcoder2: {sliding_window: 4096, max_position_embeddings: 16384}  # StarCoder2 3B
