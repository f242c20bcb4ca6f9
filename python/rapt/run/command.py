"""Becomes a Python interpreter in which flash-attn's imports resolve to Rapt, as they do in its children."""

import argparse
import os
import sys

from rapt.compat import SHIMS


def run(args: argparse.Namespace) -> None:
    path = os.pathsep.join(filter(None, [str(SHIMS), os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, [sys.executable, *args.arguments], os.environ | {"PYTHONPATH": path})
