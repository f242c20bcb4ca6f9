"""When an engine with a prefix cache passes `shared_prefix`."""

from torch import Tensor

_LEAST_BATCH = 32  # on a GPU, where the search costs a smaller one a good part of its time


def pays_to_share(lengths: Tensor) -> bool:
    """A captured graph cannot change its mind, so only the number of requests decides."""
    return lengths.is_cpu or len(lengths) >= _LEAST_BATCH
