"""Runs vLLM on seeded random weights, with its own attention and with Rapt's: compares log-probabilities, then times.

Run it with the Python of an environment that has vLLM and Rapt. It needs no network. It fails if a model differs, or if
Rapt takes none of its layers.
"""

import argparse
import itertools
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import engine_pairs
from engine_pairs import CHECKED_TOKENS, LIKELIEST, MEAN_TOLERANCE, NEW_TOKENS, Choice, Contender, Workload
from seeded_models import MODELS, MTP, prompts, seed_weights, write_config

GPU_ONLY = ("deepseek-v3.2", "deepseek-v4", "kimi-linear", "nemotron-h", "ling-2.5", "ling-3")
# Where the two caches differ, and one is coarser than int8.
COARSE_TOLERANCE = 0.3
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_KIMI_K3_GEMM_AR": "0",
}  # fmt: skip
MANY: dict[str, Workload] = {"128 of 256": ([256] * 128, 0)}
FOR_A_CPU: dict[str, Workload] = {
    "1 of 2k": ([2048], 0), "8 of 64 to 512": ([*range(64, 513, 64)], 0), "16 that share 2k": ([32] * 16, 2048),
}  # fmt: skip
LONG_PROMPT, PROFILED_STEPS = 16384, 8


def register_seeded_weights() -> None:
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    def load_weights(_: Any, model: Any, model_config: Any) -> None:
        seed_weights(model, model_config.hf_config.model_type)

    register_model_loader("seeded")(type("SeededLoader", (DummyModelLoader,), {"load_weights": load_weights}))


def capacity(contender: Contender) -> int:
    """The tokens that its cache holds."""
    return int(re.findall(r"KV cache size: (\S+) tokens", contender.logged())[0].replace(",", ""))


