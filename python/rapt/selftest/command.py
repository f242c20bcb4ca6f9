"""Prints a report in Markdown, and exits with 1 if anything failed."""

import argparse
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.info import machine
from rapt.selftest.checks import Check, checks

TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 2e-5}  # relative, by the norm of each row


def _results(check: Check, device: str, provider: str) -> list[Tensor]:
    call = {name: x.to(device, copy=True) if isinstance(x, Tensor) else x for name, x in check.arguments.items()}
    returned: Any = check.function(**call, provider=provider)
    rapt.check()
    returned = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    return [x.cpu().double() for x in (*returned, *(call[name] for name in check.written))]


def _error(got: Tensor, wanted: Tensor) -> float:
    """Of the worst row. Infinite unless NaN and infinities are in the same places."""
    odd = ~wanted.isfinite()
    if not torch.equal(got[odd].nan_to_num(7), wanted[odd].nan_to_num(7)) or not got[~odd].isfinite().all():
        return torch.inf
    got, wanted = got.masked_fill(odd, 0), wanted.masked_fill(odd, 0)
    norms = wanted.norm(dim=-1)
    return float(((got - wanted).norm(dim=-1) / (norms + norms.mean())).nan_to_num(0, torch.inf).max())


def _verdict(check: Check, dtype: torch.dtype, device: str, provider: str) -> tuple[str, str]:
    try:
        got = _results(check, device, provider)
    except NotImplementedError as error:
        refused = "refuses this call: " in str(error)
        return (
            ("refused", str(error).partition("call: ")[2].partition(". Providers")[0])
            if refused
            else ("FAILED", str(error))
        )
    except Exception as error:  # whatever a vendor's library raises belongs in the report
        if check.fault and isinstance(error, ValueError) and str(error).startswith(check.fault):
            return "passed", ""
        return "FAILED", f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    if check.fault:
        return "FAILED", "the bad value was not reported"
    worst = max(map(_error, got, _results(check, "cpu", "reference")))
    return (
        ("passed", "") if worst <= TOLERANCE[dtype] else ("FAILED", f"error {worst:.1e}, limit {TOLERANCE[dtype]:.0e}")
    )


def _test(provider: str, device: str) -> bool:
    found: dict[str, dict[str, list[str]]] = {kind: defaultdict(list) for kind in ("passed", "refused", "FAILED")}
    for dtype in TOLERANCE:
        for check in checks(dtype):
            kind, detail = _verdict(check, dtype, device, provider)
            found[kind][detail].append(f"{check.name} in {str(dtype).removeprefix('torch.')}")
    counts = {kind: sum(map(len, details.values())) for kind, details in found.items()}
    print(f"\n## {provider} on {device}\n\n" + ", ".join(f"{n} {kind.lower()}" for kind, n in counts.items()) + "\n")
    for detail, names in found["refused"].items():
        print(f"- refused {len(names)}: {detail}")
    for detail, names in found["FAILED"].items():
        print(f"- FAILED ({detail}): {'; '.join(names)}")
    sys.stdout.flush()
    return counts["passed"] > 0 and not counts["FAILED"]


def _pairs(
    args: argparse.Namespace, devices: dict[str, str], providers: list[rapt.ProviderInfo]
) -> list[tuple[str, str]]:
    """Without --device, the first of each kind."""
    chosen = [
        d
        for d in devices
        if d in (args.device, f"{args.device}:0") or (not args.device and d.partition(":")[2] in ("", "0"))
    ]
    if not chosen:
        raise ValueError(f"--device is {args.device!r}, expected one of {', '.join(devices)}")
    names = [args.provider] if args.provider else [p.name for p in providers if not p.absent and p.name != "reference"]
    answers = {(name, d): rapt.supports(d, "float16", 128, provider=name) for name in names for d in chosen}
    pairs = [pair for pair, answer in answers.items() if answer]
    if not pairs:
        absent = [p.absent for p in providers if p.name == args.provider and p.absent]
        raise ValueError(
            f"{args.provider} cannot run here: {absent[0] if absent else list(answers.values())[-1].reason}"
        )
    return pairs


def run(args: argparse.Namespace) -> None:
    devices, providers = machine.devices(), machine.providers()
    pairs = _pairs(args, devices, providers)
    print(f"# Rapt self-test\n\n- {machine.versions()}")
    for device, description in devices.items():
        print(f"- {device}: {description}")
    for p in providers:
        if p.absent and not args.provider:
            print(f"- {p.name} is absent: {p.absent}")
    if not all([_test(*pair) for pair in pairs]):
        sys.exit(1)
