"""Compiles a vendor's folder against what is installed."""

import importlib.util
import json
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template

from rapt import _abi
from rapt.plugin.resolver import Library
from rapt.plugin.vendors import PROVIDERS, Vendor


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if not spec or not spec.submodule_search_locations:
        raise ValueError(f"this plug-in is built against the package {name}, which is not installed")
    return Path(spec.submodule_search_locations[0])


def _quoted(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)


def declaration(vendor: Vendor, library: Library | None) -> str:
    """The header that providers/common/plugin.cpp and providers/flash/library.cpp include."""
    info, dtypes = vendor.info, {name: 1 << number for number, name in _abi.DTYPES.items()}
    features = set(info.features) - (library.lacking if library else set())
    try:
        fields = (
            _abi.DEVICES[info.device], info.slot, int(vendor.is_default),
            sum(dtypes[name] for name in set(info.dtypes)), info.max_head_size,
            sum(_abi.FEATURES[name] for name in features), _quoted(info.tested_on),
        )  # fmt: skip
    except KeyError as error:
        raise ValueError(f"{vendor.folder / 'vendor.toml'} has {error}, which is no device, type or feature") from None
    macros = {"PLUGIN_NAME": _quoted(info.name), "PLUGIN_DECLARATION": ", ".join(map(str, fields))}
    if library:
        macros["LIBRARY"] = _quoted(library.path)
        macros["C10_BYTES"] = str((_package("torch") / "lib/libc10.so").stat().st_size)
        for name, function in library.functions.items():
            macros[f"{name.upper()}_SYMBOL"] = _quoted(function.symbol)
            macros[f"{name.upper()}_PARAMETERS"] = ", ".join(parameter.type for parameter in function.parameters)
            macros[f"{name.upper()}_ARGUMENTS"] = ", ".join(parameter.value for parameter in function.parameters)
        macros["VARLEN_TAKES_BLOCK_TABLE"] = str(int(library.functions["mha_varlen_fwd"].takes("block_table")))
    return "".join(f"#define RAPT_{name} {value}\n" for name, value in macros.items())


def link_flags(folders: list[str], libraries: list[str]) -> list[str]:
    return [*(x for f in folders for x in (f"-L{f}", "-Xlinker", f"-rpath={f}")), *(f"-l{name}" for name in libraries)]


def _flags(vendor: Vendor) -> tuple[list[str], list[str]]:
    """For the compiler and for the linker."""
    build = vendor.build
    places = {name: os.environ.get(name) or default for name, default in build.get("environment", {}).items()}
    for name, place in places.items():
        if not Path(place).is_dir():
            raise ValueError(f"there is no folder {place}; set {name} to where the vendor's toolkit is installed")
    places |= {name: _package(name) for name in build.get("packages", [])}
    includes, folders = (
        [Template(x).substitute(places) for x in build.get(key, [])] for key in ("includes", "folders")
    )
    flags, libraries = list(build.get("flags", [])), list(build.get("libraries", []))
    if alternatives := build.get("alternatives"):
        present = (names for names in alternatives if any(Path(f, f"lib{names[0]}.so").exists() for f in folders))
        libraries += next(present, alternatives[-1])
    if build.get("torch"):
        root = _package("torch")
        import torch

        flags += ["-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
        includes.append(str(root / "include"))
        folders.append(str(root / "lib"))
        libraries += ["torch_cpu", "c10", "dl"]
    own = (vendor.folder, PROVIDERS, PROVIDERS.parent / "include")
    return (
        [*(f"-I{folder}" for folder in own), *(f"-isystem{folder}" for folder in includes), *flags],
        link_flags(folders, libraries),
    )


def _run(*arguments: object) -> None:
    command = [*shlex.split(os.environ.get("CXX", "c++")), *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if run.returncode:
        raise ValueError(f"this command failed:\n{shlex.join(command)}\n{run.stderr}")


def compile_library(
    sources: list[Path], compiling: list[str], linking: list[str], output: Path, header: str = ""
) -> None:
    """CXX, CXXFLAGS and LDFLAGS apply. A library that is there stays whole until the new one is."""
    user_compiling, user_linking = (shlex.split(os.environ.get(name, "")) for name in ("CXXFLAGS", "LDFLAGS"))
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as folder, ThreadPoolExecutor(2) as pool:
        Path(folder, "declaration.h").write_text(header, encoding="utf-8")
        common = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", f"-I{folder}", *user_compiling, *compiling]
        objects = [Path(folder, f"{i}.o") for i in range(len(sources))]
        list(pool.map(lambda source, to: _run(*common, "-c", source, "-o", to), sources, objects))
        _run("-shared", "-Wl,--no-undefined", *objects, "-o", Path(folder, "linked"), *user_linking, *linking)
        Path(folder, "linked").replace(output)


def build(vendor: Vendor, library: Library | None, output: Path) -> None:
    header, (compiling, linking) = declaration(vendor, library), _flags(vendor)
    sources = [
        next((path for path in (vendor.folder / name, vendor.folder.parent / name) if path.exists()), PROVIDERS / name)
        for name in ("common/plugin.cpp", *vendor.build["sources"])
    ]
    compile_library(sources, compiling, linking, output, header)
