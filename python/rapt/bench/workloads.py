"""The benchmark's shapes, read from TOML."""

import functools
import math
import random
import sys
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from rapt._native import LIB

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
FOLDED_TOKENS = 16  # of `recent`
# The bits of K and of V in the formats with scales.
CACHE_BITS = {"int8": (8, 8), "k8v4": (8, 4), "int4": (4, 4), "nvfp4": (4, 4)}
LATENT_GROUP = 64  # channels of a latent cache of integers that share a scale


@dataclass(frozen=True)
class Named:
    suite: str
    name: str
    dtype: str

    @property
    def device(self) -> str:
        return "cpu" if self.suite.startswith("cpu_") else "cuda"


@dataclass(frozen=True)
class LightningWorkload(Named):
    batch: int
    tokens: int
    heads: int
    dim: int

    @property
    def bytes_moved(self) -> int:
        """q, k, v and the output once; the fp32 state in and out."""
        return self.batch * self.heads * self.dim * (4 * self.tokens * BYTES[self.dtype] + 8 * self.dim)

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.tokens * self.heads * self.dim**2


@dataclass(frozen=True)
class DeltaWorkload(Named):
    batch: int
    tokens: int
    heads: list[int]
    gate: str
    dim: int = 128
    checkpoints: int = 0  # of each request
    transposed: bool = False

    @property
    def bytes_moved(self) -> int:
        """q, k, v, the gates and the output once; the fp32 state in, and out as often as it is stored."""
        per_token = self.dim * (2 * self.heads[0] + (3 if self.gate == "channel" else 2) * self.heads[1])
        states = 1 + self.checkpoints + (self.checkpoints < self.tokens)
        return self.batch * (self.tokens * per_token * BYTES[self.dtype] + states * 4 * self.heads[1] * self.dim**2)

    @property
    def flops(self) -> int:
        return 6 * self.batch * self.tokens * self.heads[1] * self.dim**2


@dataclass(frozen=True)
class LayerWorkload(Named):
    """A recurrent layer between its projections. Up to 16 tokens are drafts, of which the next step keeps some."""

    batch: int
    heads: list[int]
    rule: str = "head"  # the delta rule's gate, "head" or "channel"; "mamba2"; or "conv" for the convolution alone
    tokens: int = 1
    dim: int = 128
    dim_v: int = 128
    tree: bool = False  # a binary one
    narrow_states: bool = False  # in the type, and not in fp32

    @property
    def widths(self) -> list[int]:
        """Of q, k and v."""
        return [self.heads[0] * self.dim] * 2 + [self.heads[1] * self.dim_v]

    @property
    def drafts(self) -> int:
        return self.tokens - 1 if self.tokens <= FOLDED_TOKENS else 0

    @property
    def steps(self) -> int:
        """That are timed together, so that the state is written as often as it is in a long run."""
        return FOLDED_TOKENS if self.tokens <= FOLDED_TOKENS and self.rule != "conv" else 1

    @property
    def bytes_moved(self) -> int:
        """The inputs and the output once, and the state in."""
        if self.rule == "conv":
            return self.batch * self.tokens * 2 * sum(self.widths) * BYTES[self.dtype]
        gates = {"head": self.widths[2], "channel": self.widths[2] + self.heads[1] * self.dim}.get(self.rule, 0)
        per_token = (sum(self.widths) + self.widths[2] + gates) * BYTES[self.dtype]
        state = (BYTES[self.dtype] if self.narrow_states else 4) * self.dim * self.widths[2]
        return self.batch * (self.tokens * per_token + state)

    @property
    def flops(self) -> int:
        per_token = 8 * sum(self.widths) if self.rule == "conv" else 6 * self.dim * self.widths[2]
        return self.batch * self.tokens * per_token


@dataclass(frozen=True)
class SelectWorkload(Named):
    """Queries and keys in FP8, or with `fp8` false in the type."""

    seqs: list[list[int]]
    indexer_heads: int
    chosen: int
    dim: int = 128
    page: int = 64
    capacity: int = 0
    fp8: bool = True
    block: int = 0  # each head chooses blocks of so many keys, and keeps its last

    @property
    def has_scales(self) -> bool:
        """One for each key, as DeepSeek has and MiniMax does not."""
        return self.fp8 and not self.block

    @property
    def bytes_moved(self) -> int:
        row = self.dim * (1 if self.fp8 else BYTES[self.dtype]) + 4 * self.has_scales
        return sum(
            count * (k_len + q_len * self.indexer_heads) * row + count * q_len * self.chosen * 4
            for count, q_len, k_len in self.seqs
        )

    @property
    def flops(self) -> int:
        return (
            sum(count * q_len * (2 * k_len - q_len + 1) for count, q_len, k_len in self.seqs)
            * self.indexer_heads
            * self.dim
        )