def full_cache(contender: Contender) -> Workload:
    """As many long requests as it holds."""
    return [LONG_PROMPT] * (capacity(contender) // (LONG_PROMPT + 2 * NEW_TOKENS)), 0


def print_throughput(name: str, pair: list[Contender], rounds: int) -> None:
    works = [full_cache(contender) for contender in pair]
    stock, ours = engine_pairs.fastest(pair, works, range(1, rounds + 1))
    counts = [len(lengths) for lengths, _ in works]
    cells = (f"{a:.2f} | {b:.2f} | {counts[1] / a * b / counts[0]:.2f}x" for a, b in zip(ours, stock, strict=True))
    print(f"| {name} | {counts[1]} and {counts[0]} of 16k; in tokens a second | {' | '.join(cells)} |", flush=True)


class Engine(engine_pairs.Engine):
    title = "vLLM"

    def __init__(self, name: str, on_rapt: bool, args: argparse.Namespace) -> None:
        os.environ |= ENVIRONMENT | {
            "RAPT_VLLM": str(int(on_rapt)),
            "VLLM_BATCH_INVARIANT": str(int(on_rapt and args.invariant)),
        }
        from vllm import LLM

        register_seeded_weights()
        if name == "deepseek-v4":  # up to 2048 tokens it chooses every row
            self.long_prefix = 4000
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
        if args.invariant:
            options["mamba_ssm_cache_dtype"] = "float32"
        if args.small:  # see docs/guides/vllm.md
            options["compilation_config"]["custom_ops"] = ["all", "-rotary_embedding"]
        else:  # vLLM wants this much to be free, and other engines share the GPU
            options["gpu_memory_utilization"] = 0.05
        with tempfile.TemporaryDirectory() as folder:
            write_config(name, args.small, args.mtp, folder)
            self.llm = LLM(folder, **options | args.options | ({} if on_rapt else args.stock_options))

    def generate(self, batch: list[list[int]], count: int, **sampling: Any) -> Any:
        requests = [{"prompt_token_ids": prompt} for prompt in batch]
        return self.llm.generate(requests, greedy(count, **sampling), use_tqdm=False)

    def choices(self, batch: list[list[int]], count: int) -> list[list[Choice]]:
        outputs = [x.outputs[0] for x in self.generate(batch, count, logprobs=LIKELIEST)]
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
        whole = [[*prompt, *o.token_ids] for prompt, o in zip(batch, sampled, strict=True)]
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

    def steps(self, batch: list[list[int]]) -> Iterator[None]:
        """Yields before the first step, once every request has a token, and after each step in which all decode."""
        engine, started, decodes = self.llm.llm_engine, set(), False
        for prompt in batch:
            engine.add_request(str(next(self.llm.request_counter)), {"prompt_token_ids": prompt}, greedy(NEW_TOKENS))
        yield
        while engine.has_unfinished_requests():
            outputs = engine.step()
            started |= {output.request_id for output in outputs}
            if len(started) == len(batch) and (not decodes or len(outputs) == len(batch)):
                decodes = True
                yield

    def milliseconds(self, batch: list[list[int]]) -> tuple[float, float]:
        times = [1000 * time.perf_counter() for _ in self.steps(batch)]
        if len(times) < 3:
            raise RuntimeError("in no step did all requests decode: give the cache more memory with --options")
        first, *later = (b - a for a, b in itertools.pairwise(times))
        return first, statistics.median(later)

    def profile(self, batch: list[list[int]]) -> str:
        import torch

        steps, tables = self.steps(batch), []
        for title, count in (("to the first tokens", 1), ("in a decode step", PROFILED_STEPS)):
            next(steps)
            torch.cuda.synchronize()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                list(itertools.islice(steps, count))
                torch.cuda.synchronize()
            kernels = (e for e in profiler.events() if e.device_type.name == "CUDA")
            spans = ((e.time_range.end, e.time_range.start, e.name) for e in kernels)
            tables.append(engine_pairs.kernel_table(title, spans, count))
        list(steps)
        return "".join(tables)

    @staticmethod
    def accepts(difference: float, stock: Contender, ours: Contender, args: argparse.Namespace) -> bool:
        layers = re.findall("Attention runs on Rapt.*", ours.logged())
        print(*layers[:1] or ["Rapt takes no layer."], flush=True)
        if args.invariant:
            is_invariant = ours.call("is_invariant")
            print(*re.findall(r"Of \d+ log-probabilities.*", ours.logged()), flush=True)
            if not is_invariant:
                return False
        if args.cache != args.stock_cache:
            print(f"{args.cache} holds {capacity(ours)} tokens, and {args.stock_cache} {capacity(stock)}.")
        is_fine = args.cache == args.stock_cache or {args.cache, args.stock_cache} == {"auto", "int8_per_token_head"}
        return difference <= (MEAN_TOLERANCE if is_fine else COARSE_TOLERANCE) and bool(layers)

    @staticmethod
    def workloads(contender: Contender, args: argparse.Namespace) -> dict[str, Workload]:
        if args.long:
            return {"a full cache of 16k each": full_cache(contender)}
        return MANY if args.many else FOR_A_CPU if args.small else engine_pairs.WORKLOADS

    @classmethod
    def report(cls, name: str, pair: list[Contender], args: argparse.Namespace) -> None:
        return print_throughput(name, pair, args.rounds) if args.long else super().report(name, pair, args)


def greedy(count: int, **sampling: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(max_tokens=count, ignore_eos=True, temperature=0, detokenize=False, **sampling)


def main() -> None:
    parser = engine_pairs.parser_for(__doc__, MODELS, "build/vllm")
    parser.add_argument("--small", action="store_true", help="narrow models and short requests, for a CPU")
    parser.add_argument("--uncompiled", action="store_true", help="no torch.compile, and graphs only for decode")
    parser.add_argument("--mtp", action="store_true", help=f"draft with one more layer, in {', '.join(MTP)}")
    parser.add_argument("--many", action="store_true", help="time only 128 short requests")
    parser.add_argument("--cache", default="auto", help="Rapt's --kv-cache-dtype")
    parser.add_argument("--stock-cache", default="auto", help="vLLM's own")
    parser.add_argument("--long", action="store_true", help="time only a cache that is full of requests of 16k")
    parser.add_argument(
        "--invariant", action="store_true", help="set VLLM_BATCH_INVARIANT for Rapt, and compare sampling with scoring"
    )
    args = engine_pairs.parse(parser, MODELS)
    names = args.models or [name for name in MODELS if not args.small or name not in GPU_ONLY]
    if args.mtp and (lacking := set(names) - MTP.keys()):
        parser.error(f"{lacking.pop()} has no layer for --mtp")
    engine_pairs.run(Engine, names, args)


if __name__ == "__main__":
    main()
