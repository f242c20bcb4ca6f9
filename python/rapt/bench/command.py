"""Chooses the workloads, lets the contenders take turns on each, and reports."""

import argparse
import dataclasses
import functools
import json
import statistics
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import rapt
from rapt._native import LIB
from rapt.bench import blocks, compressed, delta, layer, lightning, report, select, softmax, timing, workloads
from rapt.bench.floors import FLOORS
from rapt.bench.workloads import AnyWorkload, DeltaWorkload, LayerWorkload, LightningWorkload, SelectWorkload, Workload

MAX_COPIES = 64
INPUTS_SHARE = 1 / 8  # of the GPU's memory; each contender adds its own layout
PEERS = (
    *FLOORS, "torch", "vllm", "ggml", "cudnn", "fa2", "fa3", "fa3_unpaged", "fa4", "flashmla", "fla", "flashkda",
    "sdpa", "eager", "deepgemm", "vllm_chain", "vllm_replay", "flashinfer",
)  # fmt: skip
ALIASES = {"flash_attn": "fa2"}
RECORDED_DRIFT = 0.03


def _is_special(name: str) -> bool:
    """A suite that is not in the file of workloads."""
    return name == "host" or name.partition("/")[0] == "model"


def _choose(available: list[AnyWorkload], names: list[str]) -> list[AnyWorkload]:
    def is_named(w: AnyWorkload, name: str) -> bool:
        return name in (w.suite, f"{w.suite}/{w.name}", f"{w.suite}/{w.name}".partition(":")[0])

    if not names:
        return [w for w in available if w.device == "cpu" or torch.cuda.is_available()]
    for name in names:
        if not _is_special(name) and not any(is_named(w, name) for w in available):
            suites = ", ".join(dict.fromkeys(w.suite for w in available))
            raise ValueError(f"there is no workload {name!r}; the suites are {suites}, host and model")
    chosen = [w for w in available if any(is_named(w, name) for name in names)]
    if not torch.cuda.is_available() and (any(map(_is_special, names)) or any(w.device == "cuda" for w in chosen)):
        raise ValueError("torch finds no GPU, and only suites whose names start with cpu_ run without one")
    return chosen


def _recorded(w: AnyWorkload, measured: dict[str, float]) -> dict[str, float]:
    """Peers that did not run, for a built-in shape on the GPU that the times come from, if the floor agrees."""
    document = json.loads((LIB / "recorded-h100.json").read_text())
    times = document.get(f"{w.suite}/{w.name}")
    if not times or torch.cuda.get_device_name() != document["gpu"] or w not in workloads.load(None):
        return {}
    agrees = abs(measured.get("floor", 0) / times["floor"] - 1) <= RECORDED_DRIFT
    return {name: us for name, us in times.items() if agrees and name not in measured}


def operator_of(w: AnyWorkload) -> Any:
    recurrent = {LightningWorkload: lightning, DeltaWorkload: delta, LayerWorkload: layer}
    choosing = {SelectWorkload: select, workloads.BlocksWorkload: blocks, workloads.CompressedWorkload: compressed}
    return {Workload: softmax, **choosing, **recurrent}[type(w)]


