"""Runs SGLang on Rapt with seeded random models, and compares its log-probabilities with Transformers' in fp32.

    python scripts/sglang_check.py [MODEL] [--drafts KIND] [--cache FORMAT] [--deterministic] [--options JSON]
    rapt run scripts/sglang_check.py [MODEL] --options '{"attention_backend": "fa3"}'

It needs no network, and takes a GPU if there is one. The prompts share a prefix, the longer ones are prefilled
in chunks, and the last ones continue earlier answers. With drafts, a batch comes twice, so that n-grams match.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from typing import Any

import torch
from rapt.integrations.sglang.rows import SMALL
from rapt.integrations.transformers import SmallCache
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128},
    "gemma2": {
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128, "sliding_window": 200,
        "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64, "hidden_act": "gelu_pytorch_tanh",
        "final_logit_softcapping": None,
    },
    "qwen3_5_text": {
        "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
        "full_attention_interval": 3,
    },
    "deepseek_v3": {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "rope_parameters": YARN,
    },
}  # fmt: skip
DEVICE, DTYPE, MEAN_TOLERANCE = ("cuda", "bfloat16", 0.05) if torch.cuda.is_available() else ("cpu", "float32", 1e-4)
SMALL_TOLERANCE = 0.005  # a last bit of a key can change its code, and then the later layers' codes
NEW_TOKENS = 12
CHAIN = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}
DRAFTS: dict[str, dict[str, Any]] = {
    "ngram": {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 8},
    "itself": {"speculative_algorithm": "STANDALONE", **CHAIN},
    "mtp": {"speculative_algorithm": "EAGLE", **CHAIN},
}
# A random drafter is never right, so SGLang is told to accept some of its tokens.
FORCED_DRAFTS = {"SGLANG_SIMULATE_ACC_LEN": "2.5", "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token"}


def seeded_model(model_type: str) -> Any:
    """The weights are large enough for the keys' weights to differ."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **COMMON | MODELS[model_type], max_position_embeddings=4096)
    config.update({name: x for name, x in MODELS[model_type].items() if not hasattr(config, name)})  # SGLang's own
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager")  # type: ignore[no-untyped-call]
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # states that last from a few tokens to thousands
            weight.data.uniform_(-8, 0)
        elif weight.ndim > 1:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
    return model.eval()


def mtp_weights(model: Any) -> dict[str, torch.Tensor]:
    """Qwen3.5's drafter, as a copy of the model's last layer."""
    size, last = COMMON["hidden_size"], model.model.layers[-1].state_dict()
    weights = {f"mtp.layers.0.{name}": x.clone() for name, x in last.items()}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{norm}.weight"] = torch.zeros(size)
    return weights | {"mtp.fc.weight": torch.randn(size, 2 * size) * size**-0.5}


def batches() -> list[list[list[int]]]:
    """The second finds its prefix in the cache."""
    draw, tokens = random.Random(0), range(3, COMMON["vocab_size"])
    prefix = draw.choices(tokens, k=700)
    return [[prefix + draw.choices(tokens, k=n) for n in lengths] for lengths in ([9, 300, 1500], range(1, 90, 6))]


@torch.no_grad()
def differences(
    model: Any, prompt: list[int], chosen: list[tuple[float, int, None]], format: str | None
) -> list[float]:
    tokens = [token for _, token, _ in chosen]
    cache = SmallCache(model.config, format) if format else None
    logits = model(torch.tensor([prompt + tokens[:-1]], device=DEVICE), past_key_values=cache).logits[0, -len(tokens) :]
    wanted = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
    return [abs(given - x) for (given, _, _), x in zip(chosen, wanted, strict=True)]


def is_deterministic(engine: Any, batch: list[list[int]], sampling: dict[str, Any]) -> bool:
    """In a batch that finds its prefix in the cache, and each alone with none."""

    def sample(prompts: list[list[int]]) -> list[Any]:
        answers = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True)
        return [x for answer in answers for x in answer["meta_info"]["output_token_logprobs"]]

    together, alone = sample(batch), []
    for prompt in batch:
        engine.flush_cache()
        alone += sample([prompt])
    count = sum(a != b for a, b in zip(together, alone, strict=True))
    print(f"Of {len(alone)} log-probabilities, {count} differ alone.")
    return not count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=MODELS, default="qwen3")
    parser.add_argument("--drafts", choices=DRAFTS, help="trees of n-grams, or chains by the model or Qwen3.5's MTP")
    parser.add_argument("--cache", choices=SMALL.values(), help="a small cache, in SGLang and in Transformers")
    parser.add_argument("--deterministic", action="store_true", help="and compare a batch with its requests alone")
    parser.add_argument("--options", type=json.loads, default={}, help="more keywords of sglang.Engine, as JSON")
    args = parser.parse_args()
    import sglang

    if args.options.get("attention_backend") == "fa3":
        from sgl_kernel import flash_attn

        if not flash_attn.__name__.startswith("rapt."):
            parser.error("SGLang has its own flash-attn; start this script with `rapt run`")
    options = {
        "attention_backend": "rapt", "skip_tokenizer_init": True, "dtype": DTYPE, "chunked_prefill_size": 512,
        "max_total_tokens": 16384, "max_running_requests": 16, "device": DEVICE, "mamba_track_interval": 64,
        "kv_cache_dtype": f"rapt_{args.cache}" if args.cache else "auto", "max_mamba_cache_size": 128,
        "enable_deterministic_inference": args.deterministic,
    }  # fmt: skip
    model, found, cached = seeded_model(args.model), [], 0
    with tempfile.TemporaryDirectory() as folder:
        weights = model.state_dict()
        if args.drafts == "mtp":
            os.environ.update(FORCED_DRAFTS)
            weights |= mtp_weights(model)
        model.save_pretrained(folder, state_dict=weights)
        if args.drafts == "itself":
            options["speculative_draft_model_path"] = folder
        engine = sglang.Engine(model_path=folder, **options | DRAFTS.get(args.drafts, {}) | args.options)
    model.to(DEVICE, torch.float32)
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    first, second = batches()
    answers: list[Any] = []
    steps = []
    for batch in (first, second, *[second] * bool(args.drafts), None):
        batch = batch or [[*prompt, *x["output_ids"], 3, 4] for prompt, x in zip(second, answers, strict=True)]
        answers = engine.generate(input_ids=batch, sampling_params=sampling, return_logprob=True)
        for prompt, answer in zip(batch, answers, strict=True):
            found += differences(model, prompt, answer["meta_info"]["output_token_logprobs"], args.cache)
            cached += answer["meta_info"]["cached_tokens"]
            steps.append(answer["meta_info"].get("spec_verify_ct", NEW_TOKENS - 1))
    mean = statistics.mean(found)
    print(
        f"{args.model}: {len(found)} log-probabilities differ by {mean:.2g} on average, and {max(found):.2g} at most.",
        f"{cached} tokens came from the radix cache.",
        f"A step gave {(NEW_TOKENS - 1) / statistics.mean(steps):.2f} tokens.",
    )
    has_same_bits = not args.deterministic or is_deterministic(engine, first + second[:3], sampling)
    sys.stdout.flush()
    engine.shutdown()
    sys.exit(not (has_same_bits and mean <= MEAN_TOLERANCE + SMALL_TOLERANCE * bool(args.cache)))


if __name__ == "__main__":
    main()
