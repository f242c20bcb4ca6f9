"""Becomes a program in which flash-attn's imports resolve to Rapt, as they do in its children."""

import argparse
import os
import shutil
import sys

from rapt.compat import SHIMS


def run(args: argparse.Namespace) -> None:
    first = args.arguments[0]
    is_for_python = first.startswith("-") or os.path.isfile(first) or os.path.isfile(f"{first}/__main__.py")
    command = None if is_for_python else shutil.which(first)
    if not (is_for_python or command):
        raise ValueError(f"{first} is neither a file nor a command on PATH")
    argv = [command, *args.arguments[1:]] if command else [sys.executable, *args.arguments]
    path = os.pathsep.join(filter(None, [str(SHIMS), os.environ.get("PYTHONPATH")]))
    os.execve(argv[0], argv, os.environ | {"PYTHONPATH": path})
