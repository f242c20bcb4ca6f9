"""Prints the devices and the providers, or the support table of the manual."""

import argparse
import textwrap

import rapt
from rapt import _abi
from rapt.info import machine


def table(providers: list[rapt.ProviderInfo]) -> str:
    rows = [
        ["", *(f"`{p.name}`" for p in providers)],
        ["---"] * (len(providers) + 1),
        ["device", *(p.device for p in providers)],
        ["slot", *(str(p.slot) for p in providers)],
        ["largest head size", *(str(p.max_head_size) for p in providers)],
        *(
            [f"`{name}`", *("yes" if name in (*p.dtypes, *p.features) else "" for p in providers)]
            for name in ("float16", "bfloat16", "float32", *_abi.FEATURES)
        ),
    ]
    tested = [["Provider", "Has run on"], ["---"] * 2, *([f"`{p.name}`", p.tested_on] for p in providers)]
    return "\n\n".join("\n".join(f"| {' | '.join(row)} |" for row in part) for part in (rows, tested))


def _describe(p: rapt.ProviderInfo) -> str:
    lines = [f"absent: {p.absent}"] if p.absent else []
    if p.device:
        lines += [
            f"types: {', '.join(p.dtypes)}; head sizes up to {p.max_head_size}",
            f"features: {', '.join(p.features)}",
            f"has run on: {p.tested_on}",
        ]
    title = f"  {p.name}" + (f" (device {p.device}, slot {p.slot})" if p.device else "")
    wrapper = textwrap.TextWrapper(110, "    ", "      ", break_long_words=False, break_on_hyphens=False)
    return "\n".join([title, *map(wrapper.fill, lines)])


def run(args: argparse.Namespace) -> None:
    providers = machine.providers()
    if args.table:
        print(table([p for p in providers if p.device]))
        return
    print(f"{machine.versions()}\n\nDevices")
    for device, description in machine.devices().items():
        default = rapt.supports(device, "float16", 128)
        print(
            f"  {device}: {description}; "
            + (f"default: {default.plan.provider}" if default.plan else str(default.reason))
        )
    print("\nProviders", *map(_describe, providers), sep="\n")
