"""Resolves the vendor's library, builds the plug-in, and tries to load it."""

import argparse
import subprocess
import sys

from rapt.plugin import build, infinicore, resolver, vendors

# In a new process, where no earlier build of the plug-in is loaded.
_LOAD = """
import sys, rapt
if sys.argv[2]:
    import torch
try:
    rapt.load_plugin(sys.argv[1])
except (RuntimeError, ValueError) as error:
    sys.exit(str(error))
"""


def run(args: argparse.Namespace) -> None:
    if args.vendor == "infinicore":
        print(f"built {infinicore.build_adapter(args.output)}; name it in LD_PRELOAD to use it")
        return
    vendor = vendors.find(args.vendor)
    library = resolver.resolve(vendor.library) if vendor.library else None
    if library:
        print(f"library: {library.path}")
        for name, function in library.functions.items():
            print(f"{name}: the form {function.form!r}", flush=True)
        if lacking := sorted(library.lacking.intersection(vendor.info.features)):
            print(f"calls with {' or '.join(lacking)} will be refused: this library has no such parameter", flush=True)
    output = args.output or vendors.PROVIDERS.parent / "plugins" / f"{vendor.info.name}.so"
    build.build(vendor, library, output)
    uses_torch = "torch" if vendor.build.get("torch") else ""
    trial = subprocess.run([sys.executable, "-c", _LOAD, output, uses_torch], capture_output=True, text=True)
    if trial.returncode:
        raise ValueError(f"{output} is built, but does not load: {trial.stderr.strip()}")
    print(f"built {output}" + ("; list it in RAPT_PLUGINS to use it" if args.output else ""))
    print(f"check it on this machine with `rapt selftest --provider {vendor.info.name}`")