@dataclass(frozen=True)
class BlocksWorkload(SelectWorkload):
    """MiniMax-M3's layer. Each head of the indexer chooses for one KV head, whose cache is in FP8."""

    group: int = 1  # query heads of a KV head

    @property
    def bytes_moved(self) -> int:
        rows = sum(
            count * (q_len * self.group * BYTES[self.dtype] + min(k_len, q_len * self.chosen * self.block))
            for count, q_len, k_len in self.seqs
        )
        return super().bytes_moved + 2 * rows * self.indexer_heads * self.dim

    @property
    def flops(self) -> int:
        pairs = sum(
            count * min(k_len - i, self.chosen * self.block) for count, q_len, k_len in self.seqs for i in range(q_len)
        )
        return super().flops + 4 * pairs * self.indexer_heads * self.group * self.dim


@dataclass(frozen=True)
class CompressedWorkload(Named):
    """DeepSeek-V4's layer. With `chosen` its groups overlap, and without it every compressed key is seen."""

    batch: int
    tokens: int
    context: int  # with those tokens
    ratio: int
    chosen: int = 0
    heads: int = 64
    dim: int = 512
    window: int = 128
    indexer_heads: int = 64
    indexer_dim: int = 128
    rows: str = ""  # "fp8" is V4's pages, and "fp4" has V4.1's compressed rows; with either the indexer is in FP8

    @property
    def span(self) -> int:
        return self.ratio * (2 if self.chosen else 1)

    @property
    def bytes_moved(self) -> int:
        keys, index = self.context // self.ratio, self.indexer_dim * bool(self.chosen)
        token = (
            2 * self.heads * self.dim + self.indexer_heads * index + 2 * self.span // self.ratio * (self.dim + index)
        )
        rows = self.window + self.tokens + min(self.chosen * self.tokens or keys, keys)
        size = BYTES[self.dtype]
        row = {"fp8": self.dim * 73 // 64, "fp4": self.dim * 9 // 16}.get(self.rows, self.dim * size)
        return self.batch * (self.tokens * token * size + rows * row + keys * index * (1 if self.rows else size))

    @property
    def flops(self) -> int:
        total = 0
        for length in range(self.context - self.tokens + 1, self.context + 1):
            keys = length // self.ratio
            total += 4 * self.heads * self.dim * (min(self.window, length) + min(self.chosen or keys, keys))
            total += 2 * self.indexer_heads * self.indexer_dim * keys * bool(self.chosen)
        return self.batch * total


@dataclass(frozen=True)
class Workload(Named):
    seqs: list[list[int]]
    heads: list[int]
    dim: int
    page: int
    causal: bool = True
    window: int = 0
    padding: int = 0
    capacity: int = 0
    dim_v: int = 0
    chunk: int = 0
    latent: bool = False
    fp8: bool | str = (
        False  # "cache" or true; "all" with the queries; "tokens" with a scale for each; "row" as DeepSeek's
    )
    cache: str = ""  # one of CACHE_BITS
    sinks: bool = False
    tree: bool = False  # a binary one, for sequences of up to 64 queries
    bias: str = ""  # "mask" gives the mask as booleans; "heads" adds numbers for each head to that
    rotary: bool = False
    norms: bool = False  # with `rotary`: of q and k
    groups: list[int] | None = None  # how many, the sequences in each, their shared keys, and their own
    chosen: int = 0  # entries of key_indices
    block: int = 1
    overlap: bool = False  # neighbouring queries choose mostly the same

    @property
    def value_size(self) -> int:
        return self.dim_v or self.dim

    @property
    def is_basic(self) -> bool:
        """Every peer takes such shapes."""
        return not (self.dim_v or self.fp8 or self.chosen or self.bias or self.rotary or self.has_extras)

    @property
    def has_extras(self) -> bool:
        """No peer is given such shapes."""
        return bool(
            self.cache
            or self.chunk
            or self.sinks
            or self.tree
            or (self.rotary and not self.norms)
            or (self.fp8 in ("tokens", "row") and not self.chosen)
        )

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Queries and keys of each sequence."""
        return [(q_len, k_len) for count, q_len, k_len in self.seqs for _ in range(count)]

    @property
    def places(self) -> int:
        """The most keys that a query attends to."""
        return self.chosen * self.block or sys.maxsize

    @property
    def window_size(self) -> tuple[int, int]:
        return (self.window - 1, 0) if self.window else (-1, -1)

    def is_tree(self, q_len: int) -> bool:
        return self.tree and q_len <= 64

    def visible(self, query: int, q_len: int, k_len: int) -> range:
        """But for a tree mask."""
        standing = query + k_len - q_len
        depth = (query + 1).bit_length() - 1 if self.is_tree(q_len) else query
        begin = max(depth + k_len - q_len + 1 - self.window, 0) if self.window else 0
        end = standing + 1 if self.causal or self.window or self.tree else k_len
        if not self.chunk:
            return range(begin, end)
        first = standing - standing % self.chunk
        return range(max(begin, first), min(end, first + self.chunk))

    @functools.cached_property
    def bytes_moved(self) -> int:
        """Q, the output and the visible K and V, once each."""
        both, size = self.dim + self.value_size, BYTES[self.dtype]
        key = self.heads[1] * (self.dim if self.latent else both) * (1 if self.fp8 else size)
        key += self.heads[1] * {"tokens": 8, "row": self.dim - self.dim_v + self.dim_v // 32}.get(str(self.fp8), 0)
        if self.cache:
            dims = [self.dim] if self.latent else [self.dim, self.value_size]
            sides = zip(dims, CACHE_BITS[self.cache], strict=False)
            scales = sum(dims) // 16 if self.cache == "nvfp4" else 4 * self.dim // LATENT_GROUP if self.latent else 8
            key = self.heads[1] * (sum(dim * bits // 8 for dim, bits in sides) + scales)
        groups, members, shared, _ = self.groups or (0, 0, 0, 0)
        return -groups * (members - 1) * shared * key + sum(
            count
            * (
                q_len * self.heads[0] * both * size
                + min(k_len - self.visible(0, q_len, k_len).start, q_len * self.places) * key
            )
            for count, q_len, k_len in self.seqs
        )

    @property
    def flops(self) -> int:
        pairs = sum(
            count * min(len(self.visible(i, q_len, k_len)), self.places)
            for count, q_len, k_len in self.seqs
            for i in range(q_len)
        )
        return 2 * pairs * self.heads[0] * (self.dim + self.value_size)


AnyWorkload = Workload | LightningWorkload | DeltaWorkload | LayerWorkload | SelectWorkload | CompressedWorkload


def _whole(values: Any, count: int, least: int = 1) -> bool:
    return isinstance(values, list) and len(values) == count and all(type(n) is int and n >= least for n in values)


def _parse(suite: str, name: str, table: Any) -> list[AnyWorkload]:
    def require(condition: object, expected: str) -> None:
        if not condition:
            raise ValueError(f"{suite}/{name} is {table!r:.200}, expected {expected}")

    if isinstance(table, dict) and "caches" in table:
        require(isinstance(table["caches"], list), "caches as a list of formats")
        rest = {key: value for key, value in table.items() if key != "caches"}
        named = {"auto": {}, "fp8": {"fp8": True}}
        return [
            w for x in table["caches"] for w in _parse(suite, f"{name}:{x}", rest | named.get(str(x), {"cache": x}))
        ]
    if isinstance(table, dict) and "groups" in table:
        require(_whole(table["groups"], 4, least=0), "groups as [how many, sequences in each, shared keys, own keys]")
        count, members, shared, own = table["groups"]
        table = table | {"seqs": [[count * members, 1, shared + own]]}
    if isinstance(table, dict) and type(table.get("heads")) is int and "seqs" in table:
        table = {"dim": 576, "dim_v": 512, "latent": True} | table | {"heads": [table["heads"], 1]}
    is_recurrent = isinstance(table, dict) and "tokens" in table
    kind: Any = (DeltaWorkload if "gate" in table else LightningWorkload) if is_recurrent else Workload
    if isinstance(table, dict) and "indexer_heads" in table:
        kind = BlocksWorkload if "group" in table else SelectWorkload
    if isinstance(table, dict) and "batch" in table and ("rule" in table or not is_recurrent):
        kind = LayerWorkload
    kind = CompressedWorkload if isinstance(table, dict) and "ratio" in table else kind
    keys = fields(kind)[len(fields(Named)) :]
    needed, known = {f.name for f in keys if f.default is MISSING}, {"dtypes", *(f.name for f in keys)}
    require(
        isinstance(table, dict) and needed <= table.keys() <= known,
        f"the keys {sorted(needed)}, and perhaps {sorted(known - needed)}",
    )
    dtypes = table.get("dtypes", ["bfloat16", "float32"] if suite.startswith("cpu_") else ["bfloat16"])
    require(isinstance(dtypes, list) and dtypes and all(str(d) in BYTES for d in dtypes), f"dtypes among {list(BYTES)}")
    shapes: list[AnyWorkload] = [
        kind(suite, name, dtype, **{k: v for k, v in table.items() if k != "dtypes"}) for dtype in dtypes
    ]
    w = shapes[0]
    if isinstance(w, CompressedWorkload):
        require(
            _whole([w.batch, w.tokens, w.context, w.ratio, w.heads, w.window, w.indexer_heads], 7)
            and _whole([w.chosen], 1, least=0) and _whole([w.dim, w.indexer_dim], 2, least=64)
            and w.dim % 2 == w.indexer_dim % 2 == 0 and max(w.tokens, w.ratio) <= w.context,
            "positive integers, even sizes from 64 up, and a context that holds the tokens and a group",
        )  # fmt: skip
        require(
            w.rows in ("", "fp8", "fp4") and not (w.rows and (w.dim % 64 or w.dim == 64 or w.indexer_dim % 16)),
            'rows as "fp8" or "fp4", and with them a dim in multiples of 64 from 128 up',
        )
        return shapes
    if isinstance(w, LightningWorkload):
        require(_whole([w.batch, w.tokens, w.heads, w.dim], 4), "positive integers")
        return shapes
    require(
        isinstance(w, DeltaWorkload | LayerWorkload)
        or (isinstance(w.seqs, list) and w.seqs and all(_whole(s, 3) and s[1] <= s[2] for s in w.seqs)),
        "seqs as a list of [count, queries, keys] with 1 <= queries <= keys",
    )
    for flag in (f.name for f in keys if f.type is bool):
        require(isinstance(getattr(w, flag), bool), f"{flag} as true or false")
    if isinstance(w, SelectWorkload):
        require(
            _whole([w.indexer_heads, w.chosen, w.dim, w.page], 4) and _whole([w.capacity, w.block], 2, least=0),
            "positive integers",
        )
        require(not isinstance(w, BlocksWorkload) or _whole([w.group, w.block], 2), "a positive group, and a block")
        return shapes
    require(
        _whole(w.heads, 2) and not w.heads[not isinstance(w, Workload)] % w.heads[isinstance(w, Workload)],
        "heads as [query, kv], the first a multiple of the second; or with a gate as [key, value], the other way round",
    )
    if isinstance(w, LayerWorkload):
        require(
            _whole([w.batch, w.tokens, w.dim, w.dim_v], 4) and w.rule in ("head", "channel", "mamba2", "conv"),
            'positive integers, and rule as "head", "channel", "mamba2" or "conv"',
        )
        require(not w.tree or (w.drafts and w.rule != "conv"), f"2 to {FOLDED_TOKENS} tokens and a state, with tree")
        return shapes
    if isinstance(w, DeltaWorkload):
        require(
            _whole([w.batch, w.tokens, w.dim], 3) and w.gate in ("head", "channel"),
            'positive integers, and gate as "head" or "channel"',
        )
        require(
            _whole([w.checkpoints], 1, least=0) and w.checkpoints <= w.tokens, "at most a checkpoint for each token"
        )
        return shapes
    require(
        _whole([w.dim, w.page, w.block], 3)
        and _whole([w.window, w.padding, w.capacity, w.dim_v, w.chunk, w.chosen], 6, least=0),
        "positive integers",
    )
    require(
        not w.chosen or not (w.window or w.chunk or w.tree or w.groups), "no window, chunk, tree or groups, with chosen"
    )
    require(w.fp8 in (False, True, "cache", "all", "tokens", "row"), 'fp8 as "cache", "all", "tokens" or "row"')
    require(
        w.fp8 != "row" or (w.latent and w.dim_v % 128 == 0), 'latent with a dim_v in multiples of 128, with fp8 = "row"'
    )
    require(not w.latent or 0 < w.dim_v <= w.dim, "a dim_v up to dim, with latent")
    require(
        not w.rotary or (w.causal and not w.latent and w.dim % 2 == 0), "causal, an even dim and no latent, with rotary"
    )
    require(w.rotary or not w.norms, "rotary, with norms")
    require(not w.groups or not (w.window or w.chunk or w.rotary), "no window, chunk or rotary, with groups")
    require(
        not w.tree or not (w.chunk or w.rotary or 0 < w.window < 8), "no chunk, rotary or window under 8, with tree"
    )
    require(
        not w.cache or (str(w.cache) in CACHE_BITS and not (w.fp8 or w.bias or (w.latent and w.cache == "k8v4"))),
        f"cache among {list(CACHE_BITS)}, without fp8 or bias, and for a latent one not k8v4",
    )
    require(w.bias in ("", "mask", "heads"), 'bias as "mask" or "heads"')
    require(
        not w.bias or (len(w.seqs) == 1 and not (w.has_extras or w.chosen or w.fp8 or w.padding or w.groups)),
        "one kind of sequence and no other feature but a window, with bias",
    )
    return shapes


def _drawn(suite: str, rules: dict[str, Any], seed: int) -> dict[str, Any]:
    """A suite's shapes, from its lists and ranges."""
    heads_key = "indexer_heads" if "indexer_heads" in rules else "heads"
    lists, ranges = (heads_key, "dim", "page", "tokens"), ("batch", "length")
    features, shared = rules.get("features", [{}]), rules.get("shared")
    if not (
        rules.keys() - {"features", "shared"} == {"count", "max_keys", *lists, *ranges}
        and isinstance(features, list)
        and features
        and all(isinstance(x, dict) for x in features)
        and (shared is None or (_whole(shared, 2) and max(shared) < 100))
        and all(isinstance(rules[name], list) and rules[name] for name in lists)
        and all(_whole(rules[name], 2) for name in ranges)
        and _whole([rules["count"], rules["max_keys"], *rules["tokens"]], 2 + len(rules["tokens"]))
        and 4 * min(rules["batch"]) * max(min(rules["length"]), *rules["tokens"]) < rules["max_keys"]
    ):
        raise ValueError(f"{suite} has a count, expected the keys of random_decode, and room under max_keys")
    draw, shapes = random.Random(seed), dict[str, Any]()
    for number in range(rules["count"]):
        heads, dim, page, tokens = (draw.choice(rules[name]) for name in lists)
        spread, lengths = draw.choice([0, 0.9]), [rules["max_keys"]]
        while sum(lengths) >= rules["max_keys"]:
            batch, mean = (round(math.exp(draw.uniform(*map(math.log, rules[name])))) for name in ranges)
            lengths = [max(round(mean * draw.uniform(1 - spread, 1 + spread)), tokens) for _ in range(batch)]
        shape = {"seqs": [[1, tokens, n] for n in lengths], heads_key: heads, "dim": dim, "page": page}
        sizes = f"{batch}x{'~' * bool(spread)}{mean}"
        if shared:
            groups, prefix = min(draw.choice([1, 1, 2, 8]), batch), mean * draw.randint(*sorted(shared)) // 100
            shape["groups"] = [groups, batch // groups, prefix // page * page, mean - prefix // page * page]
            sizes = "{}x{}x{}+{}".format(*shape["groups"])
        more = draw.choice(features) if "features" in rules else {}
        words = [sizes, f"q{tokens}", "h" + str(heads).strip("[]").replace(", ", "/"), f"d{dim}", f"p{page}"]
        shapes[f"{number}:" + ",".join([*words, *(f"{key}={x}" for key, x in more.items())])] = shape | more
    return shapes


def load(path: Path | None, seed: int = 0) -> list[AnyWorkload]:
    """The built-in workloads if `path` is None."""
    try:
        suites = tomllib.loads((path or LIB / "workloads.toml").read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None
    for suite, shapes in suites.items():
        if not isinstance(shapes, dict):
            raise ValueError(f"{path}: {suite} is {shapes!r:.80}, expected a [suite] of shapes")
        if type(shapes.get("count")) is int:
            suites[suite] = _drawn(suite, shapes, seed)
    return [w for suite, shapes in suites.items() for name, table in shapes.items() for w in _parse(suite, name, table)]
