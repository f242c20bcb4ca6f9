"""Compares a shrunken sparse model in vLLM on Rapt with Transformers' eager attention, on a CPU, where vLLM has none.

Run it with the Python of an environment that has vLLM and Rapt. It needs no network. Both sides run in fp32, since a
model with random weights changes much with each key that rounding swaps.
"""

import argparse
import json
import os
import sys
import tempfile
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE: dict[str, Any] = {
    "num_hidden_layers": 2, "first_k_dense_replace": 2, "num_nextn_predict_layers": 0, "hidden_size": 256,
    "intermediate_size": 256, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 128,
    "vocab_size": 1024, "index_topk": 128, "index_n_heads": 16, "initializer_range": 0.08,
}  # fmt: skip
MEDIAN_TOLERANCE = 1e-3  # of the log-probabilities. Without the rounding to FP8 they differ by about 0.3


def in_fp8(x: Tensor, axis: int) -> Tensor:
    scales = x.abs().amax(axis, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


class RoundedIndexer(torch.overrides.TorchFunctionMode):
    """Rounds the operands of an indexer's first product, q and k, as vLLM's does."""

    is_due = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_due and func is torch.matmul:
            self.is_due, args = False, (in_fp8(args[0], -1), in_fp8(args[1].bfloat16().float(), -2))
        return func(*args, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_type", choices=["deepseek_v32", "glm_moe_dsa"])
    parser.add_argument("--options", default="{}", help="more keywords of vllm.LLM, as JSON")
    args = parser.parse_args()
    os.environ.update(RAPT_VLLM="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_OFFLINE="1")
    from vllm import LLM, SamplingParams

    torch.manual_seed(0)
    build: Any = AutoModelForCausalLM.from_config
    # Transformers knows the indexer's kind of rotary embedding by the model type, and vLLM by this field.
    config = AutoConfig.for_model(args.model_type, indexer_rope_interleave=args.model_type == "glm_moe_dsa", **SHAPE)
    model = build(config, attn_implementation="eager", dtype=torch.float32)
    rounding = RoundedIndexer()
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_pre_hook(lambda *_: setattr(rounding, "is_due", True))
    options = {
        "skip_tokenizer_init": True, "dtype": "float32", "max_model_len": 1024, "max_num_batched_tokens": 256,
        "max_num_seqs": 8, "enable_prefix_caching": True, "kv_cache_memory_bytes": 1 << 28, "enforce_eager": True,
    }  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        llm = LLM(folder, **options | json.loads(args.options))

    prefix, own = torch.randint(3, 1024, (2, 300)).tolist()
    prompts = [prefix + own[-n:] for n in (9, 41, 100, 300)] + [[5, 6, 7] * 9, [5, 6, 7] * 90]
    sampling = SamplingParams(max_tokens=12, ignore_eos=True, temperature=0, detokenize=False, logprobs=0)
    answers = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    worst = 0.0
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens, steps = list(answer.outputs[0].token_ids), answer.outputs[0].logprobs
        with torch.no_grad(), rounding:
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        found = torch.tensor([step[token].logprob for token, step in zip(tokens, steps, strict=True)])
        median = float((logits.log_softmax(-1)[range(len(tokens)), tokens] - found).abs().median().nan_to_num(1))
        print(f"{len(prompt)} tokens, {answer.num_cached_tokens} of them cached: the median difference is {median:.1e}")
        worst = max(worst, median)
    sys.exit(worst > MEDIAN_TOLERANCE)


if __name__ == "__main__":
    main()
