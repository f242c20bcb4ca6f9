"""Other libraries' interfaces, on Rapt."""

import sys
from pathlib import Path

# Modules under the names of flash-attn and of SGLang's copies of it. No import finds them until this is on the path.
SHIMS = Path(__file__).parent / "shims"


def install() -> None:
    """Make flash-attn's modules import Rapt, here and in children started by multiprocessing."""
    for name in ("flash_attn", "flash_attn_interface", "flash_attn_3", "sgl_fa3", "sgl_kernel"):
        origin = getattr(sys.modules.get(name), "__file__", None)
        is_ours = getattr(getattr(sys.modules.get(name), "flash_attn", None), "__name__", "") == f"{__name__}.sglang"
        if name in sys.modules and not is_ours and not (origin and Path(origin).is_relative_to(SHIMS)):
            raise RuntimeError(f"{name} is already imported, from {origin}; call rapt.compat.install() before that")
    sys.path[:] = [str(SHIMS), *(entry for entry in sys.path if entry != str(SHIMS))]
