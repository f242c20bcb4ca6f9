"""Attention as its formula, sharing nothing with the library, and the accuracy rule."""

import math

import torch

HANDFUL = 8


def positions(q_len, k_len, tree=None):
    """Of the queries and of the keys. `tree` is booleans [Lq, Lq]."""
    own = k_len - q_len + (torch.arange(q_len) if tree is None else tree.sum(1) - 1)
    return own, torch.cat([torch.arange(k_len), own])[
        torch.arange(k_len) + q_len * (torch.arange(k_len) >= k_len - q_len)
    ]


def visible(q_len, k_len, causal=False, window=(-1, -1), chunk=0, tree=None):
    """[Lq, Lk], and each query's distance to each key."""
    if tree is not None and q_len > 64:
        causal, tree = True, None
    standing, key = positions(q_len, k_len, tree)
    standing, key = standing[:, None], key[None, :]
    ahead = key - standing
    left, right = window[0], 0 if causal and tree is None else window[1]
    mask = torch.ones(q_len, k_len, dtype=torch.bool)
    if tree is not None:
        mask = torch.cat([mask, tree], 1)[:, q_len:]
    if left >= 0:
        mask = mask & (ahead >= -left)
    if right >= 0:
        mask = mask & (ahead <= right)
    if chunk:
        mask = mask & (key // chunk == standing // chunk)
    return mask, ahead.abs()


def weigh(q, k, dtype, *, scale=None, softcap=0.0, slopes=None, sinks=None, counts=None, bias=None, **masks):
    """The weights, [H, Lq, Lk], and the scores with the sinks behind them. Each key is taken `counts` times."""
    q, k = by_head(q, dtype), by_head(k, dtype)
    scores = product(q, k.transpose(1, 2)) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    mask, distance = visible(q.shape[1], k.shape[1], **masks)
    if slopes is not None:
        scores = scores - (slopes.cpu().double()[:, None, None] * distance).to(dtype)
    if bias is not None:
        mask, scores = mask & (bias != -math.inf), scores + bias.to(dtype)
    if counts is not None:
        counts = counts.repeat_interleave(len(q) // len(counts), 0)
        mask, scores = mask & (counts > 0), scores + counts.to(torch.promote_types(dtype, torch.float32)).log()
    scores = scores.masked_fill(~mask, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.cpu().to(dtype)[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return torch.softmax(scores, -1)[..., : k.shape[1]].masked_fill(~mask, 0).to(dtype), scores


def count_keys(entries, block, k_len):
    """From [Lq, heads, n] to [heads, Lq, Lk]."""
    counts = torch.zeros(*entries.shape[:2], k_len // block + 2, dtype=torch.long)
    counts.scatter_add_(2, entries.clamp_min(-1) + 1, torch.ones_like(entries))
    return counts[..., 1:].repeat_interleave(block, 2)[..., :k_len].transpose(0, 1)


def by_head(x, dtype):
    return x.cpu().to(dtype).transpose(0, 1)


def attend(q, k, v, dtype=torch.float64, **options):
    """One sequence, [L, heads, D], with every step in `dtype`. Returns out and the LSE, [Lq, H]."""
    weights, scores = weigh(q, k, dtype, **options)
    out = product(weights, by_head(v, dtype))
    return out.transpose(0, 1), torch.logsumexp(scores.double(), -1).transpose(0, 1)


def attend_with_bounds(q, k, v, dtype, **options):
    """The exact out and LSE, and the errors that rounding alone can give each: of the scores in fp32, and of the
    weights and the output in `dtype`. With large scores the plain formula is too far off to be a yardstick."""
    weights, scores = weigh(q, k, torch.float64, **options)
    scale, info, lse = options.get("scale") or q.shape[-1] ** -0.5, torch.finfo(dtype), scores.logsumexp(-1)
    q, k, v = (by_head(x, torch.float64) for x in (q, k, v))
    sizes = product(q.abs(), k.abs().mT) * abs(scale) + scores[..., : k.shape[1]].abs()
    sizes = sizes.masked_fill(weights < 1e-30, 0)
    largest = torch.cat([sizes, lse.abs().nan_to_num(posinf=0)[..., None]], -1).amax(-1)
    score_error = 4 * torch.finfo(torch.float32).eps * largest + 2e-6
    out_error = (info.eps + 2 * score_error[..., None]) * product(weights, v.abs())
    all_values = v.abs().sum(1, keepdim=True).repeat_interleave(len(q) // len(v), 0)
    out_error += max(info.tiny * info.eps, 1e-30) * (1 + all_values)  # weights that underflow
    return [x.transpose(0, 1) for x in (product(weights, v), lse, out_error, score_error + 1e-4)]


def assert_within(out, lse, exact, exact_lse, out_error, lse_error):
    for name, got, wanted, most in (("out", out, exact, out_error), ("lse", lse, exact_lse, lse_error)):
        excess = ((got.double() - wanted).abs() / most).masked_fill(got == wanted, 0)
        assert (excess <= 1).all(), f"{name} is {excess.max():.3g} bounds off, first at {(~(excess <= 1)).nonzero()[0]}"


def product(a, b):
    """[H, M, K] by [Hk, K, N], as torch's 16-bit product has it, fp32 sums rounded once, without its slow path on
    older processors."""
    grouped = a.unflatten(0, (len(b), -1)).flatten(1, 2)
    result = grouped @ b if a.dtype == torch.float64 else (grouped.float() @ b.float()).to(a.dtype)
    return result.view(*a.shape[:2], b.shape[2])


def quantise(x, descale):
    """[L, heads, D] with a descale for each head."""
    return (x.float() / descale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)


def quantise_groups(x, groups, rounds=False):
    """[..., D] with a scale for each group of channels. Returns both."""
    x = x.float().unflatten(-1, (groups, -1))
    scales = x.abs().amax(-1) / 448
    scales = scales.log2().ceil().exp2() if rounds else scales
    return (x / scales.masked_fill(scales == 0, 1)[..., None]).clamp(-448, 448).flatten(-2).to(
        torch.float8_e4m3fn
    ), scales


def dequantise_groups(x, scales):
    return x.double() * scales.repeat_interleave(x.shape[-1] // scales.shape[-1], -1)


def assert_within_fp8(out, exact):
    """The rule for queries in FP8."""
    assert (out.cpu().double() - exact).norm() <= 4e-2 * exact.norm()


def normed(x, weights, eps):
    x = x.double()
    return (x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weights).float()


def turn(x, cos, sin, positions, interleaved):
    """Rotary embedding of [L, heads, D], in fp32 and rounded once."""
    pairs = cos.shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    c, s = cos[positions].float()[:, None], sin[positions].float()[:, None]
    turned = x.float().clone()
    turned[..., first] = x[..., first].float() * c - x[..., second].float() * s
    turned[..., second] = x[..., first].float() * s + x[..., second].float() * c
    return turned.to(x.dtype)


def assert_accurate(out, exact, plain):
    """`exact` is the formula in float64 and `plain` the formula in out's type."""
    assert out.shape == exact.shape
    if not out.numel():
        return
    out = out.cpu()
    error = (out.double() - exact).abs().flatten()
    assert error.isfinite().all(), f"{(~error.isfinite()).sum()} of {error.numel()} elements are not finite"
    if out.dtype == torch.float32:
        assert error.max() <= 2e-5
        return
    info = torch.finfo(out.dtype)
    step = info.eps * torch.exp2(exact.abs().clamp_min(info.tiny).log2().floor()).flatten()
    worst = error.topk(min(HANDFUL, error.numel())).indices
    error[worst] = (error[worst] - step[worst]).clamp_min(0)
    yardstick = (plain.double() - exact).abs()
    assert error.max() <= 2 * yardstick.max() + 1e-5
    assert error.mean() <= 1.5 * yardstick.mean()


def assert_attention(out, q, k, v, **options):
    """Checks one sequence."""
    assert_accurate(out, attend(q, k, v, **options)[0], attend(q, k, v, out.dtype, **options)[0])


def bits(x):
    return x.cpu().contiguous().view({1: torch.int8, 2: torch.int16, 4: torch.int32}[x.element_size()])


def same_bits(a, b):
    return torch.equal(bits(a), bits(b))
