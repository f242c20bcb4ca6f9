"""Runs SGLang on seeded random weights, with its attention and with Rapt's: compares log-probabilities, then times.

Run it on a GPU, with the Python of an environment that has SGLang and Rapt. It needs no network. It fails if a model
differs.
"""

import argparse
import gzip
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import engine_pairs
from engine_pairs import LIKELIEST, MEAN_TOLERANCE, NEW_TOKENS, Choice, Contender
from seeded_models import seed_weights, write_config

CACHED_TOKENS = {"qwen3": 80_000, "qwen3.5": 160_000}
REQUESTS, PROFILED_STEPS = 64, 16
STAGES = {"EXTEND": ("to the first tokens", 1), "DECODE": ("in a decode step", PROFILED_STEPS)}


def run_seeded_scheduler(*arguments: Any, **keywords: Any) -> Any:
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = lambda model: seed_weights(model, model.config.model_type)
    return run_scheduler_process(*arguments, **keywords)


def greedy(count: int) -> dict[str, Any]:
    return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}


class Engine(engine_pairs.Engine):
    title = "SGLang"

    def __init__(self, name: str, on_rapt: bool, args: argparse.Namespace) -> None:
        from sglang.srt.entrypoints.engine import Engine as Stock

        options = {
            "load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16", "context_length": 33000,
            "max_total_tokens": CACHED_TOKENS[name], "max_running_requests": REQUESTS, "log_level": "info",
            "max_mamba_cache_size": 6 * REQUESTS,
        }  # fmt: skip
        options |= args.options | ({"attention_backend": "rapt"} if on_rapt else args.stock_options)
        seeded = type("Seeded", (Stock,), {"run_scheduler_process_func": staticmethod(run_seeded_scheduler)})
        with tempfile.TemporaryDirectory() as folder:
            write_config(name, False, False, folder)
            self.engine = seeded(model_path=folder, **options)

    def choices(self, batch: list[list[int]], count: int) -> list[list[Choice]]:
        outputs = self.engine.generate(
            input_ids=batch, sampling_params=greedy(count), return_logprob=True, top_logprobs_num=LIKELIEST
        )
        return [
            [
                (token, {t: x for x, t, _ in step})
                for token, step in zip(o["output_ids"], o["meta_info"]["output_top_logprobs"], strict=True)
            ]
            for o in outputs
        ]

    def milliseconds(self, batch: list[list[int]]) -> tuple[float, float]:
        """SGLang prefills all requests before any decodes. Tokens arrive in bursts, so a step is a mean."""
        arrivals: dict[int, list[tuple[float, int]]] = {}
        start = time.perf_counter()
        for x in self.engine.generate(input_ids=batch, sampling_params=greedy(NEW_TOKENS), stream=True):
            arrival = 1000 * (time.perf_counter() - start), x["meta_info"]["completion_tokens"]
            arrivals.setdefault(x["index"], []).append(arrival)
        last = max(arrivals.values())
        (begun, before), (ended, after) = last[len(last) // 4], last[-1]
        return last[0][0], (ended - begun) / (after - before)

    def profile(self, batch: list[list[int]]) -> str:
        tables = []
        with tempfile.TemporaryDirectory() as folder:
            self.engine.start_profile(
                output_dir=folder, activities=["GPU"], num_steps=PROFILED_STEPS, profile_by_stage=True, with_stack=False
            )
            self.engine.generate(input_ids=batch, sampling_params=greedy(2 * PROFILED_STEPS))
            for stage, (title, steps) in STAGES.items():
                (trace,) = Path(folder).glob(f"*{stage}*")
                events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
                spans = ((e["ts"] + e["dur"], e["ts"], e["name"]) for e in events if e.get("cat") == "kernel")
                tables.append(engine_pairs.kernel_table(title, spans, steps))
        return "".join(tables)

    @staticmethod
    def accepts(difference: float, stock: Contender, ours: Contender, args: argparse.Namespace) -> bool:
        return difference <= MEAN_TOLERANCE


def main() -> None:
    args = engine_pairs.parse(engine_pairs.parser_for(__doc__, CACHED_TOKENS, "build/sglang"), CACHED_TOKENS)
    engine_pairs.run(Engine, args.models or list(CACHED_TOKENS), args)


if __name__ == "__main__":
    main()
