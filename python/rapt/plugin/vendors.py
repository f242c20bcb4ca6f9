"""A vendor's folder, and what its vendor.toml declares."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rapt._native import LIB
from rapt.support import ProviderInfo

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROVIDERS = Path(str(LIB)) / "providers"


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return dict(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None


@dataclass(frozen=True)
class Vendor:
    folder: Path
    info: ProviderInfo
    is_default: bool
    build: dict[str, Any]
    library: dict[str, Any] | None


def _read(folder: Path) -> Vendor:
    table = read_toml(folder / "vendor.toml")
    try:
        info = ProviderInfo(
            folder.name, table["device"], table["slot"], tuple(table["dtypes"]), table["max_head_size"],
            tuple(table["features"]), table["tested_on"], f"it is not built; run `rapt plugin {folder.name}`",
        )  # fmt: skip
        return Vendor(folder, info, table["is_default"], table["build"], table.get("library"))
    except KeyError as error:
        raise ValueError(f"{folder / 'vendor.toml'} lacks the key {error}") from None


def bundled() -> list[Vendor]:
    return [_read(path.parent) for path in sorted(PROVIDERS.glob("*/vendor.toml"))]


def find(name: str) -> Vendor:
    """A bundled vendor, or a folder of the user's."""
    for folder in (PROVIDERS / name, Path(name)):
        if (folder / "vendor.toml").is_file():
            return _read(folder.resolve())
    names = ", ".join(vendor.info.name for vendor in bundled())
    raise ValueError(f"the vendor is {name!r}, expected {names}, or a folder with a vendor.toml")
