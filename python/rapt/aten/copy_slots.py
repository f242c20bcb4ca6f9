"""Copying between slots."""

from rapt.aten.job import Job
from rapt.aten.write_cache import indexable


def run(job: Job) -> None:
    if not job.pair_count:
        return
    slots = job.array("slot_pairs", job.pair_count, 2).to(job.device)
    sources, destinations = ((x // job.k.shape[1], x % job.k.shape[1]) for x in slots.unbind(1))
    caches = indexable(job.k), indexable(job.v)
    for cache, rows in zip(caches, [cache[sources] for cache in caches], strict=True):  # V may lie in K
        cache[destinations] = rows
