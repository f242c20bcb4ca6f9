"""A context across gloo processes. Each rank makes the whole problem from one seed, and takes its share."""

import datetime
import math
from types import SimpleNamespace

import oracle
import pytest
import rapt
import torch
import torch.distributed as dist
from rapt import distributed
from rapt.integrations.vllm.layer import Layer, Step
from rapt.integrations.vllm.shards import Shard

KEYS = {2: [0, 90], 4: [37, 0, 1, 150]}  # of each rank


def share(x, rank, counts):
    return x.split(counts, 1)[rank]


def check_softmax(rank, counts, group):
    for dtype in (torch.float32, torch.bfloat16):
        q, sinks = torch.randn(2, 1, 4, 32).to(dtype), torch.randn(4)
        k, v = torch.randn(2, 2, sum(counts) + 1, 2, 32).to(dtype)
        caches = torch.full((2, 2, 160, 2, 32), math.nan, dtype=dtype)
        caches[:, :, : counts[rank]] = torch.stack([share(x[:, :-1], rank, counts) for x in (k, v)])
        new = (k[:, -1:], v[:, -1:]) if rank == len(counts) - 1 else ()
        out, lse = distributed.flash_attn_with_kvcache(
            q, *caches, *new, cache_seqlens=counts[rank], causal=True, softcap=5.0, sinks=sinks, group=group,
            return_softmax_lse=True,
        )  # fmt: skip
        for b in range(2):
            oracle.assert_attention(out[b], q[b], k[b], v[b], softcap=5.0, sinks=sinks)
            assert (lse[b].T - oracle.attend(q[b], k[b], v[b], softcap=5.0, sinks=sinks)[1]).abs().max() < 1e-3
        outs = [torch.empty_like(out) for _ in counts]
        dist.all_gather(outs, out, group)
        assert all(torch.equal(x, out) for x in outs)


def check_lightning(rank, counts, group):
    tokens, slope, start = torch.randn(3, 2, sum(counts), 3, 16), torch.rand(3) / 10, torch.randn(2, 3, 16, 16)
    out, state = distributed.lightning_attn(*(share(x, rank, counts) for x in tokens), slope, start, group=group)
    end, slots = sum(counts[: rank + 1]), torch.arange(2)
    expected = rapt.lightning_attn(*tokens[:, :, :end], slope, start, slots, slots, provider="reference")
    torch.testing.assert_close((out, state), (expected[:, end - counts[rank] :], start), rtol=1e-4, atol=1e-3)


def check_vllm_shards(rank, ranks, group):
    """A chunk, a decode of whose keys one rank has all, a new prompt, and padding."""
    lengths, counts, sinks = (70, 2, 5, 0), (9, 1, 5, 0), torch.randn(ranks, 3)[rank]
    q, rows = torch.randn(ranks, 17, 3, 32)[rank], torch.randn(4, 70, 1, 64)
    new = torch.cat([*(x[n - m : n] for x, n, m in zip(rows, lengths, counts, strict=True)), rows[3, :2]])
    step = Step(
        15, 9, torch.tensor([0, *counts]).cumsum(0), 70, torch.tensor(lengths), torch.arange(12).view(4, 3), None, True
    )
    for turn in (1, 16):
        cache = torch.full((4, 48, 1, 64), math.nan)
        for b, n in enumerate(lengths):
            own = rows[b, :n][torch.arange(n) // turn % ranks == rank]
            cache[b, : len(own)] = own
        shard = Shard(group or dist.group.WORLD, SimpleNamespace(cp_kv_cache_interleave_size=turn))
        layer, pages = Layer(32, 0.3, sinks=sinks), cache.view(12, 1, 16, 64)
        out = shard.attend(layer, [q, *new.chunk(2, -1)], pages, step, (None, None), shard.earlier_keys(step))
        assert (out[15:] == 0).all()
        for b in range(3):
            own = slice(*step.query_start_loc[b : b + 2])
            oracle.assert_attention(
                out[own], q[own], *rows[b, : lengths[b]].chunk(2, -1), scale=0.3, causal=True, sinks=sinks
            )


def check_one_rank_failing(rank, group):
    x = torch.ones(1, 1, 1, 8)
    for call in (
        lambda: distributed.flash_attn_with_kvcache(x, x, x, cache_seqlens=1 if rank else 5, group=group),
        lambda: distributed.lightning_attn(x, x, x, torch.ones(1 if rank else 5), group=group)[0],
    ):
        if rank:
            assert call().isnan().all()
        else:
            with pytest.raises(ValueError, match=r"cache_seqlens|slope"):
                call()


def work(rank, size, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), size, rank)
    # Of four, the last two also form a group, in which their ranks differ.
    for group in [None, dist.new_group([2, 3])] if size == 4 else [None]:
        if dist.get_rank(group) >= 0:
            torch.manual_seed(0)
            check_softmax(dist.get_rank(group), KEYS[dist.get_world_size(group)], group)
            check_lightning(dist.get_rank(group), KEYS[dist.get_world_size(group)], group)
            check_vllm_shards(dist.get_rank(group), dist.get_world_size(group), group)
            check_one_rank_failing(dist.get_rank(group), group)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("size", KEYS)
def test_ranks(size, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(work, (size, tmp_path / "store"), size)


@pytest.mark.parametrize(
    "option",
    [{"causal": True}, {"window_size": (4, -1)}, {"attention_chunk": 8}, {"alibi_slopes": torch.ones(1)},
     {"tree_mask": torch.ones(1, 2)}, {"key_indices": torch.ones(1, 1, 1, 2)}, {"rotary_cos": torch.ones(4, 4)}],
    ids=lambda option: next(iter(option)),
)  # fmt: skip
def test_masks_that_need_positions_are_refused(option):
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(NotImplementedError, match=f"{next(iter(option))}.* needs the keys' positions"):
        distributed.flash_attn_with_kvcache(x, x, x, **option)
