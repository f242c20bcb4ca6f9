"""Finds a vendor's flash-attn library, and reads from its dynamic symbols which form of each function it has."""

import importlib.util
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rapt.plugin.vendors import PROVIDERS, read_toml


@dataclass(frozen=True)
class Function:
    form: str
    symbol: str
    parameters: dict[str, str]  # from name to type


@dataclass(frozen=True)
class Library:
    path: Path
    functions: dict[str, Function]


def _locate(module: str, variable: str) -> Path:
    if given := os.environ.get(variable):
        if not Path(given).is_file():
            raise ValueError(f"{variable} is {given!r}, which is no file; set it to the vendor's {module}*.so")
        return Path(given).absolute()
    spec = importlib.util.find_spec(module)
    if not spec or not spec.origin:
        raise ValueError(
            f"Python finds no {module}*.so; install the vendor's flash-attn, or set {variable} to that file"
        )
    return Path(spec.origin).absolute()


def _symbols(path: Path) -> dict[str, str]:
    """The functions that the file exports, from their signatures to their symbols."""

    def names(*options: str) -> list[str]:
        run = subprocess.run(["nm", "-D", "-p", "--defined-only", *options, path], capture_output=True, text=True)
        if run.returncode:
            raise ValueError(
                f"{path} is no shared library ({run.stderr.strip()}); give the vendor's flash-attn library"
            )
        return [line.split(maxsplit=2)[-1].partition("@")[0] for line in run.stdout.splitlines()]

    return dict(zip(names("-C"), names(), strict=True))


def _match(name: str, forms: dict[str, str], path: Path, symbols: dict[str, str], variable: str) -> Function:
    types = read_toml(PROVIDERS / "flash/parameters.toml")
    accepted = {}
    for form, words in forms.items():
        qualified, *parameters = words.split()
        accepted[f"{qualified}({', '.join(types[p] for p in parameters)})"] = form, {p: types[p] for p in parameters}
    found = [s for s in symbols if s.partition("(")[0].rpartition("::")[2] == name]
    if len(found) == 1 and found[0] in accepted:
        form, chosen = accepted[found[0]]
        return Function(form, symbols[found[0]], chosen)
    trouble = f"no {name}" if not found else f"an unknown {name}" if len(found) == 1 else f"an ambiguous {name}"
    raise ValueError(
        "\n".join(
            [
                f"{path} exports {trouble}.",
                "Found:",
                *(f"  {signature}" for signature in found or ["nothing of that name"]),
                "Accepted, exactly one of:",
                *(f"  {form}: {signature}" for signature, (form, _) in accepted.items()),
                f"Install a version with an accepted form, or set {variable} to one. To teach Rapt another form, "
                "add it to a copy of the vendor's folder and build that.",
            ]
        )
    )


def resolve(library: dict[str, Any]) -> Library:
    """`library` is that table of a vendor.toml."""
    path = _locate(library["module"], library["variable"])
    symbols = _symbols(path)
    return Library(
        path,
        {name: _match(name, forms, path, symbols, library["variable"]) for name, forms in library["forms"].items()},
    )
