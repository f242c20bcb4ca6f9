"""Runs SGLang on Rapt with seeded random models, and compares its log-probabilities with Transformers' in fp32.

    rapt run scripts/sglang_check.py [MODEL] [--options JSON]

It needs a GPU and no network. The prompts share a prefix, and the longer ones are prefilled in chunks.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {"vocab_size": 4096, "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 3}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3": {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128},
    "deepseek_v3": {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
    },
}
NEW_TOKENS = 12
MEAN_TOLERANCE = 0.05  # in bfloat16


def seeded_model(model_type: str) -> Any:
    """The weights are large enough for the keys' weights to differ."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **COMMON, **MODELS[model_type], max_position_embeddings=4096)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
    return model.eval()


def batches() -> list[list[list[int]]]:
    """The second finds its prefix in the cache."""
    draw, tokens = random.Random(0), range(3, COMMON["vocab_size"])
    prefix = draw.choices(tokens, k=700)
    return [[prefix + draw.choices(tokens, k=n) for n in lengths] for lengths in ([9, 300, 1500], range(1, 90, 6))]


@torch.no_grad()
def differences(model: Any, prompt: list[int], chosen: list[tuple[float, int, None]]) -> list[float]:
    tokens = [token for _, token, _ in chosen]
    logits = model(torch.tensor([prompt + tokens[:-1]], device="cuda")).logits[0, -len(tokens) :]
    wanted = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
    return [abs(given - x) for (given, _, _), x in zip(chosen, wanted, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=MODELS, default="qwen3")
    parser.add_argument("--options", type=json.loads, default={}, help="more keywords of sglang.Engine, as JSON")
    args = parser.parse_args()
    import sglang
    from sgl_kernel import flash_attn

    if not flash_attn.__name__.startswith("rapt."):
        parser.error("SGLang has its own attention; start this script with `rapt run`")
    options = {
        "attention_backend": "fa3", "skip_tokenizer_init": True, "dtype": "bfloat16", "chunked_prefill_size": 512,
        "max_total_tokens": 16384, "max_running_requests": 16,
    }  # fmt: skip
    model, found = seeded_model(args.model), []
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        engine = sglang.Engine(model_path=folder, **options | args.options)
    model.to("cuda", torch.float32)
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    for batch in batches():
        answers = engine.generate(input_ids=batch, sampling_params=sampling, return_logprob=True)
        for prompt, answer in zip(batch, answers, strict=True):
            found += differences(model, prompt, answer["meta_info"]["output_token_logprobs"])
    mean = statistics.mean(found)
    print(
        f"{args.model}: {len(found)} log-probabilities differ by {mean:.3f} on average, and {max(found):.3f} at most."
    )
    sys.stdout.flush()
    engine.shutdown()
    sys.exit(not mean <= MEAN_TOLERANCE)


if __name__ == "__main__":
    main()
