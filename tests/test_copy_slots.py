import oracle
import pytest
import rapt
import torch
from cases import CANARY, FP8, Case, Memory

# A chain, a swap, a source that is read twice, a slot onto itself, and pairs to skip.
SOURCES, DESTINATIONS = [1, 2, 3, 19, 7, 1, 9, -1, 4], [2, 3, 4, 7, 19, 0, 9, 5, -1]


def copied(cache, sources=SOURCES, destinations=DESTINATIONS):
    before = cache.cpu().contiguous().view(torch.uint8).flatten(0, 1)
    after = before.clone()
    for source, destination in zip(sources, destinations, strict=True):
        if min(source, destination) >= 0:
            after[destination] = before[source]
    return after.view(cache.dtype).view(cache.shape)


@pytest.mark.parametrize("dtypes", [(torch.float32,) * 2, (torch.float16,) * 2, (FP8, FP8), (torch.bfloat16, FP8)])
@pytest.mark.parametrize(
    ("layout", "index_dtype", "dims"), [("plain", torch.int32, (64, 32)), ("unaligned", torch.int64, (72, 21))]
)
def test_all_are_read_before_any_is_written(target, dtypes, layout, index_dtype, dims):
    memory = Memory(Case("kvcache", (), layout=layout, index_dtype=index_dtype), target.device)
    caches = [memory.place(torch.randn(4, 5, 3, n).to(dtype), CANARY) for n, dtype in zip(dims, dtypes, strict=True)]
    expected = [copied(cache) for cache in caches]
    rapt.copy_slots(*caches, memory.indices(SOURCES), memory.indices(DESTINATIONS), provider=target.provider)
    assert all(map(oracle.same_bits, caches, expected))
    memory.assert_only_written(*caches)


@pytest.mark.parametrize("dim_v", [512, 576])
def test_values_inside_the_keys_move_once(target, dim_v):
    cache = target.randn(4, 5, 1, 576)
    expected = copied(cache)
    pairs = target.tensor(SOURCES), target.tensor(DESTINATIONS)
    rapt.copy_slots(cache, cache[..., :dim_v], *pairs, provider=target.provider)
    assert oracle.same_bits(cache, expected)


def test_rows_of_656_bytes(target):
    rows = target.to(torch.randint(256, (4, 5, 1, 656), dtype=torch.uint8))
    expected, whole = copied(rows), rows.view(torch.float32)
    rapt.copy_slots(whole, whole, target.tensor(SOURCES), target.tensor(DESTINATIONS), provider=target.provider)
    assert torch.equal(rows.cpu(), expected)


def test_more_than_a_workspace_holds(target):
    caches, sources = target.randn(2, 300, 16, 8, 128), torch.randperm(4800)
    expected = caches.cpu().flatten(1, 2)[:, sources]
    rapt.copy_slots(*caches, target.to(sources), target.to(torch.arange(4800)), provider=target.provider)
    assert torch.equal(caches.cpu().flatten(1, 2), expected)


@pytest.mark.parametrize("slot", [20, -2, 2**32])
@pytest.mark.parametrize("name", ["sources", "destinations"])
def test_slot_out_of_range(target, name, slot):
    memory = Memory(Case("kvcache", ()), target.device)
    caches = [memory.place(torch.randn(4, 5, 1, 8), CANARY) for _ in range(2)]
    expected = copied(caches[0], [3 if target.finds_faults_late else -1], [6])
    pairs = {"sources": target.tensor([3, 4], torch.int64), "destinations": target.tensor([6, 7], torch.int64)}
    pairs[name][1] = slot
    with pytest.raises(ValueError, match=f"{name}: pair 1 has slot {slot}, expected -1 to 19"):
        rapt.copy_slots(*caches, **pairs, provider=target.provider)
        rapt.check()
    assert oracle.same_bits(caches[0], expected)
    memory.assert_only_written(*caches)


def test_bad_arguments(here):
    caches, slots = here.randn(2, 4, 5, 1, 8), here.tensor([0, 1])
    with pytest.raises(ValueError, match="destinations"):
        rapt.copy_slots(*caches, slots, slots[:1])
    with pytest.raises(ValueError, match="sources has 524289 slots, expected at most 524288"):
        rapt.copy_slots(*caches, *[slots[:1].expand(524289)] * 2)


def test_it_compiles(here):
    caches = here.randn(4, 5, 3, 8), here.randn(4, 5, 3, 8)
    expected = [copied(cache) for cache in caches]
    compiled = torch.compile(lambda *x: rapt.copy_slots(*x), fullgraph=True, backend="aot_eager")
    compiled(*caches, here.tensor(SOURCES), here.tensor(DESTINATIONS))
    assert all(map(oracle.same_bits, caches, expected))
