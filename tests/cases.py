"""Lays a described batch out in memory as awkwardly as the contract allows, runs it, and checks everything."""

import itertools
import math
from dataclasses import dataclass, replace

import hard_values
import oracle
import rapt
import torch
from small_formats import FORMATS, FP4, NORM_ERRORS, block_of

CANARY = 7.0
NORM_EPS = 0.01
FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Sequence:
    q_len: int
    stored: int  # keys held before the append, left padding included; negative marks a padding row
    new: int = 0
    leftpad: int = 0
    source: int = 0  # the sequence whose whole pages it has for its first `shared` keys
    shared: int = 0


@dataclass(frozen=True)
class Case:
    entry: str  # kvcache, ragged (kvcache with offsets), varlen or dense
    sequences: tuple
    dtype: torch.dtype = torch.bfloat16
    kv_heads: int = 2
    group: int = 2
    dim: int = 64
    dim_v: int = 0  # 0: as dim
    page: int = 0  # 0: not paged
    layout: str = "plain"
    index_dtype: torch.dtype = torch.int32
    causal: bool = False
    window: tuple = (-1, -1)
    scale: float | None = None
    softcap: float = 0.0
    alibi: str = ""  # "", "heads" or "batch"
    append: bool = False
    rotary_pairs: int = 0
    rotary_interleaved: bool = True
    rotary_fp32: bool = False
    remap: bool = False
    seqused: bool = False
    spare_queries: int = 0
    seed: int = 0
    sinks: str = ""  # "", "float32" or "narrow"
    fp8: str = ""  # "", or the descales: "none", "one", "heads" or "batch"
    chunk: int = 0
    tree: bool = False
    bias: str = ""  # "", "bool", "float32" or "narrow"
    bias_axes: str = "bhqk"  # that it is not broadcast along
    invariant: bool = False
    latent: bool = False  # V is the first dim_v columns of K
    shared_prefix: bool = False
    spare_keys: int = 0  # of capacity, as in a captured graph
    values: str = ""  # "" is of unit scale; otherwise one of hard_values.KINDS
    fp8_sides: str = "kv"  # with `fp8`
    fp8_queries: bool = False
    groups: tuple = (0, 0)  # of the scales for each token of K and of V, in place of a descale
    small: tuple = ("", "")  # names in small_formats.FORMATS, for K and for V; each needs its `groups`
    round_scales: bool = False  # with hard values, those are powers of two
    qv: bool = False
    chosen: int | None = None  # entries of key_indices
    block: int = 1
    heads_choose: bool = True  # otherwise all KV heads have the same entries
    norms: str = ""  # of "q" and "k"; their weights have the rotary tables' type
    positions: bool = False  # rotary_positions; each sequence then appends a key for each query
    gate: bool = False

    def is_fp8(self, side):
        return bool(self.fp8) and "kv"[side] in self.fp8_sides and not self.small[side]

    def format(self, side):
        return FORMATS.get(self.small[side])

    def has_descale(self, side):
        if self.small[side]:
            return self.format(side).dtype == FP4 and self.fp8 not in ("", "none")
        return self.is_fp8(side) and not self.groups[0 if self.latent else side]

    @property
    def needs(self):
        """For rapt.supports."""
        used = {
            "varlen": self.entry in ("varlen", "ragged"), "append": self.append, "rotary": self.rotary_pairs,
            "cache_batch_idx": self.remap, "cache_leftpad": any(s.leftpad for s in self.sequences), "lse": True,
            "causal": self.causal, "window": max(self.window) >= 0, "softcap": self.softcap, "alibi": self.alibi,
            "sinks": self.sinks, "fp8_cache": self.is_fp8(0) or self.is_fp8(1),
            "attention_chunk": self.chunk, "tree_mask": self.tree,
            "batch_invariant": self.invariant, "shared_prefix": self.shared_prefix,
            "qv": self.qv or self.is_fp8(0) != self.is_fp8(1),
            "fp8_queries": self.fp8_queries, "token_scales": any(self.groups), "key_indices": self.chosen is not None,
            "bias": self.bias, "tree_positions": self.tree and any(s.q_len > 64 for s in self.sequences),
            "qk_norm": self.norms, "rotary_positions": self.positions, "out_gate": self.gate,
        }  # fmt: skip
        used |= {FORMATS[name].feature: True for name in self.small if name}
        return {
            "dtype": self.dtype, "head_size": self.dim, "value_size": self.dim_v or None,
            "page_size": self.page or None,
            "heads": self.kv_heads * self.group, "kv_heads": self.kv_heads, "features": [f for f in used if used[f]],
        }  # fmt: skip


