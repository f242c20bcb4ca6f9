"""Runs vLLM on seeded random weights, with its own attention and with Rapt's: compares log-probabilities, then times.

Run it with the Python of an environment that has vLLM and Rapt. It needs no network. It fails if a model differs, or if
Rapt takes none of its layers.
"""

import argparse
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
import zlib
from multiprocessing.connection import Connection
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
    "qwen3.5": ("qwen3_5_text", "Qwen3_5ForCausalLM", {"num_hidden_layers": 8, "num_key_value_heads": 2}),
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
GPU_ONLY = ("deepseek-v3.2", "deepseek-v4", "kimi-linear", "nemotron-h", "ling-2.5", "ling-3")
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
VOCABULARY, NEW_TOKENS, CHECKED_TOKENS = 8192, 64, 12
# Of the differences between the log-probabilities of the same tokens, in bfloat16.
MEAN_TOLERANCE = 0.05
# Where the two caches differ, and one is coarser than int8.
COARSE_TOLERANCE = 0.3
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_KIMI_K3_GEMM_AR": "0",
}  # fmt: skip

Choice = tuple[int, dict[int, float]]  # a token, and the log-probabilities of the likeliest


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
    AutoConfig.for_model(model_type, **fields).save_pretrained(folder)


def register_seeded_weights() -> None:
    """vLLM's dummy weights are so small that every key gets the same weight, and no fault would show."""
    import torch
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(_: Any, model: Any, model_config: Any) -> None:
        is_v4 = model_config.hf_config.model_type == "deepseek_v4"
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
                experts = torch.rand(
                    len(weight), DEEPSEEK_V4["n_routed_experts"], generator=seeded, device=weight.device
                )
                weight.data.copy_(experts.topk(weight.shape[1]).indices)
            elif name.endswith("dt_bias"):
                weight.data.uniform_(-4, 0, generator=seeded)
            elif name.endswith("q_norm.weight") and model_config.hf_config.model_type == "gemma4_text":
                weight.data.fill_(2 * len(weight) ** -0.5)  # it has no other scale, and rounding would pick the keys
            elif name.endswith(("q_norm.weight", "k_norm.weight")):
                weight.data.add_(torch.empty_like(weight).uniform_(-0.3, 0.3, generator=seeded))
            elif weight.ndim > 1:
                weight.data.normal_(0, weight.shape[-1] ** -0.5, generator=seeded)

    register_model_loader("seeded")(type("SeededLoader", (DummyModelLoader,), {"load_weights": load_weights}))


def prompts(seed: int, lengths: list[int], shared: int = 0) -> list[dict[str, list[int]]]:
    draw = random.Random(seed)
    prefix = draw.choices(range(3, VOCABULARY), k=shared)
    return [{"prompt_token_ids": prefix + draw.choices(range(3, VOCABULARY), k=n)} for n in lengths]


def workloads(args: argparse.Namespace) -> dict[str, tuple[list[int], int]]:
    """Each request's own tokens, and those that all share."""
    if args.long:
        return {"16 of 16k": ([16384] * 16, 0)}
    if args.many:
        return {"128 of 256": ([256] * 128, 0)}
    if args.small:
        return {
            "1 of 2k": ([2048], 0),
            "8 of 64 to 512": ([*range(64, 513, 64)], 0),
            "16 that share 2k": ([32] * 16, 2048),
        }
    return {
        "1 of 2k": ([2048], 0), "1 of 32k": ([32768], 0), "32 of 256 to 4k": ([*range(256, 4101, 124)], 0),
        "64 that share 8k": ([256] * 64, 8192),
    }  # fmt: skip


