"""The vLLM plug-in's layers, on tensors laid out as vLLM's. The scripts vllm_*.py run them inside vLLM."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import logging
import math
import sys
import types

import oracle
import pytest
import rapt
import torch
from rapt.integrations import vllm
from rapt.integrations.vllm import delta, faults, indexer, interfaces, kinds, pages, refusals, requests, runs, shards
from rapt.integrations.vllm.layer import CompressedLayer, LatentLayer, Layer, Step

PAGE, DIM = 16, 64


class Batch:
    """A chunk, a decode and padding, in buffers that a graph may hold. Block 0 is vLLM's null block."""

    def __init__(self, here, layer, head_major, is_one_call=False):
        self.here, self.layer, self.is_one_call = here, layer, is_one_call
        size = pages.token_bytes(layer.format, DIM, DIM) if layer.format in pages.SMALL.values() else 2 * DIM
        cache = torch.full((9, 2, PAGE, size), 255, dtype=torch.uint8)
        cache = here.to(cache.bfloat16() * math.nan if layer.format == "auto" else cache)
        self.cache = cache if head_major else cache.transpose(1, 2).contiguous().transpose(1, 2)
        self.scales = (here.tensor(0.5, torch.float32), here.tensor(0.25, torch.float32))
        self.qkv, self.out = here.randn(64, 12, DIM), here.randn(64, 8, DIM)
        table = here.tensor([[3, 1, 8, 5], [7, 2, 0, 0], [0, 0, 0, 0]])
        self.step = Step(
            60, 60, here.tensor([0] * 4), 64, here.tensor([0] * 3), table, here.tensor([0] * 60, torch.int64), True
        )
        self.history = [self.qkv[:0], self.qkv[:0]]

    def prepare(self, counts):
        self.qkv.copy_(self.here.randn(64, 12, DIM))
        slots = []
        for b, new in enumerate(self.qkv[: sum(counts)].split(counts)):
            positions = range(len(self.history[b]), len(self.history[b]) + len(new))
            slots += [int(self.step.block_table[b, i // PAGE]) * PAGE + i % PAGE for i in positions]
            self.history[b] = torch.cat([self.history[b], new])
        self.step.slot_mapping.copy_(torch.tensor(slots + [-1] * (60 - len(slots))))
        self.step.query_start_loc.copy_(torch.tensor([0, *counts, 0]).cumsum(0))
        self.step.seq_lens.copy_(torch.tensor([*map(len, self.history), 0]))

    def run(self):
        q, k, v = self.qkv.split([8, 2, 2], 1)
        if self.is_one_call:
            stored = self.step.stored_lengths()
            self.layer.run(q, self.cache, self.out, self.step, self.scales, k=k, v=v, cache_seqlens=stored)
            return
        self.layer.store(k, v, self.cache, self.step.slot_mapping, self.scales)
        self.layer.attend(q, self.cache, self.out, self.step, self.scales)

    def assert_right(self, counts, **options):
        for out, tokens in zip(self.out[: sum(counts)].split(counts), self.history, strict=True):
            q, k, v = tokens.split([8, 2, 2], 1)
            if self.layer.format == "fp8":
                k, v = (
                    (x / s).to(torch.float8_e4m3fn).to(x.dtype) * s for x, s in zip((k, v), self.scales, strict=True)
                )
            if self.layer.format in pages.PLAIN:
                oracle.assert_attention(out, q[-len(out) :], k, v, scale=0.1, causal=True, **options)
                continue
            cache = rapt.allocate_cache(1, len(k), 2, DIM, self.layer.format, like=k)
            cache |= (
                dict(zip(("k_descale", "v_descale"), self.scales, strict=True)) if self.layer.format == "nvfp4" else {}
            )
            slots = self.here.tensor([*range(len(k))])
            rapt.write_cache(k=k, v=v, slots=slots, **cache)
            k, v = rapt.read_cache(slots=slots, dtype=torch.float32, **cache)
            exact, _ = oracle.attend(q[-len(out) :], k, v, scale=0.1, causal=True, **options)
            assert (out.cpu() - exact.cpu()).norm() <= 1e-2 * exact.cpu().norm()
        assert not self.out[sum(counts) :].any()


@pytest.mark.parametrize("head_major, is_one_call", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("format", ["auto", "fp8", *pages.SMALL.values()])
def test_steps(here, head_major, is_one_call, format):
    sinks, slopes = here.randn(8), torch.rand(8)
    batch = Batch(here, Layer(DIM, 0.1, 20, 30.0, slopes, sinks, format), head_major, is_one_call)
    run = batch.run
    for number, counts in enumerate(([40, 17], [13, 1], [1, 1])):
        batch.prepare(counts)
        if number == 1:
            batch.step.block_table[0, 0] = 0  # behind the window, so vLLM has freed it
        if number == 1 and here.device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                batch.run()
            run = graph.replay
        run()
        batch.assert_right(counts, window=(19, 0), softcap=30.0, sinks=sinks, slopes=slopes)


def test_a_dummy_step_appends_nothing(here):
    """Its table is left from an earlier step, and only its slots say that it is none."""
    batch = Batch(here, Layer(DIM, 0.1), True, is_one_call=True)
    batch.prepare([3, 1])
    batch.step.slot_mapping.fill_(-1)
    batch.run()
    assert batch.cache.isnan().all() and not batch.out.any()


def test_small_formats_have_the_bytes_of_vllms_own():
    assert [pages.token_bytes(format, 128, 128) for format in pages.SMALL.values()] == [264, 200, 136, 144]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)])
@pytest.mark.parametrize("format", pages.SMALL.values())
def test_a_block_holds_all_of_its_tokens(order, format):
    """vLLM copies, zeroes and sends whole blocks."""
    shape = (3, 2, PAGE, pages.token_bytes(format, 128, 64))
    cache = torch.empty_permuted(shape, order, dtype=torch.uint8).zero_()
    for plane in pages.planes(cache, format, 128, 64).values():
        plane[1].view(torch.uint8).add_(1)
    assert (cache[1] == 1).all() and not cache[::2].any()


def test_queries_in_fp8(here):
    batch, scale = Batch(here, Layer(DIM, 0.1, format="fp8"), False), here.tensor(0.125, torch.float32)
    batch.prepare([40, 17])
    q = (batch.qkv[:, :8] / scale).to(torch.float8_e4m3fn)
    batch.qkv[:, :8] = q.bfloat16() * scale
    batch.run()
    expected = batch.out.cpu().double()
    batch.layer.attend(q, batch.cache, batch.out.zero_(), batch.step, batch.scales, scale)
    oracle.assert_within_fp8(batch.out, expected)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_latent_step(here, is_fp8):
    """Two requests that share a prefix, and one of padding."""
    layer, scale = LatentLayer(512, 0.05, is_fp8), here.tensor(0.5, torch.float32)
    rows, q = here.randn(170, 576).to(torch.float8_e4m3fn).bfloat16(), here.randn(5, 4, 576)
    cache = here.to(
        torch.full((12, PAGE, 576), 255, dtype=torch.uint8)
        if is_fp8
        else torch.full((12, PAGE, 576), math.nan).bfloat16()
    )
    layer.store(rows[:, :512], rows[:, None, 512:], cache, here.to(torch.arange(170) + PAGE), scale)
    table = here.tensor([[*range(1, 11)], [*range(1, 10), 11], [0] * 10])
    step = Step(4, 3, here.tensor([0, 3, 4, 4]), 160, here.tensor([160, 154, 0]), table, None, True, True)
    out = layer.attend(*q.tensor_split([512], -1), cache, step, scale)
    for tokens, keys in ((slice(0, 3), rows[:160, None]), (slice(3, 4), torch.cat([rows[:144], rows[160:]])[:, None])):
        oracle.assert_attention(out[tokens], q[tokens], keys, keys[..., :512], scale=0.05, causal=True)


def test_sparse_step(here):
    """A chunk and a decode, of which earlier steps stored the keys. FP8 holds these numbers exactly."""
    q, k = (here.to(7 * torch.randint(-1, 2, shape).bfloat16()) for shape in ((60, 4, 128), (60, 128)))
    weights, chosen = here.to(torch.randint(-2, 3, (60, 4)).float()), here.to(torch.full((64, 8), -7).int())
    (codes, scales), rows = indexer.quantise(q.view(-1, 128), 128), here.randn(60, 576)
    index_cache, cache = here.to(torch.full((6, PAGE, 132), 255).byte()), here.randn(6, PAGE, 576) * math.nan
    table, slots = here.tensor([[4, 1, 2], [5, 3, 0]]), [*range(64, 80), *range(16, 40), *range(80, 96), *range(48, 52)]
    layer, queries, scale = LatentLayer(512, 0.05), here.randn(4, 4, 576), here.tensor(1.0, torch.float32)
    layer.store(rows[:, :512], rows[:, None, 512:], cache, here.tensor(slots), scale)
    for tokens, ends, lengths in (
        ([*range(37), *range(40, 59)], [37, 56], [37, 19]),
        ([37, 38, 39, 59], [3, 4], [40, 20]),
    ):
        own_slots = here.tensor([slots[i] for i in tokens])
        step = Step(ends[1], ends[0], here.tensor([0, *ends]), 40, here.tensor(lengths), table, own_slots, True)
        scaled = weights * scales.view(60, 4)
        indexer.store(k[tokens], index_cache, step)
        indexer.choose(codes.view(60, 4, 128)[tokens], scaled[tokens], index_cache, step, chosen)
    out = layer.attend(*queries.tensor_split([512], -1), cache, step, scale, chosen[:4, None])
    for i, token in enumerate(tokens):
        seen = slice(token // 40 * 40, token + 1)
        scores = weights[token].double() @ (q[token].double() @ k[seen].double().T).relu()
        best = scores.sort(descending=True, stable=True).indices[:8].sort().values
        assert chosen[i].tolist() == best.tolist()
        keys = rows[seen][best, None]
        oracle.assert_attention(out[i : i + 1], queries[i : i + 1], keys, keys[..., :512], scale=0.05)


def in_blocks(here, codes, scales, lengths, page, freed=0):
    """Each request's rows of bytes, in shuffled blocks that other layers share. The rest is NaN."""
    columns, width = -(-codes.shape[1] // page), codes.shape[2] + scales.shape[2]
    table, size = torch.randperm(len(codes) * columns).view(-1, columns) + 1, page * width
    pool = torch.full((table.numel() + 1, 2, -(-size // 576) * 576), 255, dtype=torch.uint8)
    for part, x in zip(pool[:, 1, :size].tensor_split([page * codes.shape[2]], 1), (codes, scales), strict=True):
        for b, length in enumerate(lengths):
            rows = torch.arange(length)
            part.unflatten(1, (page, -1))[table[b, rows // page], rows % page] = x[b, :length]
    table[0, :freed] = 0
    return here.to(pool)[:, 1, :size].unflatten(1, (page, width)), here.tensor([*table.tolist(), [0] * columns])


def deepseek_v4_rows(here, lengths, page, freed=0):
    codes = torch.randn(2, max(lengths), 448).to(torch.float8_e4m3fn)
    powers, rope = torch.randint(-3, 2, (2, max(lengths), 8)), torch.randn(2, max(lengths), 64).bfloat16()
    values = torch.cat([(codes.float() * 2.0 ** powers[..., :7].repeat_interleave(64, 2)).bfloat16(), rope], 2)
    rows = torch.cat([codes.view(torch.uint8), rope.view(torch.uint8)], 2)
    return values, *in_blocks(here, rows, (powers + 127).byte(), lengths, page, freed)


@pytest.mark.parametrize("heads", [16, 64])
@pytest.mark.parametrize("ratio", [1, 4, 128])
def test_compressed_step(here, ratio, heads):
    """A chunk that completes rows, a decode and padding, in 64 heads of which a rank may use fewer."""
    lengths, ends, page, count = [770, 131], [5, 6], 256 // ratio, 40
    tokens, window, table = deepseek_v4_rows(here, lengths, 64, freed=9)
    rows, cache, row_table = deepseek_v4_rows(here, [n // ratio for n in lengths], page)
    step = Step(7, 5, here.tensor([0, *ends, 6]), 770, here.tensor([*lengths, 0]), table, None, True)
    q, out, sinks = here.randn(8, 64, 512), here.randn(8, 64, 512), here.to(torch.randn(64) + 3)
    index_q, index_k = (torch.randint(-2, 3, shape).float() for shape in ((8, 64, 128), (2, rows.shape[1], 128)))
    weights, scales = torch.randint(-2, 3, (8, 64)).float(), 2.0 ** torch.randint(-2, 3, (2, rows.shape[1], 1))
    codes = index_k.to(torch.float8_e4m3fn).view(torch.uint8)
    index_cache, index_table = in_blocks(here, codes, scales.view(torch.uint8), [n // ratio for n in lengths], page)
    chosen = here.to(torch.full((8, count), 2**30).int()) if ratio == 4 else None
    choosing = here.to(index_q.to(torch.float8_e4m3fn)), here.to(weights), index_cache

    def run():
        if ratio == 4:
            indexer.choose(*choosing, dataclasses.replace(step, block_table=index_table), chosen, ratio)
        far = (cache, dataclasses.replace(step, block_table=row_table)) if ratio > 1 else None
        layer = CompressedLayer(0.06, 128, ratio)
        layer.attend(q[:, :heads], sinks[:heads], out[:, :heads], (window, step), far, chosen)

    if here.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        run = graph.replay
    run()
    for i, (b, end) in enumerate([*((0, n) for n in range(766, 771)), (1, 131)]):
        seen = torch.arange(end // ratio if ratio > 1 else 0)
        if ratio == 4:
            scores = weights[i] @ (index_q[i] @ (index_k * scales)[b, seen].T).relu()
            seen = scores.sort(descending=True, stable=True).indices[:count].sort().values
            assert chosen[i].tolist() == seen.tolist() + [-1] * (count - len(seen))
        keys = torch.cat([tokens[b, end - 128 : end], rows[b, seen]])[:, None]
        oracle.assert_attention(out[None, i, :heads], q[None, i, :heads], keys, keys, scale=0.06, sinks=sinks[:heads])
    assert not out[6, :heads].any()


def test_runs_give_the_result_of_the_whole_step(here):
    """Decodes, prompts of either side of the count, a chunk after a prompt's end, and padding."""
    queries, lengths, count = [1, 3, 1100, 1700, 40, 1600, 1500, 0], [900, 3, 1100, 1700, 1990, 1600, 1500, 0], 1500
    cut, total = runs.cut(queries, lengths, count, 320), sum(queries)
    assert [(run.is_dense, run.rows.stop - run.rows.start) for run in cut] == [
        (False, 4), (True, 2600), (False, 240), (True, 1500), (False, 100), (True, 1500),
    ]  # fmt: skip
    table, offsets = here.to(torch.arange(8)[:, None]), here.tensor([0, *itertools.accumulate(queries)])
    step = Step(total, max(queries), offsets, max(lengths), here.tensor(lengths), table, None, True)
    # In fp32, since a token's rounding depends on how its prompt is cut.
    q, cache = (here.randn(*shape, 1, 16, dtype=torch.float32) for shape in ((total,), (8, max(lengths))))

    def attend(q, step):
        return rapt.flash_attn_varlen_func(
            q, cache, cache, step.query_start_loc, None, step.max_query_len, None, causal=True,
            block_table=step.block_table, seqused_k=step.seq_lens,
        )  # fmt: skip

    whole, parts = attend(q, step), zip(q.split(queries), cache, lengths, strict=True)
    exact = torch.cat([oracle.attend(x, keys[:n], keys[:n], causal=True)[0] for x, keys, n in parts])
    for run in cut:
        part = run.of(step)
        if run.is_dense:
            part.seq_lens = part.query_start_loc.diff()
        for out in (attend(q[run.rows], part), whole[run.rows]):
            oracle.assert_accurate(out, exact[run.rows], None)


@pytest.mark.parametrize(
    ("queries", "lengths"), [([16384], [16384]), ([4000], [4001]), ([300] * 50, [300] * 50), ([], [])]
)
def test_a_step_with_little_to_gain_is_not_cut(queries, lengths):
    assert not runs.cut(queries, lengths, 2048, 320)


def test_a_draft_resumes_from_its_last_accepted_token():
    """Two tokens of three are accepted, so the next step continues a prefill of two."""
    (q, k, v), (a, b), A_log = torch.randn(3, 1, 4, 2, 8), torch.randn(2, 4, 2), torch.randn(2)
    pool, common = torch.zeros(6, 2, 8, 8), {"use_qk_l2norm_in_kernel": True}

    def step(tokens):
        rows = {"q": q[:, tokens], "k": k[:, tokens], "v": v[:, tokens], "a": a[tokens], "b": b[tokens]}
        gates = {"A_log": A_log, "dt_bias": torch.zeros(2), "initial_state_source": pool}
        return rows | gates | common | {"cu_seqlens": torch.tensor([0, len(tokens)])}

    def verify(tokens, accepted):
        drafts = requests.drafts(len(tokens), step(tokens)["cu_seqlens"], torch.tensor([[3, 1, 2]]), accepted)
        rows = [x[tokens] for x in (q[0], k[0], v[0], a, b)]
        gates = {"A_log": A_log, "dt_bias": torch.zeros(2), "beta_sigmoid": True}
        return drafts.run(rapt.gated_delta_rule, rows, pool, normalize_qk=True, **gates)

    drafted, resumed = verify([0, 1, 2], torch.tensor([1])), verify([3], torch.tensor([2]))
    prompt, _ = delta.prefill(
        query=q[:, :2], key=k[:, :2], value=v[:, :2], g=-A_log.exp() * torch.nn.functional.softplus(a[None, :2]),
        beta=b[None, :2].sigmoid(), initial_state=pool, output_final_state=True, cu_seqlens=torch.tensor([0, 2]),
        head_first=False, initial_state_indices=torch.tensor([5]), **common,
    )  # fmt: skip
    decoded = delta.decode(**step([3]), initial_state_indices=torch.tensor([5]))
    torch.testing.assert_close((drafted[:2], resumed, pool[3]), (prompt[0], decoded[:, 0], pool[5]))


def test_provisional_drafts_stay_in_their_first_slot_and_store_copies_only_near_a_page_end():
    slots, offsets, accepted = torch.arange(1, 9).view(2, 4), torch.tensor([0, 4, 7]), torch.tensor([3, 1])
    copied = requests.near_page_end(torch.tensor([40, 62]), 64, 4)
    own = requests.provisional_drafts(7, offsets, slots, accepted, copied)
    assert own.sources.tolist() == own.destinations.tolist() == [1, 5] and own.options["kept"].tolist() == [7, 1]
    assert own.checkpoints.tolist() == [-1, -1, -1, -1, -1, 6, 7]


def test_a_short_piece_of_a_prompt_is_final_though_vllm_reports_one_accepted_token():
    x, beta, slot = torch.randn(4, 1, 8), torch.rand(4, 1), torch.tensor([0])
    state = torch.zeros(1, 1, 8, 8)
    recent = torch.zeros(1, rapt.recent_bytes(1, 1, 8, 8, x.dtype, drafts=3), dtype=torch.uint8)

    def run(own, rows):
        tokens = [x[rows], x[rows], x[rows], -beta[rows], beta[rows]]
        return own.run(rapt.gated_delta_rule, tokens, state, normalize_qk=True, recent=recent, drafts=3)

    run(requests.beside_drafts(requests.Requests(slot, slot, torch.tensor([0, 3]))), slice(3))
    last = run(requests.provisional_drafts(1, torch.tensor([0, 1]), slot[None], torch.tensor([1]), None), slice(3, 4))
    assert torch.allclose(
        last, run(requests.Requests(slot - 1, slot - 1, torch.tensor([0, 4])), slice(4))[3:], atol=1e-6
    )


def test_a_checkpoint_is_the_state_of_a_shorter_prompt():
    (q, k, v), (g, beta), pool = torch.randn(3, 1, 12, 2, 8), torch.rand(2, 1, 12, 2), torch.zeros(6, 2, 8, 8)

    def prefill(tokens, offsets, slots, **checkpoints):
        delta.prefill(
            query=q[:, tokens], key=k[:, tokens], value=v[:, tokens], g=-g[:, tokens], beta=beta[:, tokens],
            initial_state=pool, output_final_state=True, cu_seqlens=torch.tensor(offsets), head_first=False,
            use_qk_l2norm_in_kernel=True, initial_state_indices=torch.tensor(slots), **checkpoints,
        )  # fmt: skip

    prefill(
        slice(12), [0, 5, 12], [1, 2], checkpoint_offsets=torch.tensor([0, 4]), checkpoint_slots=torch.tensor([0, 3])
    )
    prefill(slice(5, 9), [0, 4], [4])
    torch.testing.assert_close(pool[3], pool[4])
    assert pool[3].any() and not pool[0].any()


def test_padding_touches_no_state():
    """It has the null block, and in a graph of drafts no tokens. The second request drafted fewer than the first."""
    (q, k, v), slopes, pool = torch.randn(3, 8, 2, 8), torch.rand(2), torch.randn(7, 2, 8, 8)
    slots, before = requests.real(torch.tensor([[1, 2, 3], [4, 5, 6], [0, 0, 0], [0, 0, 0]])), pool.clone()
    drafts = requests.drafts(8, torch.tensor([0, 3, 5, 5, 5]), slots, torch.tensor([2, 3, 1, 1]))
    assert drafts.sources.tolist() == [2, 6, -1, -1] and drafts.checkpoints.tolist() == [1, 2, 3, 4, 5, -1, -1, -1]
    with pytest.raises(RuntimeError, match="out of bounds"):
        requests.drafts(8, drafts.offsets, slots, torch.tensor([2, 4, 1, 1]))
    drafts.run(rapt.lightning_attn, [q, k, v], slopes, pool)
    requests.Requests(slots[:, 0], slots[:, 0]).run(rapt.lightning_attn, [q[:4], k[:4], v[:4]], slopes, pool)
    assert (pool != before).flatten(1).any(1).tolist() == [False, *[True] * 5, False]


def test_the_log_names_what_is_taken_and_what_is_left():
    def layer(name, module, is_mla=False):
        backend = type("B", (), {"__module__": module, "is_mla": lambda: is_mla, "is_sparse": lambda: False})
        return type(name, (), {"get_attn_backend": lambda _: backend})()

    ours, theirs = layer("Attention", "rapt.x"), layer("MLAAttention", "vllm.x", True)
    layers = [ours, object(), layer("QwenGatedDeltaNetAttention", "vllm.x"), theirs, ours]
    assert kinds.summary(layers, {"latent": "why"}, True, "1") == (
        "Attention runs on Rapt 1 in these layers: 2 softmax, 1 delta rule. Left to vLLM: 1 latent: why."
    )
    assert (
        kinds.summary(layers[2:3], {}, False, "1")
        == f"Rapt 1 takes no layer. Left to vLLM: 1 delta rule: {kinds.NO_BACKEND}."
    )
    layers[2].left_by_rapt = "its own reason"
    assert kinds.summary(layers[2:3], {"delta rule": "why"}, False, "1").endswith("1 delta rule: its own reason.")


def test_a_fault_fails_its_step_and_every_later_one(here):
    """On a CPU the call itself raises."""
    batch = Batch(here, Layer(DIM, 0.1), False)

    class Worker:
        def step(self):
            batch.run()
            return batch.out.cpu()

    faults.Watch(logging.getLogger(), exits=False).follow(Worker, "step")
    batch.prepare([40, 17])
    assert Worker().step().isfinite().all()
    batch.step.block_table[1, 0] = 99
    with pytest.raises(RuntimeError if here.device == "cuda" else ValueError, match="99"):
        Worker().step()
    batch.step.block_table[1, 0] = 7
    if here.device == "cuda":
        with pytest.raises(RuntimeError, match="the engine stops"):
            Worker().step()


def test_a_worker_among_several_exits_at_a_fault(monkeypatch, caplog):
    def check(wait):
        assert not wait
        raise ValueError("block_table[1, 0] is 99")

    monkeypatch.setattr(rapt, "check", check)
    monkeypatch.setattr(faults.os, "_exit", sys.exit)
    faults.Watch(logging.getLogger(), exits=True).follow(worker := type("Worker", (), {"step": lambda _: 0}), "step")
    with pytest.raises(SystemExit):
        worker().step()
    assert "block_table[1, 0] is 99" in caplog.text


@pytest.mark.parametrize("drafter", [None, "ngram"])
@pytest.mark.parametrize(
    ("architecture", "is_hybrid", "is_cpu", "cause"),
    [
        ("BailingMoeV2_5ForCausalLM", True, False, "Ling or Ring 2.5"),
        ("Qwen3NextForCausalLM", True, True, "a hybrid model on a CPU"),
        ("Qwen3NextForCausalLM", True, False, None),
        ("Qwen3ForCausalLM", False, True, None),
    ],
)
def test_a_drafter_that_gives_wrong_text_stops_the_start(drafter, architecture, is_hybrid, is_cpu, cause):
    model = types.SimpleNamespace(architecture=architecture, is_hybrid=is_hybrid)
    with pytest.raises(NotImplementedError, match=cause) if drafter and cause else contextlib.nullcontext():
        refusals.check(types.SimpleNamespace(model_config=model, speculative_config=drafter), is_cpu)


def test_encoder(here):
    (q, k, v), out = here.randn(3, 30, 2, DIM), here.randn(30, 2, DIM)
    Layer(DIM, 0.1, window=5).encode(q, k, v, out, Step(30, 21, here.tensor([0, 9, 30]), 21, None, None, None, True))
    oracle.assert_attention(out[9:], q[9:], k[9:], v[9:], scale=0.1, window=(4, 4))


def test_a_layer_is_checked_at_start_up(here):
    assert Layer(128, 0.1).check(here.device, torch.bfloat16, 8, 2) is None
    with pytest.raises(NotImplementedError, match=r"heads of 640 .* expected 1 to 576"):
        Layer(640, 0.1).check(here.device, torch.bfloat16, 8, 2)
    with pytest.raises(NotImplementedError, match="on cuda:63"):
        Layer(128, 0.1).check("cuda:63", torch.bfloat16, 8, 2)
    if here.device == "cuda":
        assert "slow kernel" in Layer(100, 0.1).check("cuda", torch.bfloat16, 8, 2)


@pytest.mark.parametrize(
    ("version", "cause"),
    [
        ("0.9.2", "needs 0.32"),
        ("dev", "needs 0.32"),
        ("0.37.0rc1", "vllm.v1.attention.backend.CommonAttentionMetadata"),
    ],
)
def test_another_version_is_refused(monkeypatch, tmp_path, version, cause):
    monkeypatch.setenv("RAPT_VLLM", "1")
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(__version__=version, __file__=tmp_path / "x.py"))
    with pytest.raises(NotImplementedError, match=f"vLLM is {version}, .*{cause}"):
        vllm.register()


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("return x", "return 2 * x", []),
        ("causal: bool", "causal: bool; spans: list = None", ["Metadata"]),
        ("x, out", "out, x", ["Layer.run"]),
        ("x, out", "x, out, *, scale=1", ["Layer.run"]),
        ("self.norm(x)", "self.norm(x) * self.gain", ["Layer.forward"]),
        ("class Layer", "class Other", ["Layer.run", "Layer.forward"]),
    ],
)
def test_a_later_version_starts_unless_an_interface_has_moved(tmp_path, old, new, names):
    source = "class Metadata:\n causal: bool\nclass Layer:\n"
    source += " def run(self, x, out): return x\n def forward(self, x): self.norm(x)"
    module, table = tmp_path / "layers.py", tmp_path / "table"
    module.write_text(source)
    table.write_text("layers Metadata fields 0\nlayers Layer.run parameters 0\nlayers Layer.forward uses 0")
    table.write_text("\n".join(found for _, found in interfaces.rows(tmp_path, table)))
    module.write_text(source.replace(old, new))
    assert interfaces.moved(tmp_path, table) == [f"vllm.layers.{name}" for name in names]


@pytest.mark.parametrize(
    ("ranks", "is_latent", "has_window", "cause"),
    [
        (8, False, False, None),
        (8, False, True, "a window"),
        (4, False, False, "span KV heads"),
        (2, False, False, "span KV heads"),
        (2, True, False, None),
    ],
)
def test_a_context_is_spread_only_where_positions_do_not_matter(ranks, is_latent, has_window, cause):
    sizes = {"tensor_parallel_size": ranks, "decode_context_parallel_size": 2, "prefill_context_parallel_size": 1}
    model = types.SimpleNamespace(uses_alibi=False, use_mla=is_latent, get_total_num_kv_heads=lambda: 4)
    config = types.SimpleNamespace(
        parallel_config=types.SimpleNamespace(**sizes), model_config=model, speculative_config=None
    )
    found = shards.objection(config, has_window)
    assert cause in found if cause else found is None


def test_the_platform_is_rapts_whether_or_not_vllm_asked_for_it(monkeypatch):
    stock = type("Cuda", (), {})
    platforms = types.SimpleNamespace(cuda_platform_plugin=lambda: "cuda", current_platform=stock())
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(platforms=platforms))
    utilities = types.SimpleNamespace(resolve_obj_by_qualname={"cuda": stock}.get)
    monkeypatch.setitem(sys.modules, "vllm.utils.import_utils", utilities)
    monkeypatch.setenv("RAPT_VLLM", "1")
    (entry,) = importlib.metadata.entry_points(group="vllm.platform_plugins", name="rapt")
    module, name = entry.load()().rsplit(".", 1)
    platform = sys.modules.pop(module)
    ours = getattr(platform, name)
    for _ in range(2):
        platform.adopt_current()
        assert type(platforms.current_platform) is ours
    assert ours.__bases__ == (stock,)
    monkeypatch.setattr(vllm, "entry_points", lambda group: [entry, "another vendor's"])
    assert vllm.platform_class() is None


def test_plug_in_is_off_until_asked_for(monkeypatch):
    monkeypatch.delenv("RAPT_VLLM", raising=False)
    monkeypatch.setitem(sys.modules, "vllm", None)  # importing it now raises
    vllm.register()
    assert vllm.platform_class() is None
    monkeypatch.setenv("RAPT_VLLM", "1")
    with pytest.raises(ImportError):
        vllm.register()
    monkeypatch.setenv("RAPT_VLLM", "yes")
    with pytest.raises(ValueError, match="RAPT_VLLM is 'yes', expected 0 or 1"):
        vllm.register()
