"""Builds the adapter through which InfiniCore's operators run on Rapt."""

import os
from pathlib import Path

from rapt.plugin import build
from rapt.plugin.vendors import PROVIDERS


def build_adapter(output: Path | None) -> Path:
    root, own = Path(os.environ.get("INFINI_ROOT") or Path.home() / ".infini").resolve(), PROVIDERS.parent
    if not (root / "include/infinicore/tensor.hpp").is_file():
        raise ValueError(f"InfiniCore's C++ library is not installed in {root}; set INFINI_ROOT to where it is")
    output = (output or own / "librapt_infinicore.so").resolve()
    build.compile_library(
        sorted((PROVIDERS / "infinicore").glob("*.cpp")),
        [f"-I{own / 'include'}", f"-isystem{root / 'include'}"],
        build.link_flags([str(own), str(root / "lib")], ["rapt", "infinicore_cpp_api"]),
        output,
    )
    return output
