"""Choosing a provider, asking what it supports, and loading plug-ins."""

import re
from pathlib import Path

import numpy as np
import pytest
import rapt
import torch
from conftest import needs_gpu, output_of
from rapt.cli import main
from rapt.selftest import command as selftest
from standins.kit import run

ROOT = Path(__file__).parent.parent
CALL = "import numpy, rapt; x = numpy.ones((1, 1, 1, 8), 'float32'); "


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", "cpu cpu"),
        ("1", "reference cpu"),
        ("reference", "reference cpu"),
        ("abacus", "RAPT_PROVIDER is 'abacus', expected a name or slot for cpu: cpu (0) reference (1) aten (8)"),
        ("cuda", "provider 'cuda', which RAPT_PROVIDER names, refuses this call: the tensors are on cpu"),
    ],
)
def test_environment_sets_the_default(value, expected):
    program = CALL + "print(*(rapt.explain(rapt.flash_attn_func, x, x, x, provider=p).provider for p in (None, 0)))"
    assert expected in output_of(program, RAPT_PROVIDER=value)


def test_asking_without_tensors():
    answer = rapt.supports(torch.device("cpu"), torch.bfloat16, np.int64(128), 16, ["causal", "lightning"], provider=8)
    assert answer and answer.plan == rapt.Plan("aten", "torch", tuned=False, capturable=False)
    assert rapt.supports("cpu", np.float16, 576, value_size=512, features="sinks").plan.provider == "cpu"
    assert (
        rapt.supports("musa:1", "float16", 64).plan.provider
        == rapt.supports("mps", "float16", 64).plan.provider
        == "aten"
    )


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"features": ["graph", "causal"]}, "provider 'cpu' refuses this call: it lacks graph"),
        ({"head_size": 577}, "head_size is 577, expected 1 to 576"),
        ({"head_size": 300, "features": ["lightning"]}, "head_size is 300, expected 1 to 256"),
        ({"dtype": "int32"}, "dtype is int32"),
        ({"heads": 6, "kv_heads": 4}, "heads is 6, expected a multiple of kv_heads, 4"),
        ({"features": ["paged"]}, "page_size is 0"),
        ({"features": ["shared_prefix", "batch_invariant"]}, "which no call combines"),
        ({"device": "npu"}, "build it with `rapt plugin ascend`, or choose one of: aten (8)"),
        ({"device": "mlu", "provider": "cpu"}, "the tensors are on mlu:0. Providers that accept it: aten"),
    ],
)
def test_why_not(changes, reason):
    answer = rapt.supports(**{"device": "cpu", "dtype": "float16", "head_size": 64, **changes})
    assert not answer and reason in answer.reason


@pytest.mark.parametrize(
    "changes", [{"device": "abacus"}, {"dtype": "real"}, {"features": ["pages"]}, {"heads": 2**64}]
)
def test_wrong_question(changes):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(changes))} "):
        rapt.supports(**{"device": "cpu", "dtype": "float16", "head_size": 64, **changes})


def test_aten_takes_only_torch_tensors():
    x = np.ones((1, 1, 1, 8), "float32")
    with pytest.raises(NotImplementedError, match="only torch tensors"):
        rapt.flash_attn_func(x, x, x, provider="aten")


