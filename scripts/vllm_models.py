"""Runs vLLM on seeded random weights, with its own attention and with Rapt's: compares log-probabilities, then times.

Run it with the Python of an environment that has vLLM and Rapt. It needs no network. It fails if a model differs, or if
Rapt takes none of its layers.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

DEEPSEEK = {"num_hidden_layers": 3, "first_k_dense_replace": 3, "num_nextn_predict_layers": 0}
# Transformers' model type, vLLM's architecture, and what differs from the type's defaults.
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "qwen3": ("qwen3", "Qwen3ForCausalLM", {
        "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8,
    }),
    "qwen3.5": ("qwen3_5_text", "Qwen3_5ForCausalLM", {"num_hidden_layers": 8, "num_key_value_heads": 2}),
    "deepseek-v3": ("deepseek_v3", "DeepseekV3ForCausalLM", DEEPSEEK),
    "deepseek-v3.2": ("deepseek_v32", "DeepseekV32ForCausalLM", DEEPSEEK),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM", {"num_hidden_layers": 6, "hidden_size_per_layer_input": 0}),
}  # fmt: skip
# For a CPU. The heads keep their sizes.
SMALL: dict[str, Any] = {
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 256,
}
VOCABULARY, NEW_TOKENS, CHECKED_TOKENS = 8192, 17, 12
# Of the differences between the log-probabilities of the same tokens, in bfloat16.
MEAN_TOLERANCE = 0.05


def write_config(name: str, is_small: bool, folder: str) -> None:
    from transformers import AutoConfig

    model_type, architecture, changes = MODELS[name]
    fields = changes | {"vocab_size": VOCABULARY, "max_position_embeddings": 40960, "architectures": [architecture]}
    config = AutoConfig.for_model(model_type, **fields)
    if is_small:
        fields |= {key: min(getattr(config, key), most) for key, most in SMALL.items() if getattr(config, key, None)}
    AutoConfig.for_model(model_type, **fields).save_pretrained(folder)


def register_seeded_weights() -> None:
    """vLLM's dummy weights are so small that every key gets the same weight, and no fault would show."""
    import torch
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(_: Any, model: Any, model_config: Any) -> None:
        for name, weight in model.named_parameters():
            seeded = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            if name.endswith("A_log"):  # states that last from a few tokens to thousands
                weight.data.uniform_(-8, 0, generator=seeded)
            elif name.endswith("q_norm.weight") and model_config.hf_config.model_type == "gemma4_text":
                weight.data.fill_(2 * len(weight) ** -0.5)  # it has no other scale, and rounding would pick the keys
            elif weight.ndim > 1:
                weight.data.normal_(0, weight.shape[-1] ** -0.5, generator=seeded)

    register_model_loader("seeded")(type("SeededLoader", (DummyModelLoader,), {"load_weights": load_weights}))


def prompts(seed: int, lengths: list[int], shared: int = 0) -> list[dict[str, list[int]]]:
    draw = random.Random(seed)
    prefix = draw.choices(range(3, VOCABULARY), k=shared)
    return [{"prompt_token_ids": prefix + draw.choices(range(3, VOCABULARY), k=n)} for n in lengths]


def workloads(is_small: bool) -> dict[str, tuple[list[int], int]]:
    """Each request's own tokens, and those that all share."""
    if is_small:
        return {
            "1 of 2k": ([2048], 0),
            "8 of 64 to 512": ([*range(64, 513, 64)], 0),
            "16 that share 2k": ([32] * 16, 2048),
        }
    return {
        "1 of 2k": ([2048], 0), "1 of 32k": ([32768], 0), "32 of 256 to 4k": ([*range(256, 4101, 124)], 0),
        "64 that share 8k": ([256] * 64, 8192),
    }  # fmt: skip