class Engine:
    def __init__(self, name: str, on_rapt: bool, args: argparse.Namespace) -> None:
        from vllm import LLM

        register_seeded_weights()
        self.long_prefix = 4000 if name == "deepseek-v4" else 1300  # up to 2048 tokens it chooses every row
        gigabytes = 8 if args.many else 2 if name != "qwen3" or args.small else 20 if args.long else 11
        options: dict[str, Any] = {
            "load_format": "seeded", "skip_tokenizer_init": True, "dtype": "bfloat16", "enable_prefix_caching": True,
            "max_model_len": 4096 if args.small else 33000, "max_num_seqs": 128 if args.many else 64,
            "enforce_eager": args.small, "max_num_batched_tokens": 512 if args.small else 16384,
            "kv_cache_memory_bytes": gigabytes << 30,
            "kv_cache_dtype": args.cache if on_rapt else args.stock_cache,
            "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"} if args.uncompiled else {},
        }  # fmt: skip
        if args.mtp:
            options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 2}
        if args.mtp and args.small:  # on a CPU vLLM cannot cut a latent prompt, and would never schedule a longer one
            options["max_num_batched_tokens"] = 4608
        if name == "deepseek-v4" and not args.small:  # or it downloads its experts' kernels, and compiles for minutes
            options["kernel_config"] = {
                "moe_backend": "triton", "enable_flashinfer_autotune": False, "enable_jit_warmup": False,
            }  # fmt: skip
        if args.many or args.invariant:  # as Qwen3.5's own config asks
            options["mamba_ssm_cache_dtype"] = "float32"
        if args.small:  # see docs/guides/vllm.md
            options["compilation_config"]["custom_ops"] = ["all", "-rotary_embedding"]
        else:  # vLLM wants this much to be free, and other engines share the GPU
            options["gpu_memory_utilization"] = 0.05
        with tempfile.TemporaryDirectory() as folder:
            write_config(name, args.small, args.mtp, folder)
            self.llm = LLM(
                folder, **options | json.loads(args.options) | json.loads("{}" if on_rapt else args.stock_options)
            )

    def generate(self, batch: list[Any], count: int, **sampling: Any) -> Any:
        from vllm import SamplingParams

        sampling |= {"max_tokens": count, "ignore_eos": True, "temperature": 0, "detokenize": False}
        return self.llm.generate(batch, SamplingParams(**sampling), use_tqdm=False)

    def answers(self) -> list[list[Choice]]:
        """The middle batches find their prefix in the cache. A prompt that repeats itself is for a drafter."""
        batches = [
            prompts(0, [9, 300, 2100], 1300),
            [*prompts(0, [40, 41, 700], 1300), {"prompt_token_ids": [5, 6, 7] * 9}],
            prompts(0, [*range(1, 41)], self.long_prefix),
            prompts(1, [700, 2040, 2300, 30, 2100]),
        ]
        outputs = [x.outputs[0] for batch in batches for x in self.generate(batch, CHECKED_TOKENS, logprobs=20)]
        return [
            [
                (token, {t: x.logprob for t, x in step.items()})
                for token, step in zip(o.token_ids, o.logprobs, strict=True)
            ]
            for o in outputs
        ]

    def is_invariant(self) -> bool:
        """Samples in a batch and alone, and scores the same tokens in prefills that are cut elsewhere."""
        batch = prompts(2, [3, 150, 700, 1300, 2300], 260)
        sampled = [x.outputs[0] for x in self.generate(batch, CHECKED_TOKENS, logprobs=0)]
        self.llm.reset_prefix_cache()
        alone = [self.generate([prompt], CHECKED_TOKENS, logprobs=0)[0].outputs[0] for prompt in batch]
        whole = [
            {"prompt_token_ids": [*p["prompt_token_ids"], *o.token_ids]} for p, o in zip(batch, sampled, strict=True)
        ]
        scored = self.generate(whole[::-1], 1, prompt_logprobs=0)[::-1]
        ways = [o.logprobs for o in sampled], [o.logprobs for o in alone], [x.prompt_logprobs for x in scored]
        first, *others = (
            [
                steps[i - CHECKED_TOKENS].get(token)
                for steps, o in zip(way, sampled, strict=True)
                for i, token in enumerate(o.token_ids)
            ]
            for way in ways
        )
        counts = [sum(not b or a.logprob != b.logprob for a, b in zip(first, way, strict=True)) for way in others]
        print(f"Of {len(first)} log-probabilities, {counts[0]} differ alone and {counts[1]} in a prefill.", flush=True)
        return not any(counts)

    def milliseconds(self, seed: int, lengths: list[int], shared: int) -> tuple[float, float]:
        """Until every request has its first token, and the median of the steps in which all of them decode."""
        from vllm import SamplingParams

        if shared:
            self.generate(prompts(seed, [1], shared), 1)
        engine, started = self.llm.llm_engine, set()
        times: list[float] = []
        sampling = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, temperature=0, detokenize=False)
        for index, prompt in enumerate(prompts(seed, lengths, shared)):
            engine.add_request(f"{seed}-{index}", prompt, sampling)
        start = time.perf_counter()
        while engine.has_unfinished_requests():
            outputs = engine.step()
            started |= {output.request_id for output in outputs}
            if len(started) == len(lengths) and (not times or len(outputs) == len(lengths)):
                times.append(1000 * (time.perf_counter() - start))
        if len(times) < 2:
            raise RuntimeError("in no step did all requests decode: give the cache more memory with --options")
        return times[0], statistics.median(b - a for a, b in itertools.pairwise(times))

    def profile(self, seed: int, lengths: list[int], shared: int) -> str:
        """The GPU's time for each kernel, until every request has its first token."""
        import torch

        if shared:
            self.generate(prompts(seed, [1], shared), 1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.generate(prompts(seed, lengths, shared), 1)
        # A kernel that is launched early waits for the one before it, which is not its own time.
        kernels = [e for e in profiler.events() if e.device_type.name == "CUDA"]
        spent, reached = collections.defaultdict(list), 0.0
        for kernel in sorted(kernels, key=lambda e: e.time_range.end):
            spent[kernel.name].append((kernel.time_range.end - max(reached, kernel.time_range.start)) / 1000)
            reached = kernel.time_range.end
        rows = sorted(((sum(times), len(times), name) for name, times in spent.items()), reverse=True)
        rows.insert(0, (sum(row[0] for row in rows), len(kernels), "in all"))
        return "".join(f"{time:9.2f} ms {count:6} {name[:150]}\n" for time, count, name in rows)


def serve(name: str, on_rapt: bool, args: argparse.Namespace, log: Path, pipe: Connection) -> None:
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ |= ENVIRONMENT | {
        "RAPT_VLLM": str(int(on_rapt)),
        "VLLM_BATCH_INVARIANT": str(int(on_rapt and args.invariant)),
    }
    engine = Engine(name, on_rapt, args)
    answers = engine.answers()
    log.with_suffix(".json").write_text(json.dumps(answers))
    pipe.send(answers)
    while work := pipe.recv():
        pipe.send(getattr(engine, work[0])(*work[1:]))


class Contender:
    """An engine in a process of its own."""

    def __init__(self, name: str, on_rapt: bool, args: argparse.Namespace) -> None:
        self.log = args.logs / f"{name}.{'rapt' if on_rapt else 'stock'}.log"
        self.log.write_text("")
        self.pipe, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=serve, args=(name, on_rapt, args, self.log, other_end)
        )
        self.process.start()

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
            raise RuntimeError(f"{self.log} ends:\n{self.log.read_text(errors='replace')[-3000:]}") from None

    def call(self, *work: Any) -> Any:
        """A method of the engine by its name, and its arguments."""
        self.pipe.send(work)
        return self.receive()

    def stop(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # it may have failed
            self.pipe.send(None)
        self.process.join()


def differences(stock: list[list[Choice]], ours: list[list[Choice]]) -> list[float]:
    """Of the likeliest token at each step, for as long as both have chosen the same tokens."""
    found = []
    for answers in zip(stock, ours, strict=True):
        for (token, step), (our_token, our_step) in zip(*answers, strict=True):
            found.append(abs(step[token] - our_step.get(token, min(our_step.values()) - 1)))
            if token != our_token:
                break
    return found


def compare(name: str, stock: Contender, ours: Contender, args: argparse.Namespace) -> bool:
    found = differences(stock.receive(), ours.receive())
    mean, layers = statistics.mean(found), re.findall("Attention runs on Rapt.*", ours.log.read_text(errors="replace"))
    print(f"{name}: {len(found)} log-probabilities differ by {mean:.3f} on average, and {max(found):.3f} at most.")
    print(*layers[:1] or ["Rapt takes no layer."], flush=True)
    if args.invariant:
        is_invariant = ours.call("is_invariant")
        print(*re.findall(r"Of \d+ log-probabilities.*", ours.log.read_text(errors="replace")), flush=True)
        if not is_invariant:
            return False
    if args.cache == args.stock_cache:
        return mean <= MEAN_TOLERANCE and bool(layers)
    for contender, cache in ((ours, args.cache), (stock, args.stock_cache)):
        print(f"{cache}:", *re.findall(r"KV cache size: \S+ tokens", contender.log.read_text(errors="replace"))[:1])
    is_fine = {args.cache, args.stock_cache} == {"auto", "int8_per_token_head"}
    return mean <= (MEAN_TOLERANCE if is_fine else COARSE_TOLERANCE) and bool(layers)


def print_times(name: str, pair: list[Contender], args: argparse.Namespace) -> None:
    seeds = itertools.count(1)
    for work, sizes in workloads(args).items():
        rounds = [[c.call("milliseconds", seed, *sizes) for c in pair] for seed in itertools.islice(seeds, args.rounds)]
        stock, ours = ([min(times[i] for times in own) for i in (0, 1)] for own in zip(*rounds, strict=True))
        cells = (f"{a:.2f} | {b:.2f} | {b / a:.2f}x" for a, b in zip(ours, stock, strict=True))
        print(f"| {name} | {work} | {' | '.join(cells)} |", flush=True)


def write_profiles(pair: list[Contender], args: argparse.Namespace) -> None:
    for contender in pair:
        works = enumerate(workloads(args).items(), 1)
        profiles = [f"{work}\n{contender.call('profile', -1000 * i, *sizes)}" for i, (work, sizes) in works]
        contender.log.with_suffix(".profile").write_text("\n".join(profiles))


def run_together(names: list[str], args: argparse.Namespace) -> bool:
    """All start at once, and none is timed until all are idle."""
    pairs, passed = {name: [Contender(name, on_rapt, args) for on_rapt in (False, True)] for name in names}, []
    for name, pair in pairs.items():
        try:
            passed += [name] * compare(name, pair[0], pair[1], args)
        except RuntimeError as error:
            print(error, flush=True)
            for contender in pair:
                contender.process.kill()
    if args.rounds and passed:
        print("\n| Model | Requests | First token, ms: Rapt | vLLM | | Between tokens, ms: Rapt | vLLM | |")
        print("|---|---|" + "---:|" * 6)
    for name, pair in pairs.items():
        if args.rounds and name in passed:
            print_times(name, pair, args)
        if args.profile and name in passed:
            write_profiles(pair, args)
        for contender in pair:
            contender.stop()
    return passed == names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}; by default all")
    parser.add_argument("--small", action="store_true", help="narrow models and short requests, for a CPU")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts; 0 only compares")
    parser.add_argument("--profile", action="store_true", help="write the GPU's time for each kernel beside the logs")
    parser.add_argument("--options", default="{}", help="more keywords of vllm.LLM, as JSON")
    parser.add_argument("--stock-options", default="{}", help="the same for vLLM's own attention alone")
    parser.add_argument("--uncompiled", action="store_true", help="no torch.compile, and graphs only for decode")
    parser.add_argument("--mtp", action="store_true", help=f"draft with one more layer, in {', '.join(MTP)}")
    parser.add_argument("--many", action="store_true", help="time only 128 short requests")
    parser.add_argument("--cache", default="auto", help="Rapt's --kv-cache-dtype")
    parser.add_argument("--stock-cache", default="auto", help="vLLM's own")
    parser.add_argument(
        "--long", action="store_true", help="time only 16 requests of 16k, in a cache of 8 bits or less"
    )
    parser.add_argument(
        "--invariant", action="store_true", help="set VLLM_BATCH_INVARIANT for Rapt, and compare sampling with scoring"
    )
    parser.add_argument("--together", type=int, default=1, help="models that are loaded at once, each twice")
    parser.add_argument(
        "--logs", type=Path, default=Path("build/vllm"), help="the folder for the engines' logs and answers"
    )
    args = parser.parse_args()
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}")
    if args.together < 1:
        parser.error(f"--together is {args.together}, expected at least 1")
    args.logs.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(args.models)) or [name for name in MODELS if not args.small or name not in GPU_ONLY]
    if args.mtp and (lacking := set(names) - MTP.keys()):
        parser.error(f"{lacking.pop()} has no layer for --mtp")
    try:
        passed = [run_together(names[i : i + args.together], args) for i in range(0, len(names), args.together)]
    finally:
        for process in multiprocessing.active_children():
            process.kill()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
