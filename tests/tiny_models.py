"""Configs small enough to build in a moment, with each type's attention features on."""

from transformers import AutoConfig

TINY = {
    "vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "max_position_embeddings": 128, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
HALF_WINDOWED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 24}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
    "v_head_dim": 16, "first_k_dense_replace": 2,
}  # fmt: skip
INDEXER = {"index_topk": 6, "index_n_heads": 24, "index_head_dim": 16}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 24, "mamba_chunk_size": 8}
SPECIFIC = {
    "falcon_h1": {**GROUPED, **MAMBA, "mamba_d_ssm": 128},
    "granitemoehybrid": {**GROUPED, **HYBRID, **MAMBA, "num_local_experts": 3, "shared_intermediate_size": 16},
    "nemotron_h": {
        **GROUPED,
        "layers_block_type": HYBRID["layer_types"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 24,
        "chunk_size": 8,
        "time_step_limit": [0.01, 0.3],
    },
    "kimi_linear": {
        **HYBRID,
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "linear_head_dim": 16,
        "linear_num_heads": 2,
        "mlp_layer_types": ["dense", "dense"],
    },
    "olmo_hybrid": {**HYBRID, **DELTA},
    "qwen3_5_moe_text": {**GROUPED, **HYBRID, **DELTA, **EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": {**GROUPED, **HYBRID, **DELTA},
    "qwen3_next": {**GROUPED, **HYBRID, **DELTA, **EXPERTS, "shared_expert_intermediate_size": 16},
    "bert": {},
    "deepseek_v3": LATENT,
    "deepseek_v32": {**LATENT, **INDEXER},
    "glm_moe_dsa": {**LATENT, **INDEXER},
    "deepseek_v4": {
        **INDEXER,
        "num_hidden_layers": 3,
        "head_dim": 32,
        "q_lora_rank": 24,
        "o_groups": 2,
        "o_lora_rank": 16,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5},
        "sliding_window": 4,
        "index_topk": 3,
        "partial_rotary_factor": 0.25,
        "n_routed_experts": 3,
        "num_experts_per_tok": 2,
        "mlp_layer_types": ["moe"] * 3,
    },
    "glm5_next_text": {
        **LATENT,
        **INDEXER,
        "qk_rope_head_dim": 0,
        "index_kpool": 3,
        "layer_types": ["indexed_attention"] * 2,
        "indexer_types": ["full", "shared"],
    },
    "qwen4_text": {
        **GROUPED,
        **DELTA,
        "layer_types": ["linear_attention", "indexed_attention"],
        "hc_lowrank": 8,
        "indexer_n_heads": 24,
        "indexer_head_dim": 24,
        "indexer_budget": 8,
    },
    "minimax_m3_vl_text": {
        **GROUPED,
        "layer_types": ["indexed_attention"] * 2,
        "mlp_layer_types": ["dense"] * 2,
        "dense_intermediate_size": 32,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "gpt_oss": {**GROUPED, **HALF_WINDOWED, "num_local_experts": 3, "num_experts_per_tok": 2},
    "llama4_text": {
        **GROUPED,
        "attention_chunk_size": 8,
        "no_rope_layers": [1, 0],
        "num_local_experts": 2,
        "intermediate_size_mlp": 96,
    },
    "gemma2": {**GROUPED, **HALF_WINDOWED, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gemma3_text": {**GROUPED, **HALF_WINDOWED},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "granite": {**GROUPED, "attention_multiplier": 0.4},
    "jamba": {**GROUPED, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "jetmoe": {"num_key_value_heads": 2, "kv_channels": 16, "num_local_experts": 3},
    "phimoe": {**GROUPED, "sliding_window": 7, "num_local_experts": 3},
    "qwen2_moe": {
        **GROUPED,
        **HALF_WINDOWED,
        **EXPERTS,
        "use_sliding_window": True,
        "shared_expert_intermediate_size": 16,
    },
    "minimax": {
        **GROUPED,
        "num_local_experts": 3,
        "block_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "mistral": {**GROUPED, "sliding_window": 7},
    "mixtral": {**GROUPED, "sliding_window": 7, "num_local_experts": 3},
    "phi3": {**GROUPED, "sliding_window": 7},
    "qwen2": {**GROUPED, **HALF_WINDOWED, "use_sliding_window": True},
    "qwen3": {**GROUPED, **HALF_WINDOWED, "use_sliding_window": True},
    "qwen3_moe": {
        **GROUPED,
        "sliding_window": 7,
        "use_sliding_window": True,
        "num_experts": 8,
        "moe_intermediate_size": 16,
    },
    "smollm3": {**GROUPED, **HALF_WINDOWED, "use_sliding_window": True},
}


def tiny_config(model_type):
    return AutoConfig.for_model(model_type, **TINY | SPECIFIC.get(model_type, GROUPED))
