"""The `rapt` command."""

import argparse
import importlib
import sys
from pathlib import Path

import rapt
from rapt.cache import FORMATS

_EXTRAS = {"selftest": "bench", "plugin": "bench"}  # they need only torch


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _add_generate(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="each is a request of its own; all run as one batch")
    add("--prompt-file", action="append", default=[], type=Path, metavar="FILE", help="one more prompt, in UTF-8")
    add("--model", metavar="NAME", help="a Hugging Face name or a folder (default: SmolLM2-135M-Instruct)")
    add("--random-weights", nargs="?", const="", metavar="SHAPE",
        help="Qwen3-0.6B (the default), Qwen3-4B, or a config.json; downloads nothing")  # fmt: skip
    add("--prompt-tokens", type=_positive, nargs="+", metavar="N",
        help="random prompts of these lengths (default with --random-weights: 2048)")  # fmt: skip
    add("--max-new-tokens", type=_positive, metavar="N", help="default: 64, or 16 with --random-weights")
    add("--cache", choices=list(FORMATS), default="auto", help="the cache's format (default: the model's type)")
    add("--compare", action="store_true", help="also run stock eager attention, and with --cache a full-size cache")
    add("--raw", action="store_true", help="do not apply the model's chat template")
    add("--device", help="as torch names it (default: the first accelerator, otherwise cpu)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: float32 on the CPU, otherwise bfloat16")
    add("--provider", help="default: the device's own")
    add("--page-size", type=_positive, default=256, metavar="N", help="default: 256")
    add("--prefill-chunk", type=_positive, metavar="N", help="the most tokens in a step of prefill (default: all)")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="SUITE[/SHAPE]",
        help="default: all that this machine can run, and `host`, but not `model`",
    )
    add("--workloads", type=Path, metavar="FILE", help="a TOML file in the form of bench/workloads.toml")
    add("--rounds", type=_positive, default=5, metavar="N", help="turns that each contender gets (default: 5)")
    add("--seed", type=int, default=0, metavar="N", help="draws the shapes of the suites random_* (default: 0)")
    add("--peers", nargs="*", metavar="NAME", help="only these beside Rapt (default: all that are installed)")
    add("--provider", help="default: the device's own")
    add("--batch-invariant", action="store_true", help="also time Rapt with batch_invariant=True")
    add("--json", nargs="?", const="-", metavar="FILE", help="write the results there (default: standard output)")
    add("--chart", type=Path, metavar="FILE", help="draw the results, as .svg or .png")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="rapt", description=rapt.__doc__)
    parser.add_argument("--version", action="version", version=rapt.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    _add_generate(
        commands.add_parser("generate", help="generate text with a Transformers model whose attention is Rapt")
    )
    _add_bench(commands.add_parser("bench", help="time Rapt beside the memory floor and its peers"))
    add = commands.add_parser("info", help="list the devices and the providers").add_argument
    add("--table", action="store_true", help="only what the providers declare, in Markdown")
    add = commands.add_parser(
        "selftest", help="check the providers against `reference`, and print a report"
    ).add_argument
    add("--provider", help="a name or slot (default: every one that runs here)")
    add("--device", help="default: the first of each kind")
    add = commands.add_parser("plugin", help="build and install a vendor's plug-in").add_argument
    add("vendor", metavar="VENDOR", help="ascend, cambricon, metax, nvidia, a folder with a vendor.toml, or infinicore")
    add("--output", type=Path, metavar="FILE", help="write it there, in place of installing it")
    add = commands.add_parser("run", help="run a Python program with Rapt in place of flash-attn").add_argument
    add("arguments", nargs="+", metavar="ARGUMENT", help="a script, -m MODULE or a command on PATH, then its arguments")
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["run"] and argv[1:] not in ([], ["-h"], ["--help"]):
        args = argparse.Namespace(command="run", arguments=argv[1:])  # the options are the program's
    else:
        args = parser.parse_args(argv)
    try:
        importlib.import_module(f"rapt.{args.command}.command").run(args)
    except ModuleNotFoundError as error:
        sys.exit(
            f"rapt {args.command}: {error}; install Rapt with the extra [{_EXTRAS.get(args.command, args.command)}]"
        )
    except (ValueError, NotImplementedError, OSError) as error:
        sys.exit(f"rapt {args.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
