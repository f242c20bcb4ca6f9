"""Serves a real model with vLLM's own attention and with Rapt's, sends both the same requests, and compares.

Run it with the Python of an environment that has vLLM and Rapt. Unknown options go to `vllm serve`. In float32 it fails
unless the tokens are the same.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

REQUESTS, PREFILL_CHUNK, START_S = 32, 256, 900
WORDS = ("the", "river", "a", "town", "of", "and", "bridge", "old", "runs", "through", "green", "hills", "in", "north")

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open  # the server is on loopback


@dataclass
class Answer:
    sent: float
    tokens: list[int]
    arrivals: list[float]


@contextlib.contextmanager
def server(options: list[str], on_rapt: bool) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        *options,
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    environment = {"RAPT_VLLM": str(int(on_rapt)), "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_S
            while True:
                with contextlib.suppress(OSError), _open(f"{url}/health"):
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("vllm serve did not start")
                time.sleep(1)
            if (b"Attention runs on Rapt" in Path(log.name).read_bytes()) != on_rapt:
                raise RuntimeError("vllm serve took the other attention backend")
            yield url
        except Exception:
            sys.stderr.write(Path(log.name).read_text(errors="replace")[-8000:])
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def complete(url: str, prompt: str, count: int) -> Answer:
    body = {
        "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True,
        "return_token_ids": True,
    }  # fmt: skip
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    answer = Answer(time.perf_counter(), [], [])
    with _open(request) as events:
        for event in events:
            if event.startswith(b"data: {"):
                tokens = json.loads(event[6:])["choices"][0]["token_ids"]
                answer.tokens += tokens
                answer.arrivals += [time.perf_counter()] * len(tokens)
    if len(answer.tokens) != count:
        raise RuntimeError(f"a request got {len(answer.tokens)} tokens, expected {count}")
    return answer


def cached_tokens(url: str) -> float:
    with _open(f"{url}/metrics") as lines:
        return sum(float(line.split()[-1]) for line in lines if line.startswith(b"vllm:prefix_cache_hits_total"))


def serve_batch(url: str, args: argparse.Namespace) -> tuple[list[Answer], str]:
    """The prompts share a prefix, which a first request leaves in the cache."""
    words = random.Random(0)
    prefix, *endings = (
        " ".join(words.choices(WORDS, k=n)) for n in (args.prefix_words, *range(8, 8 + 4 * REQUESTS, 4))
    )
    complete(url, prefix, 2)
    with ThreadPoolExecutor(REQUESTS) as pool:
        answers = list(pool.map(lambda ending: complete(url, f"{prefix} {ending}", args.new_tokens), endings))
    if not cached_tokens(url):
        raise RuntimeError("no request used the prefix cache")
    # From the last first token to the first last one, every request is decoding.
    begin, end = max(a.arrivals[0] for a in answers), min(a.arrivals[-1] for a in answers)
    decoded = sum(begin < arrival <= end for a in answers for arrival in a.arrivals)
    whole = max(a.arrivals[-1] for a in answers) - min(a.sent for a in answers)
    first = statistics.median(a.arrivals[0] - a.sent for a in answers)
    between = statistics.median(y - x for a in answers for x, y in zip(a.arrivals, a.arrivals[1:], strict=False))
    decode = f"{decoded / (end - begin):.1f}" if end > begin else "-"
    return answers, f"{decode} | {REQUESTS * args.new_tokens / whole:.1f} | {1000 * first:.0f} | {1000 * between:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prefix-words", type=int, default=900)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--cuda", action="store_true", help="name Rapt's backend, as latent attention on CUDA needs")
    args, extra = parser.parse_known_args()
    options = [
        args.model, f"--dtype={args.dtype}", f"--max-model-len={args.prefix_words + args.new_tokens + 256}",
        f"--max-num-batched-tokens={PREFILL_CHUNK}", f"--max-num-seqs={REQUESTS}", "--enable-chunked-prefill",
        "--enable-prefix-caching", *extra,
    ]  # fmt: skip
    print("| Backend | Decode, tokens/s | Overall, tokens/s | First token, ms | Between tokens, ms |")
    print("|---|---:|---:|---:|---:|", flush=True)
    answers = {}
    for name, on_rapt in (("stock", False), ("Rapt", True)):
        with server(options + ["--attention-backend=CUSTOM"] * (on_rapt and args.cuda), on_rapt) as url:
            answers[name], figures = serve_batch(url, args)
        print(f"| {name} | {figures} |", flush=True)
    same = sum(a.tokens == b.tokens for a, b in zip(*answers.values(), strict=True))
    print(f"\n{same} of {REQUESTS} requests have the same tokens")
    sys.exit(args.dtype == "float32" and same < REQUESTS)


if __name__ == "__main__":
    main()
