"""Runs an engine twice, with its own attention and with Rapt's: compares log-probabilities, and then times."""

import abc
import argparse
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import statistics
import sys
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from seeded_models import prompts

NEW_TOKENS, CHECKED_TOKENS, LIKELIEST = 64, 12, 20
# Of the differences between the log-probabilities of the same tokens, in bfloat16.
MEAN_TOLERANCE = 0.05

Choice = tuple[int, dict[int, float]]  # a token, and the log-probabilities of the likeliest
Workload = tuple[list[int], int]  # each request's own tokens, and those that all share
WORKLOADS: dict[str, Workload] = {
    "1 of 2k": ([2048], 0), "1 of 32k": ([32768], 0), "32 of 256 to 4k": ([*range(256, 4101, 124)], 0),
    "64 that share 8k": ([256] * 64, 8192),
}  # fmt: skip


class Engine(abc.ABC):
    """It lives in a process of its own, whose output goes to a log. Methods of the class run in the script's."""

    title: str
    long_prefix = 1300

    @abc.abstractmethod
    def __init__(self, name: str, on_rapt: bool, args: argparse.Namespace) -> None: ...

    @abc.abstractmethod
    def choices(self, batch: list[list[int]], count: int) -> list[list[Choice]]:
        """So many greedy tokens for each prompt."""

    @abc.abstractmethod
    def milliseconds(self, batch: list[list[int]]) -> tuple[float, float]:
        """Until every request has its first token, and of a step in which all of them decode."""

    @abc.abstractmethod
    def profile(self, batch: list[list[int]]) -> str:
        """The same two phases, as `kernel_table` gives them."""

    @staticmethod
    @abc.abstractmethod
    def accepts(difference: float, stock: "Contender", ours: "Contender", args: argparse.Namespace) -> bool: ...

    @staticmethod
    def workloads(contender: "Contender", args: argparse.Namespace) -> dict[str, Workload]:
        return WORKLOADS

    @classmethod
    def report(cls, name: str, pair: list["Contender"], args: argparse.Namespace) -> None:
        print_times(name, pair, cls.workloads(pair[0], args), args.rounds)

    def answers(self) -> list[list[Choice]]:
        """The middle batches find their prefix in the cache. A prompt that repeats itself is for a drafter."""
        batches = [
            prompts(0, [9, 300, 2100], 1300),
            [*prompts(0, [40, 41, 700], 1300), [5, 6, 7] * 9],
            prompts(0, [*range(1, 41)], self.long_prefix),
            prompts(1, [700, 2040, 2300, 30, 2100]),
        ]
        return [answer for batch in batches for answer in self.choices(batch, CHECKED_TOKENS)]

    def measure(self, method: str, seed: int, lengths: list[int], shared: int) -> Any:
        if shared:
            self.choices(prompts(seed, [1], shared), 1)
        return getattr(self, method)(prompts(seed, lengths, shared))


def kernel_table(title: str, kernels: Iterable[tuple[float, float, str]], steps: int = 1) -> str:
    """The GPU's time in a step for each kernel, from their ends and starts in microseconds, and their names."""
    # A kernel that is launched early waits for the one before it, which is not its own time.
    spent, reached = collections.defaultdict(list), 0.0
    for end, start, name in sorted(kernels):
        spent[name].append((end - max(reached, start)) / 1000 / steps)
        reached = end
    rows = sorted(((sum(times), len(times), name) for name, times in spent.items()), reverse=True)
    rows.insert(0, (sum(row[0] for row in rows), sum(row[1] for row in rows), f"in all, {title}"))
    return "".join(f"{time:9.3f} ms {count / steps:6.0f} {name[:150]}\n" for time, count, name in rows)


def _serve(kind: type[Engine], name: str, on_rapt: bool, args: argparse.Namespace, log: Path, pipe: Connection) -> None:
    os.setpgrp()
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        engine = kind(name, on_rapt, args)
        answers = engine.answers()
        log.with_suffix(".json").write_text(json.dumps(answers))
        pipe.send(answers)
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(engine, method)(*arguments))
    except BaseException:  # a plain exit would wait for the engine's own processes
        traceback.print_exc()
        os.killpg(0, signal.SIGKILL)


class Contender:
    def __init__(self, kind: type[Engine], name: str, on_rapt: bool, args: argparse.Namespace) -> None:
        self.log = args.logs / f"{name}.{'rapt' if on_rapt else 'stock'}.log"
        self.log.write_text("")
        self.pipe, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(kind, name, on_rapt, args, self.log, other_end)
        )
        self.process.start()

    def logged(self) -> str:
        return str(self.log.read_text(errors="replace"))

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except EOFError:
            raise RuntimeError(f"{self.log} ends:\n{self.logged()[-3000:]}") from None

    def call(self, *work: Any) -> Any:
        """A method of the engine by its name, and its arguments."""
        self.pipe.send(work)
        return self.receive()


