"""Runs steps of a whole recurrent layer in awkward memory, beside a model of its pools in float64."""

import math
from dataclasses import dataclass, field

import oracle
import rapt
import torch
from cases import CANARY, Case, Memory, offsets
from recurrent_cases import DELTA_TOLERANCE, TOLERANCE, Delta, assert_close, delta_inputs, exact_delta_inputs, steps
from torch.nn.functional import silu, softplus

USUAL = Delta("head", "softplus", group=2, sigmoid=True)


@dataclass(frozen=True)
class Layer:
    delta: Delta | None = USUAL  # None is Mamba-2, with a group of 3
    dtype: torch.dtype = torch.bfloat16
    key_heads: int = 1
    dims: tuple[int, int] = (32, 16)
    width: int = 4  # 0: no convolution
    norm: str = "silu"  # or "sigmoid", or "" for none
    drafts: int | None = 0  # None: no `recent`
    invariant: bool = False
    extras: bool = False  # the convolution's bias, weights in fp32, and conv_state beside `recent`
    narrow_pool: bool = False
    transposed: bool = False
    layout: str = "plain"
    index_dtype: torch.dtype = torch.int32
    sizes: tuple[float, float] = (1, 1)  # of v, and of the states
    slots: int = 6

    @property
    def heads(self):
        return self.key_heads * (self.delta.group if self.delta else 3)

    @property
    def parts(self):
        """The heads and the size of q, k and v, in the order of the convolution's channels."""
        keys = (self.key_heads, self.dims[0])
        parts = {"q": keys, "k": keys, "v": (self.heads, self.dims[1])}
        return parts if self.delta else dict(reversed(parts.items()))

    @property
    def channels(self):
        return sum(map(math.prod, self.parts.values()))

    @property
    def tolerance(self):
        if not self.delta:
            return TOLERANCE[self.dtype]
        return DELTA_TOLERANCE[self.dtype] * (3 if "one_key" in self.delta.values else 1)

    def split(self, x):
        pieces = x.split([math.prod(shape) for shape in self.parts.values()], -1)
        return {
            name: piece.unflatten(-1, shape) for (name, shape), piece in zip(self.parts.items(), pieces, strict=True)
        }


@dataclass(frozen=True)
class Request:
    length: int
    source: int = 0
    destination: int = 0
    kept: int = -1
    provisional: bool = True
    parents: tuple[int, ...] = ()  # of each token, if it is a tree
    checkpoints: dict[int, int] = field(default_factory=dict)

    def masks(self):
        masks = []
        for t, parent in enumerate(self.parents):
            masks.append(1 << t | (masks[parent] if parent >= 0 else 0))
        return masks or [-1] * self.length


