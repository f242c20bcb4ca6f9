"""SGLang's pool of keys and values, in a small format."""

from typing import Any

from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, unwrap_write_loc
from torch import Tensor

import rapt
from rapt.integrations.sglang.rows import Rows


class SmallPool(MHATokenToKVPool):
    """To SGLang it has one head of bytes."""

    format: str  # of a subclass, since SGLang makes the pool

    def __init__(self, *sizes: Any, head_num: int, head_dim: int, v_head_dim: int | None = None, **others: Any) -> None:
        self.rows = Rows(self.format, head_num, head_dim, v_head_dim or head_dim)
        keys, values = self.rows.widths()
        super().__init__(*sizes, head_num=1, head_dim=keys, v_head_dim=values, kv_cache_layout="nhd", **others)

    def set_kv_buffer(
        self, layer: Any, loc_info: Any, cache_k: Tensor, cache_v: Tensor, k_scale: Any = None, v_scale: Any = None,
        layer_id_override: int | None = None, dcp_kv_mask: None = None,
    ) -> None:  # fmt: skip
        """Each token finds its own scales, so a checkpoint's are not needed."""
        index = (layer.layer_id if layer_id_override is None else layer_id_override) - self.start_layer
        planes = self.rows.planes(self.k_buffer[index], self.v_buffer[index])
        k, v = (x.reshape(len(x), self.rows.heads, -1) for x in (cache_k, cache_v))
        rapt.write_cache(k=k, v=v, slots=unwrap_write_loc(loc_info)[0], **{name: x[None] for name, x in planes.items()})
