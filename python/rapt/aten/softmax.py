"""Softmax attention, tile by tile. Sequences with equally many queries share their steps.

A tile's keys are the same for all of a span's KV heads, or in sparse attention [spans, Hk, keys]. There each query is a
span of its own.
"""

import math

import torch
from torch import Tensor

from rapt.aten import write_cache
from rapt.aten.job import TILE_ELEMENTS, Job, groups_of

_QUERIES, _KEYS = 256, 512
_TREE = 64  # queries, at most


def _product(job: Job, a: Tensor, b: Tensor) -> Tensor:
    """A matrix product may choose its order of summation by the number of threads."""
    return (a.unsqueeze(-2) * b.mT.unsqueeze(-3)).sum(-1) if job.needs("batch_invariant") else a @ b


class _Spans:
    """`q_len` queries of each of some rapt_spans. Their fields are [spans, 1], and keys count from k_start.

    A span's queries may be the last `left` of `whole_len`, which is one more field. The last says if it is a tree.
    """

    def __init__(self, job: Job, spans: Tensor, pages: Tensor, q_len: int) -> None:
        self.job, self.q_len, self.pages = job, q_len, pages.to(job.device)
        self.shortest, self.longest = int(spans[:, 5].min()), int(spans[:, 5].max())
        self.block_places = min(job.key_block, int((spans[:, 5] + spans[:, 6]).max()))  # no sequence has more keys
        fields = spans.to(job.device)[..., None].unbind(1)
        self.sequence, self.outer, self.q_start, self.left, self.k_start, self.k_len, self.hidden = fields[:7]
        self.turn, self.whole_len = fields[7:9]
        self.kv_heads = job.arange(0, job.k.shape[2])[:, None]
        self.is_tree, self.right = bool(spans[0, 9]), job.window_right
        if self.is_tree:
            nodes = job.arange(0, _TREE)
            first = self.q_start - (self.whole_len - self.left)
            words = job.tree_mask[self.outer, first + torch.minimum(nodes, self.whole_len - 1)]
            self.depths = ((words[..., None] >> nodes & 1) * (nodes < self.whole_len[..., None])).sum(-1) - 1
        elif job.tree_mask is not None:
            self.right = 0

    def ranks(self, i: Tensor) -> Tensor:
        """[spans, queries]: how far they stand past the first of the sequence's queries, or in a tree past a root."""
        own = self.whole_len - self.left + i
        return self.depths.gather(1, own) if self.is_tree else own

    def by_sequence(self, x: Tensor) -> Tensor:
        """From [B, H] or [B, Hk] to [spans, Hk, group or 1, 1, 1]."""
        return torch.unflatten(x[self.sequence[:, 0]], 1, (self.job.k.shape[2], -1))[..., None, None]

    def queries(self, x: Tensor, i: Tensor, rotates: bool) -> Tensor:
        """[spans, Hk, group, queries, D]."""
        job = self.job
        q = write_cache.take(x, self.outer, self.q_start + i)
        if rotates:
            positions = (self.turn + self.ranks(i) * job.queries_advance).clamp_min(0)
            q = write_cache.narrow(write_cache.rope(job, q, positions), q.dtype)
        return torch.unflatten(q.to(job.wide).transpose(1, 2), 1, (job.k.shape[2], -1))

    def key_tiles(self, first: int, end: int, size: int) -> range:
        """Those that the queries from `first` to `end` may see; in sparse attention, tiles of places."""
        if self.job.key_block:
            return range(0, self.job.key_indices.shape[-1] * self.block_places, size)
        left, right = self.job.window_left, self.right
        if self.is_tree:
            first, right = -1, -1
        begin = 0 if left < 0 else max(first + self.shortest - self.q_len - left, 0)
        if self.job.attention_chunk and self.job.needs("batch_invariant") and not self.is_tree:
            position = first + self.shortest - self.q_len
            begin = max(begin, position - (position + int(self.hidden)) % self.job.attention_chunk)
            left_in_chunk = self.job.attention_chunk - 1 - (position + int(self.hidden)) % self.job.attention_chunk
            right = left_in_chunk if right < 0 else min(right, left_in_chunk)
        return range(
            begin, self.longest if right < 0 else min(end + self.longest - self.q_len + right, self.longest), size
        )

    def keys(self, places: Tensor) -> Tensor:
        """[spans or 1, Hk or 1, keys]; negative where there is none."""
        job = self.job
        if not job.key_block:
            return places[None, None]
        entries = job.key_indices[
            self.outer[..., None], self.q_start[..., None], self.kv_heads, places // self.block_places
        ]
        keys: Tensor = entries.long().clamp_min(-1) * job.key_block + places % self.block_places
        return keys - self.hidden[..., None]

    def visible(self, i: Tensor, j: Tensor) -> tuple[Tensor, Tensor]:
        """[spans, Hk or 1, queries, keys], and how far each key is ahead of each query."""
        job, j, k_len = self.job, j[:, :, None], self.k_len[..., None, None]
        first_own = k_len - self.whole_len[..., None, None]
        q_pos, k_pos, seen = first_own + self.ranks(i)[:, None, :, None], j, (j >= 0) & (j < k_len)
        if self.is_tree:
            bit, bits = j - first_own, job.tree_mask[self.outer, self.q_start + i][:, None, :, None]
            node = bit.clamp(0, _TREE - 1)
            seen = seen & ((bit < 0) | (bits >> node & 1).bool())
            k_pos = torch.where(bit < 0, j, first_own + self.depths.gather(1, node.flatten(1)).view_as(node))
        ahead = k_pos - q_pos
        seen = seen.expand_as(ahead)
        if job.window_left >= 0:
            seen = seen & (ahead >= -job.window_left)
        if self.right >= 0:
            seen = seen & (ahead <= self.right)
        if job.attention_chunk:
            hidden = self.hidden[..., None, None]
            seen = seen & ((q_pos + hidden) // job.attention_chunk == (k_pos + hidden) // job.attention_chunk)
        return seen, ahead

    def position(self, j: Tensor) -> Tensor:
        """In the cache's row. Outside a span its first or last key repeats."""
        return self.k_start[..., None] + torch.minimum(j, self.k_len[..., None] - 1).clamp_min(0)

    def bias(self, i: Tensor, j: Tensor) -> Tensor:
        """[spans, Hk, group, queries, keys]."""
        job = self.job
        heads = job.arange(0, job.q.shape[2]).view(len(self.kv_heads), -1, 1, 1)
        tokens = (self.q_start + i)[:, None, None, :, None]
        bias: Tensor = job.bias[self.outer[..., None, None, None], tokens, heads, self.position(j)[:, :, None, None]]
        return torch.where(bias, 0, -math.inf) if bias.dtype == torch.bool else bias

    def cached(self, j: Tensor) -> tuple[Tensor, Tensor]:
        """K and V as [spans, Hk, keys, D]."""
        job, position = self.job, self.position(j)
        pages = self.pages.gather(1, position.flatten(1) // job.k.shape[1]).view_as(position).long()
        k, v = (write_cache.read(job, is_v, pages, position % job.k.shape[1], self.kv_heads) for is_v in (False, True))
        return k, v

    def scores(self, q: Tensor, keys: Tensor, descale: Tensor | None) -> Tensor:
        """Scaled after the product, whose 16-bit operands then lose nothing to TF32."""
        scale = self.job.scale * math.prod(self.by_sequence(x) for x in (self.job.q_descale, descale) if x is not None)
        scores: Tensor = torch.unflatten(_product(self.job, q.flatten(2, 3), keys.mT), 2, q.shape[2:4]) * scale
        return scores

    def attend(self, first: int, end: int, tile_keys: int) -> None:
        job, i = self.job, self.job.arange(first, end)
        q = self.queries(job.q, i, job.rotary_cos is not None)
        qv = None if job.qv is None else self.queries(job.qv, i, False)
        row_max = q.new_full((*q.shape[:-1], 1), -math.inf)
        if job.sinks is not None:
            row_max[...] = job.sinks.unflatten(0, (q.shape[1], -1))[..., None, None]
        total, o = (row_max != -math.inf).to(job.wide), q.new_zeros(*q.shape[:-1], job.v.shape[-1])
        tiles = self.key_tiles(first, end, tile_keys)
        for key in tiles:
            j = self.keys(job.arange(key, min(key + tile_keys, tiles.stop)))
            (seen, ahead), (k, v) = self.visible(i, j), self.cached(j)
            s = self.scores(q, k, job.k_descale)
            if qv is not None:
                s = s + self.scores(qv, v, job.v_descale)
            if job.softcap:
                s = (s / job.softcap).tanh() * job.softcap
            if job.alibi_slopes is not None:
                s = s - self.by_sequence(job.alibi_slopes).to(job.wide) * ahead.abs()[:, :, None]
            seen = seen[:, :, None]
            if job.bias is not None:
                bias = self.bias(i, j)
                s, seen = s + bias, seen & (bias != -math.inf)
            s = s.masked_fill(~seen, -math.inf)
            if self.is_tree or job.key_block or job.bias is not None:  # a weight of 0 does not hide a NaN
                v = v.masked_fill(~seen.flatten(2, 3).any(2)[..., None], 0)
            last_max, row_max = row_max, torch.maximum(row_max, s.amax(-1, keepdim=True))
            base = row_max.masked_fill(row_max == -math.inf, 0)
            shrink, weights = (last_max - base).exp(), (s - base).exp()
            total = total * shrink + weights.sum(-1, keepdim=True)
            o = o * shrink + _product(job, weights.flatten(2, 3), v).unflatten(2, q.shape[2:4])
        if job.v_descale is not None:
            o = o * self.by_sequence(job.v_descale)
        o = (o / total).masked_fill(total == 0, 0)
        job.out[self.outer, self.q_start + i] = o.flatten(1, 2).transpose(1, 2).to(job.out.dtype)
        if job.lse is not None:
            job.lse[self.outer, self.q_start + i] = (
                (row_max + total.log()).flatten(1, 2)[..., 0].transpose(1, 2).float()
            )


def _by_query(spans: Tensor) -> Tensor:
    """A row for each query, whose `q_len` counts the queries from it on."""
    lengths = spans[:, 3]
    before = torch.arange(int(lengths.sum()), device="cpu") - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    spans = spans.repeat_interleave(lengths, 0)
    spans[:, 2] += before
    spans[:, 3] -= before
    return spans


def run(job: Job) -> None:
    write_cache.run(job)
    if not job.covered:
        job.out.zero_()
        if job.lse is not None:
            job.lse[...] = -math.inf if job.sinks is None else job.sinks
    spans, pages = job.array("spans", job.span_count, 8), job.array("pages", job.span_count, job.columns, torch.int32)
    invariant = job.needs("batch_invariant")
    queries, keys = 1 if invariant else _QUERIES, _KEYS  # alone, a query has tiles that depend on nothing else
    is_tree = job.array("span_is_tree", len(spans), 1, torch.int32) if job.span_is_tree else spans[:, :1] * 0
    spans = torch.cat([spans, spans[:, 3:4], is_tree, torch.arange(len(spans), device="cpu")[:, None]], 1)
    spans = _by_query(spans) if job.key_block else spans
    for kind, group in groups_of(2 * (spans[:, 3].clamp_max(1) if job.key_block else spans[:, 3]) + spans[:, 9]):
        q_len = kind // 2
        group = group[spans[group, 5].argsort(stable=True)]
        per_key = max(job.q.shape[2] * min(q_len, queries), job.k.shape[2] * job.k.shape[3])
        tile_keys = keys if job.key_block else min(keys, int(spans[group[-1], 5]))
        for some in group.split(1 if invariant else max(TILE_ELEMENTS // (per_key * tile_keys), 1)):
            batch = _Spans(job, spans[some, :-1], pages[spans[some, -1]], q_len)
            for first in range(0, q_len, queries):
                batch.attend(first, min(first + queries, q_len), keys)
