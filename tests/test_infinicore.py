"""The adapter for InfiniCore: built by `rapt plugin` against a stand-in, and called through its dispatchers."""

import ctypes
from pathlib import Path

import oracle
import pytest
import rapt
import torch
from rapt.cli import main
from standins.kit import run

STAND_INS = Path(__file__).parent / "standins"
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.int32, torch.int64]
Axes = ctypes.c_int64 * 5


class Argument(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p), ("dtype", ctypes.c_int64), ("ndim", ctypes.c_int64), ("shape", Axes),
        ("strides", Axes), ("number", ctypes.c_double),
    )  # fmt: skip


def described(x):
    if not isinstance(x, torch.Tensor):
        return Argument(ndim=-1, number=x or 0)
    return Argument(x.data_ptr(), DTYPES.index(x.dtype), x.ndim, Axes(*x.shape), Axes(*x.stride()))


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    root = tmp_path_factory.mktemp("infini")
    (root / "include").symlink_to(STAND_INS / "include")
    (root / "lib").mkdir()
    path = root / "lib/libinfinicore_cpp_api.so"
    run("c++", "-std=c++17", "-shared", "-fPIC", f"-I{root}/include", STAND_INS / "infinicore.cpp", "-o", path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFINI_ROOT", str(root))
        main(["plugin", "infinicore", "--output", str(root / "adapter.so")])
    library = ctypes.CDLL(root / "adapter.so")

    def execute(name, *arguments, before_run=lambda: None):
        function = getattr(library, f"execute_{name}")
        function.restype = ctypes.c_char_p
        listed = (Argument * len(arguments))(*map(described, arguments))
        if error := function(listed, ctypes.CFUNCTYPE(None)(before_run)):
            raise RuntimeError(error.decode())

    execute.is_recording = ctypes.c_bool.in_dll(library, "is_recording")
    return execute


def test_a_prefill_and_a_decode(execute):
    """The lengths change between the decode's plan and its run, as in a graph."""
    q, (k, v) = torch.randn(12, 4, 16), torch.randn(2, 12, 2, 16)
    k_cache, v_cache = torch.full((2, 5, 4, 2, 16), torch.nan)
    table, slots = torch.tensor([[3, 0], [1, 4]]).int(), torch.tensor([12, 13, 14, 15, 0, 4, 5, 6, 7, 16, 17, -1])
    execute("PagedCaching", k_cache.transpose(1, 2), v_cache.transpose(1, 2), k, v, slots)
    offsets, out, slopes = torch.tensor([0, 5, 11]).int(), torch.empty_like(q), torch.rand(4)
    execute("MultiheadAttentionVarlen", out, q, k_cache, v_cache, offsets, offsets, table, 4096, 4096, slopes, 0.3)
    oracle.assert_attention(out[5:11], q[5:11], k[5:11], v[5:11], scale=0.3, causal=True, slopes=slopes)
    lengths, q, out = torch.zeros(2).int(), q[:2, None], out[:2, None]
    arguments = (out, q, k_cache, v_cache, lengths, table, None, 0.3)
    execute("MhaKVCache", *arguments, before_run=lambda: lengths.copy_(offsets.diff()))
    oracle.assert_attention(out[1], q[1], k[5:11], v[5:11], scale=0.3)


def delta_inputs(batch, tokens):
    q, k = torch.randn(2, batch, tokens, 2, 16)
    g, beta = torch.rand(2, batch, tokens, 2)
    return q, k, torch.randn(batch, tokens, 2, 8), -g, beta


@pytest.mark.parametrize("form", ["pool", "destinations", "apart"])
@pytest.mark.parametrize("name", ["RecurrentGatedDeltaRule", "ChunkGatedDeltaRule", "KimiDeltaAttention"])
def test_delta_rule(execute, name, form):
    is_step, is_kimi = name.startswith("Recurrent"), name.startswith("Kimi")
    tokens = q, k, v, _, beta = delta_inputs(2, 1) if is_step else delta_inputs(1, 23)
    offsets, options = None if is_step else torch.tensor([0, 20, 23]), {}
    if is_kimi:
        tokens = q, k, v, torch.randn_like(k), beta
        options = dict(A_log=torch.randn(2), dt_bias=torch.randn(2, 16), lower_bound=-3.0, beta_sigmoid=True, scale=2.0)
    pool, out = torch.randn(2 if form == "apart" else 5, 2, 8, 16), torch.empty_like(v)
    sources = torch.tensor([4, 1] if form == "pool" else [0, 1])
    destinations, wanted = torch.tensor([0, 1] if form == "apart" else [2, 3]), pool.clone()
    wanted_out = rapt.gated_delta_rule(
        *(x if is_step else x[0] for x in tokens), wanted.mT, sources, destinations, cu_seqlens=offsets,
        normalize_qk=True, provider="reference", **options,
    )  # fmt: skip
    final, before = torch.empty_like(pool) if form == "apart" else None, pool.clone()
    slots = (sources if form == "pool" else None, None if form == "apart" else destinations)
    rest = (*slots, True) if is_step else (offsets, *slots, True, 64)
    if is_kimi:
        rest = (options["A_log"], options["dt_bias"], offsets, *slots, 2.0, -3.0, True)
    execute(name, out, pool, final, *tokens, *rest)
    torch.testing.assert_close(out, wanted_out.view_as(out))
    torch.testing.assert_close(pool if final is None else final, wanted)
    assert final is None or torch.equal(pool, before)


def test_errors_arrive_as_infinicores(execute):
    cache, x, slots = torch.zeros(2, 2, 4, 16), torch.ones(2, 2, 16), torch.tensor([0, 8])
    with pytest.raises(RuntimeError, match=r"paged_caching on Rapt: slots.* 8"):
        execute("PagedCaching", cache, cache.clone(), x, x, slots)
    with pytest.raises(RuntimeError, match="k is F64, which Rapt does not take"):
        execute("PagedCaching", cache, cache.clone(), x.double(), x, slots)
    with pytest.raises(RuntimeError, match="k_cache has 5 axes"):
        execute("PagedCaching", cache[None], cache.clone(), x, x, slots)
    assert not cache.any()
    tokens, pool = delta_inputs(2, 3), torch.zeros(2, 2, 8, 16)
    out, offsets = torch.empty_like(tokens[2]), torch.tensor([0, 3, 6])
    with pytest.raises(RuntimeError, match=r"q must be \[1, total_tokens"):
        execute("ChunkGatedDeltaRule", out, pool, pool.clone(), *tokens, offsets, None, None, True, 64)
    with pytest.raises(RuntimeError, match="final_state and no indices"):
        execute("ChunkGatedDeltaRule", out, pool, pool.clone(), *tokens, None, slots, None, True, 64)


def test_no_graphs_on_a_cpu(execute, monkeypatch):
    cache, x = torch.zeros(2, 2, 4, 16), torch.ones(1, 2, 16)
    monkeypatch.setattr(execute.is_recording, "value", True)
    with pytest.raises(RuntimeError, match="turn graphs off"):
        execute("PagedCaching", cache, cache.clone(), x, x, torch.tensor([0]))


def test_without_infinicore(tmp_path, monkeypatch):
    monkeypatch.setenv("INFINI_ROOT", str(tmp_path))
    with pytest.raises(SystemExit, match="set INFINI_ROOT"):
        main(["plugin", "infinicore"])
