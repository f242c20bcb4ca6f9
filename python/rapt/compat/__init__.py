"""Other libraries' interfaces, on Rapt."""

import sys
from pathlib import Path

# Modules under flash-attn's names. No import finds them until this folder is put on the path.
SHIMS = Path(__file__).parent / "shims"


def install() -> None:
    """Make `flash_attn` and `flash_attn_interface` import Rapt, here and in children started by multiprocessing."""
    for name in ("flash_attn", "flash_attn_interface"):
        origin = getattr(sys.modules.get(name), "__file__", None)
        if name in sys.modules and not (origin and Path(origin).is_relative_to(SHIMS)):
            raise RuntimeError(f"{name} is already imported, from {origin}; call rapt.compat.install() before that")
    sys.path[:] = [str(SHIMS), *(entry for entry in sys.path if entry != str(SHIMS))]