def test_aten_ignores_autocast_and_lowered_precision():
    q, k = torch.randn(1, 70, 2, 64), torch.randn(1, 600, 2, 64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            out = rapt.flash_attn_func(q, k, k, provider="aten")
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(out, rapt.flash_attn_func(q, k, k, provider="reference"), rtol=0, atol=2e-6)


def test_aten_memory_does_not_grow_with_the_scores():
    def largest_allocation(length):
        x = torch.randn(1, length, 1, 8)
        with torch.profiler.profile(profile_memory=True) as profile:
            rapt.flash_attn_func(x, x, x, provider="aten")
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation(2048) == largest_allocation(512) > 0


@needs_gpu
def test_provider_that_waits_refuses_a_capture():
    x = torch.ones(1, 1, 1, 8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(NotImplementedError, match=r"it lacks graph. Providers that accept it: cuda"):
            rapt.flash_attn_func(x, x, x, provider="aten")


def build_plugin(path, *options):
    run("cc", "-shared", "-fPIC", f"-I{ROOT}/include", ROOT / "examples/plugin.c", "-o", path, *options)
    return path


def test_broken_plugins_are_reported_and_the_rest_work(tmp_path):
    good = build_plugin(tmp_path / "good.so")
    (tmp_path / "text.so").write_text("not a library" * 9)
    (tmp_path / "cut.so").write_bytes(good.read_bytes()[:5000])
    (tmp_path / "later.c").write_text("const void *rapt_plugin_entry(void) { static long v = 99; return &v; }")
    run("cc", "-shared", "-fPIC", tmp_path / "later.c", "-o", tmp_path / "later.so")
    build_plugin(tmp_path / "nameless.so", "-Drapt_plugin_entry=other")
    build_plugin(tmp_path / "twin.so")
    reasons = {
        "missing": "there is no such file", "text": "invalid ELF header", "cut": "the file is cut short",
        "later": "is for version 99 of provider.h, expected 1", "nameless": "does not export rapt_plugin_entry",
        "good": None, "twin": "there is already a provider named 'example'",
    }  # fmt: skip
    program = (
        CALL + "cache = numpy.zeros((2, 2, 1, 2, 8), 'float32'); caches = cache[..., 0, :], cache[..., 1, :]\n"
        "rapt.write_cache(*caches, x[0], 2 * x[0], numpy.array([3]), provider='example')\n"
        "print(cache.sum(), cache[1, 1].sum(), rapt.flash_attn_func(x, x, x).sum())\n"
        "for p in rapt.providers()[4:]: print(p.name, p.absent)\n"
        "rapt.flash_attn_func(x, x, x, provider=16)"
    )
    first, *lines = output_of(program, RAPT_PLUGINS=":".join(f"{tmp_path}/{name}.so" for name in reasons)).splitlines()
    assert first == "24.0 24.0 8.0"
    for line, (name, reason) in zip(lines, reasons.items(), strict=False):
        assert (
            line == "example None" if reason is None else line.startswith(f"{tmp_path}/{name}.so ") and reason in line
        )
    assert "provider '16' refuses this call: it lacks softmax" in lines[-1]


def test_info_says_why_a_provider_is_absent(capsys):
    main(["info"])
    out = " ".join(capsys.readouterr().out.split())
    assert "cpu: " in out and "default: cpu" in out and "reference (device cpu, slot 1) types: float16" in out
    assert "ascend (device npu, slot 0) absent: it is not built; run `rapt plugin ascend`" in out
    assert out.count("never on its hardware") == 3
    assert ("cuda (device cuda, slot 0) absent" in out) != torch.cuda.is_available()
    assert "aten (device any, slot 8) absent: torch is not installed" in " ".join(
        output_of("import sys; sys.modules['torch'] = None; import rapt.cli; rapt.cli.main(['info'])").split()
    )


def test_support_table_is_what_the_providers_declare(capsys):
    main(["info", "--table"])
    assert capsys.readouterr().out in (ROOT / "docs/reference/providers.md").read_text()


def test_selftest_passes(capsys):
    main(["selftest"])
    reports = re.findall(r"## (\S+) on \S+\n\n\d+ passed, (\d+) refused, 0 failed", capsys.readouterr().out)
    aten = ("aten", "87")  # the small caches, the whole layers and compressed keys
    assert reports == ([("cpu", "0"), ("cuda", "0"), aten, aten] if torch.cuda.is_available() else [("cpu", "0"), aten])


def test_selftest_catches_an_ignored_block_table(capsys, monkeypatch):
    honest = rapt.flash_attn_with_kvcache

    def careless(provider, block_table=None, **call):
        if provider != "reference" and block_table is not None:
            block_table = torch.arange(block_table.numel()).view_as(block_table)
        return honest(**call, block_table=block_table, provider=provider)

    monkeypatch.setattr(rapt, "flash_attn_with_kvcache", careless)
    monkeypatch.setattr(selftest, "TOLERANCE", {torch.bfloat16: selftest.TOLERANCE[torch.bfloat16]})
    with pytest.raises(SystemExit, match="1"):
        main(["selftest", "--provider", "cpu"])
    assert re.search(r"FAILED .*decode, pages of 16 in bfloat16", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="metax cannot run here: it is not built"):
        main(["selftest", "--provider", "metax"])
