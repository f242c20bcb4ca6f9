"""Models in the shapes of real ones, with seeded random weights and prompts, for engines without a network."""

import json
import random
import zlib
from pathlib import Path
from typing import Any

DEEPSEEK = {"num_hidden_layers": 3, "first_k_dense_replace": 3, "num_nextn_predict_layers": 0}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
HYBRID = LATENT | {
    "hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 4, "first_k_dense_replace": 4,
    "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128, "rms_norm_eps": 1e-6,
}  # fmt: skip
LING = HYBRID | {
    "layer_group_size": 4, "num_experts": 1,
    "use_bias": False, "use_qkv_bias": False, "use_qk_norm": True, "no_kda_lora": True,
    "short_conv_kernel_size": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}  # fmt: skip
KIMI = HYBRID | {
    "mla_use_nope": True,
    "linear_attn_config": {
        "kda_layers": [1, 2, 3], "full_attn_layers": [4], "head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4,
    },
}  # fmt: skip
# It has no dense layers. These choose among small experts by the token's id, so rounding cannot change their choice.
DEEPSEEK_V4: dict[str, Any] = {
    "hidden_size": 4096, "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_attention_heads": 64,
    "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024, "o_lora_rank": 1024,
    "o_groups": 8, "sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
    "n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 1, "moe_intermediate_size": 256,
    "num_hash_layers": 4, "norm_topk_prob": True, "hidden_act": "silu", "swiglu_limit": 10.0,
    "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 0,
    "rope_theta": 10000.0, "compress_rope_theta": 160000.0, "rope_parameters": {"rope_type": "default"},
}  # fmt: skip
# Transformers' model type, vLLM's architecture, and what differs from the type's defaults.
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "qwen3": ("qwen3", "Qwen3ForCausalLM", {
        "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8,
    }),
    "qwen3.5": ("qwen3_5_text", "Qwen3_5ForCausalLM", {
        "num_hidden_layers": 8, "num_key_value_heads": 2, "full_attention_interval": 4, "mamba_ssm_dtype": "float32",
    }),
    "deepseek-v3": ("deepseek_v3", "DeepseekV3ForCausalLM", DEEPSEEK),
    "deepseek-v3.2": ("deepseek_v32", "DeepseekV32ForCausalLM", DEEPSEEK),
    "deepseek-v4": ("deepseek_v4", "DeepseekV4ForCausalLM", DEEPSEEK_V4),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM", {
        "num_hidden_layers": 6, "hidden_size_per_layer_input": 0,
        "tie_word_embeddings": False,  # or it only ever repeats the last token
    }),
    "kimi-linear": ("kimi_linear", "KimiLinearForCausalLM", KIMI),
    "nemotron-h": ("nemotron_h", "NemotronHForCausalLM", {
        "layers_block_type": ["mamba", "mlp", "mamba", "attention", "mamba", "mlp"], "intermediate_size": 8192,
    }),
    "ling-2.5": ("bailing_hybrid", "BailingMoeV2_5ForCausalLM", LING),
    "ling-3": ("bailing_hybrid", "BailingMoeV3ForCausalLM", LING),
}  # fmt: skip
# What gives a model one more dense layer, which drafts.
MTP = {
    "deepseek-v3": {"num_nextn_predict_layers": 1, "first_k_dense_replace": 4},
    "qwen3.5": {"mtp_num_hidden_layers": 1},
}
MTP["deepseek-v3.2"] = MTP["deepseek-v3"]
# For a CPU. The heads keep their sizes.
SMALL: dict[str, Any] = {
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 256,
    "o_lora_rank": 128,
}
VOCABULARY = 8192


def write_config(name: str, is_small: bool, has_mtp: bool, folder: str) -> None:
    from transformers import AutoConfig, PreTrainedConfig

    model_type, architecture, changes = MODELS[name]
    fields = dict(changes, vocab_size=VOCABULARY, max_position_embeddings=40960, architectures=[architecture])
    fields |= MTP[name] if has_mtp else {}
    if "head_dim" in changes:  # these are spelled out, in the words of vLLM's own classes
        if is_small and model_type == "deepseek_v4":
            fields |= {key: min(fields[key], most) for key, most in SMALL.items() if key in fields}
        if model_type == "bailing_hybrid":  # as a checkpoint's own code would; Transformers' class is Ling 3's alone
            plain = type("Config", (PreTrainedConfig,), {"model_type": model_type})
            AutoConfig.register(model_type, plain, exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(fields | {"model_type": model_type}))
        return
    config = AutoConfig.for_model(model_type, **fields)
    if is_small:
        fields |= {key: min(getattr(config, key), most) for key, most in SMALL.items() if getattr(config, key, None)}
    config = AutoConfig.for_model(model_type, **fields)
    config.update({key: x for key, x in changes.items() if not hasattr(config, key)})  # which a checkpoint keeps
    config.save_pretrained(folder)


def seed_weights(model: Any, model_type: str) -> None:
    """An engine's dummy weights are so small that every key gets the same weight, and no fault would show."""
    import torch

    is_v4 = model_type == "deepseek_v4"
    for name, weight in model.named_parameters():
        seeded = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if name.endswith("A_log"):  # states that last from a few tokens to thousands
            weight.data.uniform_(-8, 0, generator=seeded)
        elif name.endswith(".A"):
            weight.data.uniform_(-8, 0, generator=seeded).exp_().neg_()
        elif name.endswith("conv1d.bias"):
            weight.data.normal_(0, 0.1, generator=seeded)
        elif name.endswith("o_norm.weight"):  # vLLM leaves it empty
            weight.data.fill_(1)
        elif name.endswith((".attn_sink", "_base", "_scale")) and is_v4:
            weight.data.normal_(generator=seeded)
        elif name.endswith("tid2eid"):
            experts = torch.rand(len(weight), DEEPSEEK_V4["n_routed_experts"], generator=seeded, device=weight.device)
            weight.data.copy_(experts.topk(weight.shape[1]).indices)
        elif name.endswith("dt_bias"):
            weight.data.uniform_(-4, 0, generator=seeded)
        elif name.endswith("q_norm.weight") and model_type == "gemma4_text":
            weight.data.fill_(2 * len(weight) ** -0.5)  # it has no other scale, and rounding would pick the keys
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            weight.data.add_(torch.empty_like(weight).uniform_(-0.3, 0.3, generator=seeded))
        elif weight.ndim > 1:
            weight.data.normal_(0, weight.shape[-1] ** -0.5, generator=seeded)


def prompts(seed: int, lengths: list[int], shared: int = 0) -> list[list[int]]:
    draw = random.Random(seed)
    prefix = draw.choices(range(3, VOCABULARY), k=shared)
    return [prefix + draw.choices(range(3, VOCABULARY), k=n) for n in lengths]