def _kill(process: Any) -> None:
    """With the processes that its engine started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def differences(stock: list[list[Choice]], ours: list[list[Choice]]) -> list[float]:
    """Of the likeliest token at each step, for as long as both have chosen the same tokens."""
    found = []
    for answers in zip(stock, ours, strict=True):
        for (token, step), (our_token, our_step) in zip(*answers, strict=True):
            found.append(abs(step[token] - our_step.get(token, min(our_step.values()) - 1)))
            if token != our_token:
                break
    return found


def fastest(pair: list[Contender], works: list[Workload], seeds: Iterable[int]) -> list[list[float]]:
    """Each side's least times for its own workload. They take turns in a round for each seed."""
    rounds = [[c.call("measure", "milliseconds", seed, *w) for c, w in zip(pair, works, strict=True)] for seed in seeds]
    return [[min(phase) for phase in zip(*own, strict=True)] for own in zip(*rounds, strict=True)]


def print_times(name: str, pair: list[Contender], workloads: dict[str, Workload], rounds: int) -> None:
    seeds = itertools.count(1)
    for work, sizes in workloads.items():
        stock, ours = fastest(pair, [sizes, sizes], itertools.islice(seeds, rounds))
        cells = (f"{a:.2f} | {b:.2f} | {b / a:.2f}x" for a, b in zip(ours, stock, strict=True))
        print(f"| {name} | {work} | {' | '.join(cells)} |", flush=True)


def _write_profiles(contender: Contender, workloads: dict[str, Workload]) -> None:
    profiles = [
        f"{work}\n{contender.call('measure', 'profile', -1000 * i, *sizes)}"
        for i, (work, sizes) in enumerate(workloads.items(), 1)
    ]
    contender.log.with_suffix(".profile").write_text("\n".join(profiles))


def _agrees(kind: type[Engine], name: str, stock: Contender, ours: Contender, args: argparse.Namespace) -> bool:
    try:
        found = differences(stock.receive(), ours.receive())
    except RuntimeError as error:
        print(error, flush=True)
        for contender in (stock, ours):  # the other may still be starting
            _kill(contender.process)
        return False
    mean = statistics.mean(found)
    print(f"{name}: {len(found)} log-probabilities differ by {mean:.3f} on average, and {max(found):.3f} at most.")
    return kind.accepts(mean, stock, ours, args)


def _run_together(kind: type[Engine], names: list[str], args: argparse.Namespace) -> bool:
    """All start at once, and none is timed until all are idle."""
    try:
        pairs = {name: [Contender(kind, name, on_rapt, args) for on_rapt in (False, True)] for name in names}
        passed = [name for name, (stock, ours) in pairs.items() if _agrees(kind, name, stock, ours, args)]
        if args.rounds and passed:
            columns = (f"{phase}, ms: Rapt | {kind.title} |" for phase in ("First token", "Between tokens"))
            print(f"\n| Model | Requests | {' | '.join(columns)} |\n|---|---|{'---:|' * 6}", flush=True)
            for name in passed:
                kind.report(name, pairs[name], args)
        for name in passed if args.profile else ():
            for contender in pairs[name]:
                _write_profiles(contender, kind.workloads(contender, args))
        return passed == names
    finally:
        for process in multiprocessing.active_children():
            _kill(process)


def parser_for(description: str, models: Iterable[str], logs: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"among {', '.join(models)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts; 0 only compares")
    parser.add_argument("--profile", action="store_true", help="write the GPU's time for each kernel beside the logs")
    parser.add_argument("--options", type=json.loads, default={}, help="more keywords of the engine, as JSON")
    parser.add_argument("--stock-options", type=json.loads, default={}, help="the same for its own attention alone")
    parser.add_argument("--together", type=int, default=1, help="models that are loaded at once, each twice")
    parser.add_argument("--logs", type=Path, default=Path(logs), help="the folder for the engines' logs and answers")
    return parser


def parse(parser: argparse.ArgumentParser, models: Iterable[str]) -> argparse.Namespace:
    args = parser.parse_args()
    if unknown := set(args.models) - set(models):
        parser.error(f"there is no model {unknown.pop()!r}")
    if args.together < 1:
        parser.error(f"--together is {args.together}, expected at least 1")
    return args


def run(kind: type[Engine], names: list[str], args: argparse.Namespace) -> None:
    args.logs.mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(names))
    passed = [_run_together(kind, names[i : i + args.together], args) for i in range(0, len(names), args.together)]
    sys.exit(not all(passed))