def _copies(w: AnyWorkload) -> list[Any]:
    """Enough to keep L2 cold, if they fit: sparse attention reads little of a large cache."""
    make = functools.partial(operator_of(w).Inputs, w)
    if w.device == "cpu":
        return [make(0)]
    before, first = torch.cuda.memory_allocated(), make(0)
    room = INPUTS_SHARE * torch.cuda.mem_get_info()[1] / max(torch.cuda.memory_allocated() - before, 1)
    return [first, *map(make, range(1, min(-(-timing.COLD_BYTES // w.bytes_moved), MAX_COPIES, int(room))))]


def _measure(w: AnyWorkload, args: argparse.Namespace) -> report.Result:
    operator = operator_of(w)
    entrants = {"rapt": functools.partial(operator.rapt_call, provider=args.provider)}
    for name, peer in operator.installed_peers(w.device).items():
        can_run = (
            name in FLOORS or not isinstance(w, Workload) or not (w.has_extras or w.norms != (name == "vllm_chain"))
        )
        if can_run and (args.peers is None or name.removesuffix("_planned") in args.peers):
            entrants[name] = peer
    if args.batch_invariant and operator in (softmax, layer):
        entrants["invariant"] = functools.partial(operator.rapt_call, provider=args.provider, invariant=True)
    if getattr(w, "steps", 1) > 1 and not getattr(w, "drafts", 0):
        entrants["no_recent"] = functools.partial(layer.rapt_call, provider=args.provider, has_recent=False)
    if operator is softmax and getattr(w, "groups", None):
        entrants["unshared"] = functools.partial(softmax.rapt_call, provider=args.provider, shares=False)
    if getattr(w, "norms", False):
        entrants["attention"] = functools.partial(softmax.attention_alone, provider=args.provider)
    if w.device == "cuda" and ((isinstance(w, SelectWorkload) and w.fp8) or getattr(w, "rows", False)):
        entrants["fast_accum"] = functools.partial(operator.rapt_call, provider=args.provider, fast_accum=True)
    copies = _copies(w)
    clocks = {}
    for name, prepare in entrants.items():
        calls = [call for call in map(prepare, copies) if call]
        if not calls:
            continue
        if name not in FLOORS:
            copies[0].check(name, calls[0]())
        clocks[name] = (timing.cpu_clock if w.device == "cpu" else timing.graph_clock)(calls * getattr(w, "steps", 1))
    rounds = [{name: clock() for name, clock in clocks.items()} for _ in range(args.rounds)]
    rapt.check()
    times = {name: statistics.median(r[name] for r in rounds) for name in clocks}
    noise = {name: statistics.pstdev(r[name] for r in rounds) / times[name] for name in clocks}
    return report.Result(w.suite, w.name, w.dtype, w.bytes_moved, w.flops, times, _recorded(w, times), noise)


def run(args: argparse.Namespace) -> None:
    args.peers = args.peers and [ALIASES.get(peer, peer) for peer in args.peers]
    for peer in args.peers or ():
        if peer not in PEERS:
            raise ValueError(f"there is no peer {peer!r}; the peers are {', '.join(PEERS)}")
    for path in (args.chart, args.json and Path(args.json)):
        if path and not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")
    if args.chart and args.chart.suffix not in (".svg", ".png"):
        raise ValueError(f"--chart is {args.chart}, expected a name that ends in .svg or .png")
    chosen = _choose(workloads.load(args.workloads, args.seed), args.names)
    wants_host = "host" in args.names or (not args.names and not args.workloads and torch.cuda.is_available())
    model_names = [name for name in args.names if _is_special(name) and name != "host"]
    if not chosen and not wants_host and not model_names:
        raise ValueError("no workload runs on this machine; without a GPU, a suite's name must start with cpu_")

    model_results, model_table = [], ""
    if model_names:
        from rapt.bench import model  # needs Transformers

        model_results = list(model.run(model_names, args.peers, args.rounds, args.provider))
        model_table = report.markdown(model.cells(model_results))
    results = []
    with tqdm(chosen, unit="shape", leave=False, disable=None) as progress:
        for w in progress:
            progress.set_description(f"{w.suite}/{w.name}")
            results.append(_measure(w, args))
            if w.device == "cuda":  # the graphs' pools
                torch.cuda.empty_cache()
    on_gpu = wants_host or model_names or any(w.device == "cuda" for w in chosen)
    machine = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    document: dict[str, Any] = {
        "rapt": rapt.__version__,
        "torch": torch.__version__,
        "machine": machine,
        "threads": torch.get_num_threads(),
        "results": [dataclasses.asdict(r) for r in results],
    }
    if model_results:
        document["model"] = [dataclasses.asdict(r) for r in model_results]
    if wants_host:
        document["host_microseconds"] = timing.host_microseconds(args.provider)

    if args.json == "-":
        print(json.dumps(document, indent=1))
    else:
        title = f"Rapt {rapt.__version__}, torch {torch.__version__}, {machine}"
        print(*filter(None, [title, report.table(results), model_table]), sep="\n\n")
        for name, us in document.get("host_microseconds", {}).items():
            print(f"host time of a decode call, {name}: {us:.1f} us")
        if args.json:
            Path(args.json).write_text(json.dumps(document, indent=1))
    if args.chart and results:
        report.chart(results, args.chart, machine)