class Memory:
    """Views into buffers that are larger than the views, so that a stray write or read shows."""

    def __init__(self, case, device):
        self.case, self.device, self.buffers = case, device, []

    def place(self, x, fill=math.nan, layout=None):
        """x is [..., token, head, D]."""
        layout = layout or self.case.layout
        order = list(range(x.ndim))
        if layout == "head_major":
            order[-3], order[-2] = order[-2], order[-3]
        shape = [x.shape[i] for i in order]
        shape[-1] += {"interleaved": x.shape[-1], "padded": 16 // min(x.itemsize, 2), "unaligned": 3}.get(layout, 0)
        margin = 61 if layout == "unaligned" else 64
        flat = torch.full((math.prod(shape) + 2 * margin,), fill, device="cpu").to(x.dtype).to(self.device)
        view = flat[margin:-margin].view(shape).permute(order)[..., -x.shape[-1] :]
        view.copy_(x)
        self.buffers.append((flat, view, flat.clone()))
        return view

    def indices(self, values):
        x = torch.as_tensor(values, dtype=self.case.index_dtype)
        if self.case.layout == "plain":
            return x.to(self.device)
        return torch.stack([x, torch.full_like(x, -77)], -1).to(self.device)[..., 0]

    def assert_only_written(self, *written):
        for flat, view, before in self.buffers:
            after = flat.clone()
            if any(view is w for w in written):
                for x in (after, before):
                    x.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(torch.zeros(()).to(x.dtype))
            assert oracle.same_bits(after, before), "memory outside the outputs changed"


def offsets(lengths):
    return [0, *itertools.accumulate(lengths)]


class Batch:
    def __init__(self, case):
        self.case = case
        self.random = torch.Generator().manual_seed(case.seed)
        self.heads, self.dims = case.kv_heads * case.group, (case.dim, case.dim_v or case.dim)
        self.totals = [s.stored + s.new if s.stored >= 0 else 0 for s in case.sequences]
        self.q = [self.randn(s.q_len, self.heads, case.dim) for s in case.sequences]
        self.new = [[self.randn(s.new, case.kv_heads, d) for s in case.sequences] for d in self.dims]
        self.rows = [[self.randn(n, case.kv_heads, d) for n in self.totals] for d in self.dims]
        self.slopes = torch.rand(len(self.q) if case.alibi == "batch" else 1, self.heads, generator=self.random) / 4
        # Table values fit q's type, so that every provider's fp32 products are exact and round alike.
        reach = max((max(s.stored, 0) + max(s.q_len, s.new) for s in case.sequences), default=0)
        angles = torch.rand(reach + 1, case.rotary_pairs, generator=self.random) * 7
        self.cos, self.sin = angles.cos().to(case.dtype), angles.sin().to(case.dtype)
        self.sinks = 3 * self.randn(self.heads) if case.sinks else None
        self.trees = [self.random_tree(s.q_len) if case.tree else None for s in case.sequences]
        shape = {"heads": (case.kv_heads,), "batch": (len(self.q), case.kv_heads)}.get(case.fp8, ())
        # The smaller ones saturate.
        self.descales = [
            0.004 + torch.rand(shape, generator=self.random) / 20 if case.fp8 != "none" else torch.tensor(1.0)
            for _ in self.dims
        ]
        self.scale = case.scale
        self.qv = [self.randn(s.q_len, self.heads, self.dims[1]) for s in case.sequences if case.qv]
        self.entries = [self.random_entries(b) for b in range(len(self.q)) if case.chosen is not None]
        self.bias = self.random_bias() if case.bias else None
        self.weights = {name: 1 + self.randn(case.dim) / 4 for name in case.norms}
        self.positions = [
            torch.randint(reach + 1, (s.q_len,), generator=self.random) for s in case.sequences if case.positions
        ]
        self.gates = [4 * self.randn(s.q_len, self.heads, self.dims[1]) for s in case.sequences if case.gate]
        if case.values:
            hard_values.KINDS[case.values](self)
        if case.fp8_queries:
            self.quantise_queries(shape)
        self.scales, self.written = ([[None] * len(self.q) for _ in self.dims] for _ in range(2))
        self.block = block_of(*self.dims)
        for b, s in enumerate(case.sequences):
            if s.stored >= 0:
                self.rows[0][b] = self.rows[0][b].float()
                self.rows[0][b][s.stored :] = self.turn(self.normed("k", self.new[0][b]), self.rope_positions(b)[1])
                self.rows[1][b][s.stored :] = self.new[1][b]
            for side, rows in enumerate(self.rows):
                if case.small[side] and case.groups[side]:
                    self.written[side][b], how = rows[b].float(), (self.block, self.small_descale(side, b))
                    rows[b], self.scales[side][b] = case.format(side).quantise(rows[b], case.groups[side], *how)
                elif case.groups[side]:
                    rounds = case.round_scales and case.values
                    rows[b], self.scales[side][b] = oracle.quantise_groups(rows[b], case.groups[side], rounds)
                elif case.is_fp8(side):
                    rows[b] = oracle.quantise(rows[b], self.descale(side, b))
                else:
                    rows[b] = rows[b].to(case.dtype)
            if case.values and case.is_fp8(side) and not s.new:
                hard_values.lift_zeros(self.rows[not case.latent][b])
            if case.latent:
                self.rows[1][b] = self.rows[0][b][..., : self.dims[1]]
            for plane in self.planes:
                plane[b][: s.shared] = plane[s.source][: s.shared].clone()

    @property
    def planes(self):
        """What the cache holds for each token: K, V and their scales."""
        return self.rows + [scales for scales, groups in zip(self.scales, self.case.groups, strict=True) if groups]

    def quantise_queries(self, shape):
        """With room for a rotation."""
        largest = max((float(x.abs().max()) for x in self.q + self.qv if x.numel()), default=1)
        self.descales.append(largest / 300 * (1 + torch.rand(shape, generator=self.random)))
        if self.case.fp8 == "none":
            self.descales[2] = torch.tensor(1.0)
        for queries in (self.q, self.qv):
            queries[:] = [oracle.quantise(x, self.query_descale(b)) for b, x in enumerate(queries)]

    def query_descale(self, b):
        return self.descale(2, b).repeat_interleave(self.case.group)

    def dequantised(self, side, b):
        case = self.case
        if case.small[side]:
            own = 0 if case.latent else side
            x = case.format(own).read(self.rows[own][b], self.scales[own][b], self.block)
            return x[..., : self.dims[side]] * self.small_descale(side, b)
        if case.latent and side and case.groups[0]:
            return self.dequantised(0, b)[..., : self.dims[1]]
        if case.groups[side]:
            return oracle.dequantise_groups(self.rows[side][b], self.scales[side][b])
        return self.rows[side][b].double() * (self.descale(side, b)[:, None] if case.is_fp8(side) else 1)

    def descale(self, side, b):
        return self.descales[side].expand(len(self.q), self.case.kv_heads)[b]

    def small_descale(self, side, b):
        return self.descale(side, b)[:, None] if self.case.has_descale(side) else 1.0

    def random_tree(self, q_len):
        """Any bits are legal, and hide some keys from every query. With an odd seed they are those of a real tree."""
        if self.case.seed % 2:
            tree = torch.eye(q_len, dtype=torch.bool)
            for i in range(1, q_len):
                tree[i] |= tree[torch.randint(i, (), generator=self.random)]
            return tree
        draws = torch.rand(q_len + 1, q_len, generator=self.random)
        return (draws[1:] < 0.6) & (draws[0] < 0.8)

    def random_bias(self):
        """It hides single scores, keys from all queries, whole tiles of them, and all keys from some queries."""
        case = self.case
        sizes = {"b": len(self.q), "h": self.heads, "q": case.sequences[0].q_len, "k": max(self.totals) + 2}
        sizes["k"] -= 2 * (case.entry == "dense" or case.seed % 3 == 0)  # as the cache, or narrower
        shape = [n if axis in case.bias_axes else 1 for axis, n in sizes.items()]

        def draws(*shape):
            return torch.rand(shape, generator=self.random)

        hidden = (draws(*shape) < 0.3) | (draws(*shape[:3], 1) < 0.05) | (draws(shape[0], 1, 1, shape[3]) < 0.1)
        hidden |= (draws(shape[0], 1, 1, shape[3] // 150 + 1) < 0.3).repeat_interleave(150, 3)[..., : shape[3]]
        values = torch.zeros(shape) if case.bias == "bool" else self.randn(*shape).float()
        return values.masked_fill(hidden, -math.inf)

    def bias_of(self, b):
        """[H or 1, Lq or 1, Lk]."""
        if self.bias is None:
            return None
        bias = self.bias[b % len(self.bias)]
        return bias.expand(-1, -1, max(bias.shape[2], self.totals[b]))[
            ..., self.case.sequences[b].leftpad : self.totals[b]
        ]

    def rope_positions(self, b):
        """Of the queries, and of the new keys."""
        case, s = self.case, self.case.sequences[b]
        if case.positions:
            return self.positions[b], self.positions[b]
        if case.tree and s.q_len <= 64 and s.stored >= 0:
            queries, keys = oracle.positions(s.q_len, self.totals[b], self.trees[b])
            return queries.clamp_min(0), keys[s.stored :].clamp_min(0)
        advance = case.causal or max(case.window) >= 0 or case.chunk > 0 or case.tree
        return max(s.stored, 0) + torch.arange(s.q_len) * advance, s.stored + torch.arange(s.new)

    def k_len(self, b):
        return max(self.totals[b] - self.case.sequences[b].leftpad, 0)

    def random_entries(self, b):
        """With repeats. A query has no holes, some, a tail of them, or nothing else."""
        case, shape = self.case, (self.case.sequences[b].q_len, self.case.kv_heads if self.case.heads_choose else 1)
        entries = torch.randint(max(-(-self.k_len(b) // case.block), 1), (*shape, case.chosen), generator=self.random)
        kind, draws = (
            torch.randint(12, (*shape, 1), generator=self.random),
            torch.rand(entries.shape, generator=self.random),
        )
        holes = (
            (kind == 0)
            | (kind < 4) & (draws < 0.3)
            | (kind > 8) & (torch.arange(case.chosen) > draws[..., :1] * case.chosen)
        )
        return torch.where(holes, -1 - 9 * (entries % 2), entries)

    def counts(self, b):
        if self.case.chosen is None:
            return None
        return oracle.count_keys(self.entries[b], self.case.block, self.k_len(b))

    def masks(self, b):
        case = self.case
        return {"causal": case.causal, "window": case.window, "chunk": case.chunk, "tree": self.trees[b]}

    def randn(self, *shape):
        return torch.randn(*shape, generator=self.random).to(self.case.dtype)

    def normed(self, name, x):
        return oracle.normed(x, self.weights[name], NORM_EPS) if name in self.weights else x.float()

    def turn(self, x, positions):
        return oracle.turn(x, self.cos, self.sin, positions, self.case.rotary_interleaved)

    def expected(self, b, dtype, formula=oracle.attend):
        case, s = self.case, self.case.sequences[b]
        q = self.turn(self.normed("q", self.q[b]), self.rope_positions(b)[0]).to(self.q[b].dtype)
        k, v = (self.dequantised(side, b)[s.leftpad :] for side in range(2))
        if case.qv:
            q, k = torch.cat([q.double(), self.qv[b].double()], -1), torch.cat([k, v], -1)
        if case.fp8_queries:
            q = q.double() * self.query_descale(b)[:, None]
        results = formula(
            q, k, v, dtype, scale=self.scale, softcap=case.softcap, sinks=self.sinks, counts=self.counts(b),
            slopes=self.slopes[b % len(self.slopes)] if case.alibi else None, bias=self.bias_of(b), **self.masks(b),
        )  # fmt: skip
        return (results[0] * self.gates[b].to(results[0].dtype).sigmoid(), *results[1:]) if case.gate else results

    def tipped_score(self):
        """What a score may change by where a norm's last bit tips the rounding of one element of a query."""
        case = self.case
        return 4 * torch.finfo(case.dtype).eps * abs(self.scale or case.dim**-0.5) if "q" in case.norms else 0

    def lay_out_cache(self):
        """The caches before and after the append, with NaN in every slot and -1 in every table entry not needed."""
        case, count = self.case, len(self.q)
        slack = 0 if case.entry == "dense" else 2
        capacity = max(self.totals, default=0) + slack
        self.row_of = torch.randperm(count + 2, generator=self.random)[:count] if case.remap else torch.arange(count)
        rows = count + 2 * case.remap
        self.key_offsets = offsets(n + slack * case.seqused for n in self.totals)
        if case.page:
            columns = -(-capacity // case.page)
            pages = torch.randperm(rows * columns + 1, generator=self.random)[1:].view(rows, columns)
            for b, s in enumerate(case.sequences):
                pages[self.row_of[b], : s.shared // case.page] = pages[
                    self.row_of[s.source], : s.shared // case.page
                ].clone()
            self.table = torch.full((rows, columns + case.spare_keys // case.page), -1)
            shape = (rows * columns + 1, case.page)
        else:
            shape = (1, self.key_offsets[-1] + slack) if case.entry == "varlen" else (rows, capacity)
        before = [torch.full((*shape, case.kv_heads, d), math.nan) for d in (*self.dims, *filter(None, case.groups))]
        after, self.appended = [x.clone() for x in before], []
        for b, s in enumerate(case.sequences):
            position, row = torch.arange(self.totals[b]), int(self.row_of[b])
            needed = position >= s.stored
            seen = oracle.visible(s.q_len, self.k_len(b), **self.masks(b))[0]
            if case.bias:
                seen = seen & (self.bias_of(b) != -math.inf).any(0)
            needed[s.leftpad :] |= (seen if case.chosen is None else seen & self.counts(b).any(0)).any(0)
            position = position[needed]
            if case.page:
                self.table[row, position // case.page] = pages[row, position // case.page]
                page, slot = pages[row, position // case.page], position % case.page
            elif case.entry == "varlen":
                page, slot = torch.zeros_like(position), position + self.key_offsets[b]
            else:
                page, slot = torch.full_like(position, row), position
            old = position < s.stored
            self.appended.append((page[~old], slot[~old]))
            for side, plane in enumerate(self.planes):
                before[side][page[old], slot[old]] = plane[b].float()[position[old]]
                after[side][page, slot] = plane[b].float()[position]
        return ([self.stored(plane, x) for plane, x in enumerate(planes)] for planes in (before, after))

    def side_of(self, plane):
        return plane if plane < 2 else [side for side in range(2) if self.case.groups[side]][plane - 2]

    def stored(self, plane, x):
        """Small formats stay bytes, which torch can copy and compare."""
        if small := self.case.format(self.side_of(plane)):
            x = small.to_bytes(x) if plane < 2 else x.to(small.scale_type)
            return x.view(torch.uint8) if x.itemsize == 1 else x
        return x.to(torch.float32 if plane > 1 else FP8 if self.case.is_fp8(plane) else self.case.dtype)

    def typed(self, plane, x):
        small = self.case.format(self.side_of(plane))
        return x.view(small.scale_type if plane > 1 else small.dtype) if small else x

    def take_normed(self, planes, after):
        """A norm's last bit is free, and may tip a key's rounding."""
        for b, (s, slots) in enumerate(zip(self.case.sequences, self.appended, strict=True)):
            for plane in [0, 2][: 1 + bool(self.case.groups[0])] if len(slots[0]) else ():
                held, wanted = planes[plane].cpu().float()[slots], after[plane].float()[slots]
                info = torch.finfo(after[plane].dtype)
                slack = max(2e-6 * float(wanted.abs().max()), info.tiny * info.eps)
                torch.testing.assert_close(held, wanted, rtol=info.eps, atol=slack)
                assert info.bits == 32 or (held != wanted).sum() <= 2 + held.numel() // 100
                after[plane] = after[plane].float().index_put(slots, held).to(after[plane].dtype)
                rows = self.scales[0] if plane else self.rows[0]
                rows[b][s.stored :] = held.to(rows[b].dtype)

    def take_appended(self, planes, after):
        """A writer has some freedom, so what it has written to a small cache is checked, and then expected."""
        case = self.case
        if "k" in case.norms and not case.small[0]:
            self.take_normed(planes, after)
        for plane in range(2, len(planes)):
            side, held = self.side_of(plane), planes[plane].cpu()
            for b, (s, slots) in enumerate(zip(case.sequences, self.appended, strict=True)):
                if not case.small[side] or not len(slots[0]):
                    continue
                after[side][slots], after[plane][slots] = planes[side].cpu()[slots], held[slots]
                codes, scales = case.format(side).from_bytes(after[side][slots]), self.typed(plane, held[slots]).float()
                how = (self.block, self.small_descale(side, b))
                case.format(side).assert_written(codes, scales, self.written[side][b][s.stored :], *how)
                self.rows[side][b][s.stored :], self.scales[side][b][s.stored :] = codes, scales
        if case.latent:
            after[1] = after[0][..., : after[1].shape[-1]]

    def join(self, parts, heads, dim, spare=0, dtype=None):
        """Packed or stacked, as the entry point takes them."""
        parts, dtype = [x.float() for x in parts], dtype or self.case.dtype
        if self.case.entry in ("varlen", "ragged"):
            return torch.cat([*parts, torch.full((spare, heads, dim), math.nan)]).to(dtype)
        return (torch.stack(parts) if parts else torch.zeros(0, 1, heads, dim)).to(dtype)

    def kvcache_arguments(self, memory):
        case, sequences = self.case, self.case.sequences
        arguments = {"cache_seqlens": memory.indices([s.stored for s in sequences])}
        if len({s.stored for s in sequences}) == 1 and case.seed % 2:
            arguments["cache_seqlens"] = sequences[0].stored
        if case.remap:
            arguments["cache_batch_idx"] = memory.indices(self.row_of)
        if any(s.leftpad for s in sequences):
            arguments["cache_leftpad"] = memory.indices([s.leftpad for s in sequences])
        if case.append:
            for name, parts, dim in zip("kv", self.new, self.dims, strict=True):
                arguments[name] = memory.place(self.join(parts, case.kv_heads, dim))
            if case.latent:
                arguments["v"] = arguments["k"][..., : self.dims[1]]
        if case.rotary_pairs:
            dtype = torch.float32 if case.rotary_fp32 else case.dtype
            arguments["rotary_cos"] = memory.place(self.cos.to(dtype)[:, None])[:, 0]
            arguments["rotary_sin"] = memory.place(self.sin.to(dtype)[:, None])[:, 0]
            arguments["rotary_interleaved"] = case.rotary_interleaved
        if case.entry == "ragged" and case.append:
            arguments["cu_seqlens_k_new"] = memory.indices(offsets(s.new for s in sequences))
        for name, weights in self.weights.items():
            weights = weights.to(torch.float32 if case.rotary_fp32 else case.dtype)
            arguments |= {f"{name}_norm": memory.place(weights[None, None])[0, 0], "norm_eps": NORM_EPS}
        if case.positions:
            spare = torch.full((case.spare_queries,), -9)
            positions = torch.cat([*self.positions, spare]) if case.entry == "ragged" else torch.stack(self.positions)
            arguments["rotary_positions"] = memory.indices(positions)
        if case.gate:
            arguments["out_gate"] = memory.place(self.join(self.gates, self.heads, self.dims[1], case.spare_queries))
        return arguments

    def serving_arguments(self, memory):
        case = self.case
        arguments = {
            "attention_chunk": case.chunk,
            "batch_invariant": case.invariant,
            "shared_prefix": case.shared_prefix,
        }
        if case.sinks:
            arguments["sinks"] = (self.sinks.float() if case.sinks == "float32" else self.sinks).to(memory.device)
        if case.fp8 not in ("", "none"):
            used = [case.has_descale(0), case.has_descale(1), True]
            for name, descale, is_used in zip("kvq", self.descales, used, strict=False):
                arguments[f"{name}_descale"] = descale.to(memory.device) if is_used else None
        if case.tree:
            words = [(tree.long() << torch.arange(len(tree)))[:, :64].sum(1) for tree in self.trees]
            words = [x | -2 << len(x) - 1 if 0 < len(x) < 64 and case.seed % 3 else x for x in words]  # to be ignored
            packed = case.entry in ("varlen", "ragged")
            words = torch.cat([*words, torch.full((case.spare_queries,), -1)]) if packed else torch.stack(words)
            arguments["tree_mask"] = words.to(memory.device)
        if case.bias:
            bias = self.bias == 0 if case.bias == "bool" else self.bias
            bias = bias.to(memory.device, case.dtype if case.bias == "narrow" else bias.dtype)
            bias = bias.mT.contiguous().mT if case.layout == "head_major" else bias
            arguments["bias"] = bias[0] if len(bias) == 1 and case.seed % 2 else bias
        if case.chosen is not None:
            spare = torch.full((case.spare_queries, case.kv_heads if case.heads_choose else 1, case.chosen), 10**9)
            entries = (
                torch.cat([*self.entries, spare]) if case.entry in ("varlen", "ragged") else torch.stack(self.entries)
            )
            arguments |= {"key_indices": memory.indices(entries), "key_block": case.block}
        return arguments

    def varlen_arguments(self, memory):
        case = self.case
        arguments = {"cu_seqlens_k": memory.indices(self.key_offsets), "max_seqlen_k": 0}
        if case.seqused:
            arguments["seqused_k"] = memory.indices([s.stored for s in case.sequences])
            if case.page and case.seed % 2:
                arguments["cu_seqlens_k"] = None
        return arguments


def check_case(case, target):
    """The provider must do as it says when asked without tensors: give the right result, or refuse."""
    if case.shared_prefix and target.device == "cuda":  # with little capacity a GPU would not search
        case = replace(case, spare_keys=2**27 // max(len(case.sequences), 2) // max(case.dim, 64))
    support = rapt.supports(target.device, **case.needs, provider=target.provider)
    assert support or not target.is_complete, support.reason
    try:
        run_case(case, target)
    except NotImplementedError:
        assert not support
        raise


def run_case(case, target):
    batch, memory = Batch(case), Memory(case, target.device)
    before, after = batch.lay_out_cache()
    planes = [memory.place(x) for x in before]
    if case.latent:
        planes[1] = planes[0][..., : planes[1].shape[-1]]
    is_one_page = case.entry == "varlen" and not case.page
    k, v, *scales = (batch.typed(plane, x[0] if is_one_page else x) for plane, x in enumerate(planes))
    q_dtype = FP8 if case.fp8_queries else case.dtype
    q = memory.place(batch.join(batch.q, batch.heads, case.dim, case.spare_queries, q_dtype))
    out = memory.place(torch.full((*q.shape[:-1], batch.dims[1]), CANARY, dtype=case.dtype), CANARY)
    lse_memory = memory.place(torch.full((*q.shape[:-1], 1), CANARY), CANARY)
    lse = lse_memory[..., 0].transpose(-1, -2)
    arguments = {
        "softmax_scale": batch.scale, "causal": case.causal, "window_size": case.window, "softcap": case.softcap,
        "return_softmax_lse": True, "out": out, "softmax_lse": lse, "provider": target.provider,
        **batch.serving_arguments(memory),
    }  # fmt: skip
    arguments |= zip(
        (f"{name}_scales" for name, groups in zip("kv", case.groups, strict=True) if groups), scales, strict=True
    )
    if case.qv:
        arguments["qv"] = memory.place(batch.join(batch.qv, batch.heads, batch.dims[1], case.spare_queries, q_dtype))
    if case.alibi:
        arguments["alibi_slopes"] = target.to(batch.slopes if case.alibi == "batch" else batch.slopes[0])
    if case.page:
        arguments["block_table"] = memory.indices(batch.table)
    if q.ndim == 3:
        arguments["cu_seqlens_q"] = memory.indices(offsets(s.q_len for s in case.sequences))
        arguments["max_seqlen_q"] = max((s.q_len for s in case.sequences), default=0) + case.seed % 3 * 50
    if case.entry == "dense":
        rapt.flash_attn_func(q, k, v, **arguments)
    elif case.entry == "varlen":
        rapt.flash_attn_varlen_func(q, k, v, **arguments, **batch.varlen_arguments(memory))
    else:
        arguments |= batch.kvcache_arguments(memory)
        if "cu_seqlens_k_new" in arguments and all(s.new == s.q_len for s in case.sequences):  # as an engine has it
            arguments["cu_seqlens_k_new"] = arguments["cu_seqlens_q"]
        rapt.flash_attn_with_kvcache(q, k, v, **arguments)
    rapt.check()

    memory.assert_only_written(out, lse_memory, *(planes if case.append else ()))
    batch.take_appended(planes, after)
    for cache, expected in zip(planes, after, strict=True):
        tolerance = 1e-6 if case.rotary_pairs and case.dtype == torch.float32 else 0
        torch.testing.assert_close(cache.cpu().float(), expected.float(), rtol=0, atol=tolerance, equal_nan=True)
    out, lse = out.cpu().flatten(0, -3), lse.cpu().transpose(-1, -2).flatten(0, -2)
    owned = len(out) - (case.spare_queries if q.ndim == 3 else 0)
    assert (out[owned:] == 0).all() and (lse[owned:] == (batch.sinks if case.sinks else -math.inf)).all()
    assert (out[lse == -math.inf] == 0).all()
    if not case.sequences:
        return

    def expected(*how):
        return [torch.cat(parts) for parts in zip(*(batch.expected(b, *how) for b in range(len(batch.q))), strict=True)]

    if any(FORMATS[name].is_integer for name in case.small if name):
        exact, exact_lse = expected(torch.float64)
        assert (out[:owned].double() - exact).norm() <= NORM_ERRORS[case.dtype] * exact.norm()
        most = 2e-2 if case.dtype == torch.bfloat16 else 1e-3
        torch.testing.assert_close(lse[:owned].double(), exact_lse, rtol=0, atol=most)
    elif case.fp8_queries:
        exact, exact_lse = expected(torch.float64)
        oracle.assert_within_fp8(out[:owned], exact)
        torch.testing.assert_close(lse[:owned].double(), exact_lse, rtol=1e-6, atol=4e-2 if case.values else 1e-3)
    elif case.values:
        oracle.assert_within(out[:owned], lse[:owned], *expected(case.dtype, oracle.attend_with_bounds))
    else:
        exact, exact_lse = expected(torch.float64)
        oracle.assert_accurate(out[:owned], exact, expected(case.dtype)[0])
        torch.testing.assert_close(lse[:owned].double(), exact_lse, rtol=0, atol=1e-3 + batch.tipped_score())
