"""Whether a later vLLM still has the interfaces that the plug-in was checked against. It only reads vLLM's source.

interfaces.txt lists those whose change would not fail at an import: metadata, and what the plug-in overrides or wraps.
A row has a module, a name in it, what counts, and a checksum of that. To print it anew for the installed vLLM:

    python -m rapt.integrations.vllm.interfaces
"""

import ast
import functools
import importlib.util
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_TABLE = Path(__file__).with_suffix(".txt")


def _parse(root: Path, module: str) -> ast.Module | None:
    path = root.joinpath(*module.split(".")).with_suffix(".py")
    return ast.parse(path.read_bytes()) if path.exists() else None


def _find(node: Any, name: str) -> Any:
    for part in name.split("."):
        node = next((x for x in getattr(node, "body", ()) if getattr(x, "name", None) == part), None)
    return node


def _words(node: Any, counts: str) -> list[str]:
    """`fields` of a class; `parameters` of a function; or with `uses`, also the attributes of its object."""
    if counts == "fields":
        return [ast.unparse(x.target) for x in node.body if isinstance(x, ast.AnnAssign)]
    parameters = [x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)]
    used = {x.attr for x in ast.walk(node) if isinstance(x, ast.Attribute) and getattr(x.value, "id", "") == "self"}
    return parameters + sorted(used) * (counts == "uses")


def rows(root: Path, table: Path = _TABLE) -> Iterator[tuple[str, str]]:
    """Each as it is listed, and as it is in the package at `root`."""
    parse = functools.cache(_parse)
    for row in table.read_text().splitlines():
        module, name, counts, _ = row.split()
        node = _find(parse(root, module), name)
        checksum = f"{zlib.crc32(' '.join(_words(node, counts)).encode()):08x}" if node else "missing"
        yield row, f"{module} {name} {counts} {checksum}"


def moved(root: Path, table: Path = _TABLE) -> list[str]:
    return [".".join(["vllm", *listed.split()[:2]]) for listed, found in rows(root, table) if listed != found]


if __name__ == "__main__":
    spec: Any = importlib.util.find_spec("vllm")
    print(*(found for _, found in rows(Path(spec.origin).parent)), sep="\n")