def measure(name: str, args: argparse.Namespace) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    register_seeded_weights()
    options: dict[str, Any] = {
        "load_format": "seeded", "skip_tokenizer_init": True, "dtype": "bfloat16", "enable_prefix_caching": True,
        "max_model_len": 4096 if args.small else 33000, "max_num_seqs": 64, "enforce_eager": args.small,
        "max_num_batched_tokens": 512 if args.small else 16384,
        "kv_cache_memory_bytes": (2 if args.small else 30) << 30,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    }  # fmt: skip
    if args.small:  # see docs/vllm.md
        options["compilation_config"]["custom_ops"] = ["all", "-rotary_embedding"]
    with tempfile.TemporaryDirectory() as folder:
        write_config(name, args.small, folder)
        llm = LLM(folder, **options | json.loads(args.options))

    def generate(batch: list[Any], count: int, **sampling: Any) -> Any:
        sampling |= {"max_tokens": count, "ignore_eos": True, "temperature": 0, "detokenize": False}
        return llm.generate(batch, SamplingParams(**sampling), use_tqdm=False)

    def milliseconds(seed: int, lengths: list[int], shared: int, count: int) -> float:
        if shared:
            generate(prompts(seed, [1], shared), 1)
        batch, start = prompts(seed, lengths, shared), time.perf_counter()
        generate(batch, count)
        return 1000 * (time.perf_counter() - start)

    # The second batch finds its prefix in the cache. A prompt that repeats itself is for a drafter.
    checked = [
        prompts(0, [9, 300, 1100], 1300),
        [*prompts(0, [40, 41, 700], 1300), {"prompt_token_ids": [5, 6, 7] * 9}],
    ]
    answers = [answer.outputs[0] for batch in checked for answer in generate(batch, CHECKED_TOKENS, logprobs=20)]
    steps = [[{token: x.logprob for token, x in step.items()} for step in answer.logprobs] for answer in answers]
    times, seeds = {}, iter(range(1, 10**6))
    for work, sizes in workloads(args.small).items() if args.rounds else ():
        first, whole = (min(milliseconds(next(seeds), *sizes, n) for _ in range(args.rounds)) for n in (1, NEW_TOKENS))
        times[work] = [first, (whole - first) / (NEW_TOKENS - 1)]
    return {"tokens": [list(answer.token_ids) for answer in answers], "steps": steps, "times": times}


def run_apart(name: str, on_rapt: bool) -> dict[str, Any]:
    environment = {
        "RAPT_VLLM": str(int(on_rapt)), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }  # fmt: skip
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, *sys.argv, "--measure", name, file.name]
        done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        log = done.stdout.decode(errors="replace")
        if done.returncode:
            raise RuntimeError(f"{name} failed {'with' if on_rapt else 'without'} Rapt:\n{log[-6000:]}")
        return {"layers": re.findall("Attention runs on Rapt.*", log), **json.loads(Path(file.name).read_text())}


def differences(stock: dict[str, Any], ours: dict[str, Any]) -> list[float]:
    """Of the likeliest token at each step, for as long as both have chosen the same tokens."""
    found = []
    for answers in zip(stock["tokens"], ours["tokens"], stock["steps"], ours["steps"], strict=True):
        for token, our_token, step, our_step in zip(*answers, strict=True):
            found.append(abs(step[str(token)] - our_step.get(str(token), min(our_step.values()) - 1)))
            if token != our_token:
                break
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}; by default all")
    parser.add_argument("--small", action="store_true", help="narrow models and short requests, for a CPU")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts; 0 only compares")
    parser.add_argument("--options", default="{}", help="more keywords of vllm.LLM, as JSON")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        Path(args.measure[1]).write_text(json.dumps(measure(args.measure[0], args)))
        return
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}")
    rows, has_failed = [], False
    for name in args.models or [name for name in MODELS if not args.small or name != "deepseek-v3.2"]:
        stock, ours = (run_apart(name, on_rapt) for on_rapt in (False, True))
        found = differences(stock, ours)
        mean = sum(found) / len(found)
        has_failed |= not mean <= MEAN_TOLERANCE or not ours["layers"]
        print(f"{name}: {len(found)} log-probabilities differ by {mean:.3f} on average, and {max(found):.3f} at most.")
        print(*ours["layers"][:1] or ["Rapt takes no layer."], flush=True)
        for work, times in ours["times"].items():
            cells = (f"{a:.1f} | {b:.1f} | {b / a:.2f}x" for a, b in zip(times, stock["times"][work], strict=True))
            rows.append(f"| {name} | {work} | {' | '.join(cells)} |")
    if rows:
        print("\n| Model | Requests | First token, ms: Rapt | vLLM | | Between tokens, ms: Rapt | vLLM | |")
        print("|---|---|" + "---:|" * 6, *rows, sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