class Engine:
    """A slot of the model is a list of (state, last inputs): the final one, and that after each provisional token."""

    def __init__(self, target, layer):
        self.target, self.layer, self.weights = target, layer, {}
        self.memory = memory = Memory(
            Case("kvcache", (), layout=layer.layout, index_dtype=layer.index_dtype), target.device
        )
        states = torch.randn(layer.slots, layer.heads, *layer.dims) * layer.sizes[1]
        states = states.to(layer.dtype if layer.narrow_pool else torch.float32)
        history = torch.randn(layer.slots, layer.channels, max(layer.width - 1, 0)).to(layer.dtype)
        self.written = [memory.place(states.mT if layer.transposed else states, CANARY)]
        self.pools = {"state": self.written[0].mT if layer.transposed else self.written[0]}
        if layer.width and (layer.drafts is None or layer.extras):
            self.written.append(memory.place(history.mT if layer.transposed else history, CANARY))
            self.pools["conv_state"] = self.written[1].mT if layer.transposed else self.written[1]
        else:
            history.zero_()
        if layer.drafts is not None:
            size = rapt.recent_bytes(
                layer.heads, layer.key_heads, *layer.dims, layer.dtype, conv_width=layer.width, drafts=layer.drafts,
                channel_gates=bool(layer.delta and layer.delta.gate == "channel"),
            )  # fmt: skip
            self.pages = torch.zeros(layer.slots, size + 32, dtype=torch.uint8, device=target.device)
            self.pools["recent"] = self.pages[:, 16:-16]
        self.model = [[(state.double(), inputs.double())] for state, inputs in zip(states, history, strict=True)]
        self.make_weights()

    def make_weights(self):
        layer, weights = self.layer, self.weights
        dtype = torch.float32 if layer.extras else layer.dtype
        if layer.width:
            weights["conv_weight"] = (torch.randn(layer.channels, layer.width) / 2).to(dtype)
        if layer.width and layer.extras:
            weights["conv_bias"] = torch.randn(layer.channels).to(dtype) * min(layer.sizes[0], 1)
        if layer.norm and layer.delta:
            weights["norm_weight"] = (torch.randn(layer.dims[1]) + 1).to(dtype)
        if not layer.delta:
            weights["A"] = -(2 * torch.randn(layer.heads)).exp().to(dtype)
            weights |= {name: torch.randn(layer.heads).to(dtype) for name in ("D", "dt_bias")}

    def tokens(self, count):
        """Each has a row for each token. The rest are fixed by the first call."""
        layer = self.layer
        x = torch.randn(count, layer.channels).to(layer.dtype)
        parts = layer.split(x)
        parts["v"] *= layer.sizes[0]
        if not layer.delta:
            return {
                "x": x,
                "dt": (torch.randn(count, layer.heads) - 2).to(torch.float32 if layer.extras else layer.dtype),
            }
        keys, gates = delta_inputs(layer.delta, parts["k"], layer.heads)
        parts["k"].copy_(keys.clone())
        tokens = {name: gate for name in ("g", "beta") if (gate := gates.pop(name)) is not None} | {"x": x}
        self.weights = gates | self.weights
        return tokens | ({"norm_gate": (2 * torch.randn_like(parts["v"])).contiguous()} if layer.norm else {})

    def call(self, requests, tokens, packed=True, spare=0):
        """Returns the output of the tokens, which are the requests' one after another, and then the spare ones."""
        layer, target, memory = self.layer, self.target, self.memory
        shape = (len(tokens["x"]),) if packed else (len(requests), len(tokens["x"]) // max(len(requests), 1))

        def place(x):
            x = x.unflatten(0, shape)
            return memory.place(x) if x.ndim > len(shape) + 1 else memory.place(x[..., None])[..., 0]

        def for_each_token(values, rest):
            return torch.tensor([*values, *[rest] * spare], dtype=torch.int64).view(shape)

        given = {name: place(x) for name, x in (tokens | layer.split(tokens["x"])).items() if name != "x"}
        out = memory.place(torch.full(given["v"].shape, CANARY, dtype=layer.dtype), CANARY)
        self.written.append(out)
        given |= {name: target.to(x) for name, x in self.weights.items()} | self.pools
        if any(r.checkpoints for r in requests):
            slots = (r.checkpoints.get(t, -1) for r in requests for t in range(r.length))
            given["checkpoint_indices"] = memory.indices(for_each_token(slots, layer.slots))
        if layer.drafts is not None:
            given |= {"drafts": layer.drafts, "batch_invariant": layer.invariant}
        if any(r.parents for r in requests):
            given["tree_mask"] = target.to(for_each_token((mask for r in requests for mask in r.masks()), 7))
        if any(r.kept != -1 for r in requests):
            given["kept"] = target.tensor([r.kept for r in requests], torch.int64)
        if not all(r.provisional for r in requests):
            given["provisional"] = target.tensor([r.provisional for r in requests], torch.bool)
        if layer.delta:
            given |= {"g": given.get("g"), "norm_activation": layer.norm or "silu"}
        else:
            given |= {
                "x": given.pop("v"),
                "B": given.pop("k"),
                "C": given.pop("q"),
                "dt_softplus": True,
                "dt_limit": (0.01, 0.9),
            }
        (rapt.gated_delta_rule if layer.delta else rapt.mamba2)(
            **given, initial_state_indices=memory.indices([r.source for r in requests]),
            final_state_indices=memory.indices([r.destination for r in requests]),
            cu_seqlens=memory.indices(offsets([r.length for r in requests])) if packed else None, out=out,
            provider=target.provider,
        )  # fmt: skip
        return out.cpu().flatten(0, -3)

    def advance(self, before, token):
        """The model of one token. Gives its output, and what follows it."""
        layer, (state, history) = self.layer, before
        weights = {name: x.double() if isinstance(x, torch.Tensor) else x for name, x in self.weights.items()}
        x = token["x"].double()
        if layer.width:
            inputs = torch.cat([history, x.T], 1)
            x, history = (
                silu((inputs * weights["conv_weight"]).sum(1) + weights.get("conv_bias", 0))[None],
                inputs[:, 1:],
            )
        q, k, v = map(layer.split(x.to(layer.dtype).double()).get, "qkv")
        if not layer.delta:
            step = softplus(token["dt"].double() + weights["dt_bias"]).clamp(0.01, 0.9)[..., None]
            q, k = (y.repeat_interleave(3, 1) for y in (q, k))
            [(out, state)] = steps(q, k, v * step, (step * weights["A"][:, None]).exp(), None, state)
            return out + weights["D"][:, None] * v[0], (state, history)
        gates = {name: y for name, y in weights.items() if not name.startswith(("conv_", "norm_"))}
        q, k, decay, beta = exact_delta_inputs(q, k, token.get("g"), token["beta"], **gates)
        [(out, state)] = steps(q, k, v, decay, beta, state)
        out = out * layer.dims[0] ** -0.5
        if layer.norm:
            gate = token["norm_gate"][0].double()
            out = oracle.normed(out, weights["norm_weight"], 1e-6) * (
                silu(gate) if layer.norm == "silu" else gate.sigmoid()
            )
        return out, (state, history)

    def read(self, slot, kept):
        if slot < 0:
            return tuple(map(torch.zeros_like, self.model[0][0]))
        versions = self.model[slot]
        return versions[0] if len(versions) == 1 else versions[-1 if kept == -1 else kept.bit_length()]

    def step(self, *requests, tokens=None, packed=True, spare=0):
        """Checks the outputs, and that only the named slots have changed."""
        bounds, layer = offsets([r.length for r in requests]), self.layer
        tokens, before = tokens or self.tokens(bounds[-1] + spare), {name: x.clone() for name, x in self.pools.items()}
        out, written = self.call(requests, tokens, packed, spare), {}
        rapt.check()
        assert (out[bounds[-1] :] == 0).all()
        for r, first in zip(requests, bounds, strict=False):
            versions, exact = [self.read(r.source, r.kept)], torch.empty(r.length, *out.shape[1:], dtype=torch.float64)
            for t in range(r.length):
                parent = versions[r.parents[t] + 1 if r.parents else t]
                exact[t], after = self.advance(parent, {name: x[first + t, None] for name, x in tokens.items()})
                versions.append(after)
                written[r.checkpoints.get(t, -1)] = [after]
            is_provisional = r.provisional and layer.drafts is not None and r.length <= layer.drafts + 1
            written[r.destination] = versions if is_provisional else versions[-1:]
            assert_close(out[first : first + r.length], exact, layer.dtype, layer.tolerance)
        self.model = [written.get(slot, versions) for slot, versions in enumerate(self.model)]
        for name, pool in self.pools.items():
            is_read_only = name == "conv_state" and "recent" in self.pools
            unnamed = [slot for slot in range(layer.slots) if slot not in written or is_read_only]
            assert oracle.same_bits(pool[unnamed], before[name][unnamed]), name
        return out

    def assert_pools(self, kept=None):
        """Settles a copy of every slot, with `kept` for some, and compares it with the model."""
        layer, kept = self.layer, [(kept or {}).get(slot, 0) for slot in range(self.layer.slots)]
        pools = {name: x.clone() for name, x in self.pools.items()}
        self.memory.assert_only_written(*self.written)
        if "recent" in pools:
            assert not self.pages[:, :16].any() and not self.pages[:, -16:].any()
            if layer.width and "conv_state" not in pools:
                pools["conv_state"] = self.target.to(
                    torch.zeros(layer.slots, layer.channels, layer.width - 1, dtype=layer.dtype)
                )
            slots = self.target.tensor([*range(layer.slots), -1])
            rapt.settle_states(
                **pools, slots=slots, kept=self.target.tensor([*kept, 5], torch.int64), provider=self.target.provider
            )
            rapt.check()
        for slot in range(layer.slots):
            state, history = self.read(slot, kept[slot])
            assert_close(pools["state"][slot], state, layer.dtype, layer.tolerance)
            assert not layer.width or torch.equal(pools["conv_state"][slot].cpu().double(), history)


def check_layer(target, layer, *calls):
    """Each call is a list of requests."""
    engine = Engine(target, layer)
    for requests in calls:
        engine.step(*requests, packed=len({r.length for r in requests}) > 1)
    engine.assert_pools()


def check_conv(target, requests, *, channels=24, width=4, dtype=torch.bfloat16, activation="silu", extras=False,
               layout="plain", packed=True, spare=0, slots=6, size=1.0):  # fmt: skip
    """With `extras` it has a bias, weights in fp32, and a pool whose channels are contiguous."""
    memory, bounds = Memory(Case("kvcache", (), layout=layout), target.device), offsets([r.length for r in requests])
    shape = (bounds[-1] + spare,) if packed else (len(requests), bounds[-1] // max(len(requests), 1))
    x, before = (
        (torch.randn(*shape, channels) * size).to(dtype),
        (torch.randn(slots, channels, width - 1) * size).to(dtype),
    )
    weight, bias = torch.randn(channels, width).to(torch.float32 if extras else dtype), torch.randn(channels)
    out, pool = memory.place(torch.full_like(x, CANARY), CANARY), memory.place(before.mT if extras else before, CANARY)
    named = [r.checkpoints.get(t, -1) for r in requests for t in range(r.length)] + [slots] * spare
    rapt.causal_conv(
        memory.place(x), target.to(weight), pool.mT if extras else pool, memory.indices([r.source for r in requests]),
        memory.indices([r.destination for r in requests]), bias=target.to(bias) if extras else None,
        activation=activation,
        cu_seqlens=memory.indices(bounds) if packed else None, out=out, provider=target.provider,
        checkpoint_indices=memory.indices(torch.tensor(named).view(shape))
        if any(r.checkpoints for r in requests) else None,
    )  # fmt: skip
    rapt.check()
    memory.assert_only_written(out, pool)
    x, out, after = x.flatten(0, -2), out.cpu().flatten(0, -2), before.clone()
    assert (out[bounds[-1] :] == 0).all()
    for r, first in zip(requests, bounds, strict=False):
        inputs = torch.cat([before[r.source] * (r.source >= 0), x[first : first + r.length].T], 1)
        for t, slot in [*sorted(r.checkpoints.items()), (r.length - 1, r.destination)]:
            if slot >= 0:
                after[slot] = inputs[:, t + 1 : t + width]
        if r.length:
            terms = inputs.double().unfold(1, width, 1) * weight.double()[:, None]
            sums, bound = (
                (terms.sum(2) + bias.double()[:, None] * extras).T,
                (terms.abs().sum(2) + bias.abs()[:, None]).T,
            )
            exact, info = silu(sums) if activation else sums, torch.finfo(dtype)
            error = (out[first : first + r.length] - exact).abs()
            assert (error <= info.eps / 2 * (exact.abs() + info.tiny) + 5e-7 * bound).all()
    assert torch.equal((pool.mT if extras else pool).cpu(), after)
