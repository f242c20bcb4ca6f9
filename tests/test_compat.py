"""Rapt under flash-attn's names."""

import importlib
import math
import os
import subprocess
import sys

import oracle
import pytest
import rapt
import torch


@pytest.fixture
def shim(monkeypatch):
    """Imports a module of flash-attn's, and afterwards leaves no trace of it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    rapt.compat.install()
    yield importlib.import_module
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


def test_packed_forms(shim, here):
    flash = shim("flash_attn")
    qkv, offsets = here.randn(2, 9, 3, 2, 32), here.tensor([0, 9, 18])
    q, kv, tokens = qkv[:, :, 0], qkv[:, :, 1:], qkv.flatten(0, 1)
    for out in (
        flash.flash_attn_qkvpacked_func(qkv, 0.0, 0.3, True),
        flash.flash_attn_kvpacked_func(q, kv, softmax_scale=0.3, causal=True),
        flash.flash_attn_func(*(x.mT.contiguous().mT for x in qkv.unbind(2)), 0.0, 0.3, True),
        flash.flash_attn_with_kvcache(*qkv.unbind(2), softmax_scale=0.3, causal=True),
        flash.flash_attn_varlen_qkvpacked_func(tokens, offsets, 9, 0.0, 0.3, True),
        flash.flash_attn_varlen_kvpacked_func(tokens[:, 0], tokens[:, 1:], offsets, offsets, 9, 9, 0.0, 0.3, True),
    ):
        oracle.assert_attention(out.view(q.shape)[1], *qkv[1].unbind(1), scale=0.3, causal=True)
    with pytest.raises(ValueError, match=r"qkv has shape \[2, 9, 2, 2, 32\], expected \[B, L, 3, H, D\]"):
        flash.flash_attn_qkvpacked_func(kv)


def test_lse_of_an_empty_row_is_that_of_each_version(shim):
    q, k = torch.ones(1, 2, 1, 8), torch.ones(1, 1, 1, 8)
    _, second, _ = shim("flash_attn.flash_attn_interface").flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    _, third = shim("flash_attn_interface").flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert (second[0, 0, 0], third[0, 0, 0]) == (math.inf, -math.inf) and second[0, 0, 1] == third[0, 0, 1]


def test_padding_helpers(shim):
    padding, x = shim("flash_attn.bert_padding"), torch.arange(1, 9).view(2, 4, 1)
    mask, unused = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]]), torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    tokens, indices, offsets, longest, used = padding.unpad_input(x, mask, unused)
    assert (tokens[:, 0].tolist(), offsets.tolist(), longest, used.tolist()) == ([2, 3, 4, 5], [0, 3, 4], 3, [2, 1])
    assert offsets.dtype == used.dtype == torch.int32
    assert torch.equal(padding.pad_input(tokens, indices, 2, 4), x * (mask + unused)[..., None])
    lengths = torch.tensor([[1, 2, 0, 0], [1, 0, 0, 0]])
    tokens, _, offsets, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (tokens[:, 0].tolist(), offsets.tolist(), longest) == ([1, 2, 3, 5], [0, 1, 3, 4], 2)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary(shim, interleaved):
    apply = shim("flash_attn.layers.rotary").apply_rotary_emb
    x, (cos, sin), starts = torch.randn(2, 3, 2, 16), torch.randn(2, 8, 6), torch.tensor([5, 1])
    expected = torch.stack([oracle.turn(x[b], cos, sin, starts[b] + torch.arange(3), interleaved) for b in range(2)])
    for out in (
        apply(x, cos, sin, interleaved, seqlen_offsets=starts),
        apply(x.clone().flatten(0, 1), cos, sin, interleaved, True, starts, torch.tensor([0, 3, 6]), 3),
    ):
        torch.testing.assert_close(out.view(x.shape), expected.float())
    assert apply(x, cos, sin, seqlen_offsets=starts + 1)[0, 2, :, :12].isnan().all()
    with pytest.raises(ValueError, match="from position 6, and cos has 8"):
        apply(x, cos, sin, seqlen_offsets=6)


def test_what_programs_import_once_they_find_flash_attn(shim):
    assert [int(part) for part in shim("flash_attn").__version__.split(".")] == [2, 8, 3]
    apply, x, angles = shim("flash_attn.ops.triton.rotary").apply_rotary, torch.randn(1, 3, 2, 16), torch.randn(8, 6)
    rotated = apply(x, angles.cos(), angles.sin(), 2, interleaved=True)
    torch.testing.assert_close(rotated[0], oracle.turn(x[0], angles.cos(), angles.sin(), torch.arange(2, 5), True))
    torch.testing.assert_close(apply(rotated, angles.cos(), angles.sin(), 2, interleaved=True, conjugate=True), x)


def test_run_finds_a_command_on_path(tmp_path):
    (tmp_path / "serve").write_text(
        f"#!{sys.executable}\nimport flash_attn, sys\nprint(flash_attn.__doc__, sys.argv[1:])"
    )
    (tmp_path / "serve").chmod(0o755)
    for command, expected in (
        ("serve", "in place of flash-attn 2. ['-m']"),
        ("absent", "neither a file nor a command"),
    ):
        done = subprocess.run(
            [sys.executable, "-m", "rapt", "run", command, "-m"], env=os.environ | {"PATH": str(tmp_path)},
            capture_output=True, text=True,
        )  # fmt: skip
        assert expected in done.stdout + done.stderr


PROGRAM = """
import importlib.metadata, importlib.util, multiprocessing, sys

def show():
    origin = importlib.util.find_spec("flash_attn").origin
    print("shim" if "shims" in origin else "real", importlib.metadata.version("flash-attn"), *sys.argv[1:])

if __name__ == "__main__":
    {}
    child = multiprocessing.get_context("spawn").Process(target=show)
    child.start()
    child.join()
"""


@pytest.mark.parametrize(
    ("command", "setup", "expected"),
    [
        ([], "import rapt", "real 9 --help -- x"),
        ([], "import rapt; rapt.compat.install()", "shim 2.8.3 --help -- x"),
        (["-m", "rapt", "run"], "", "shim 2.8.3 --help -- x"),
        ([], "import flash_attn, rapt; rapt.compat.install()", "flash_attn is already imported"),
    ],
)
def test_a_real_flash_attn_is_replaced_only_when_asked(tmp_path, command, setup, expected):
    (tmp_path / "site/flash_attn-9.dist-info").mkdir(parents=True)
    (tmp_path / "site/flash_attn-9.dist-info/METADATA").write_text("Name: flash_attn\nVersion: 9\n")
    (tmp_path / "site/flash_attn.py").write_text("__version__ = 'real'")
    (tmp_path / "program.py").write_text(PROGRAM.format(setup))
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    done = subprocess.run(
        [sys.executable, *command, tmp_path / "program.py", "--help", "--", "x"],
        env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True,
    )  # fmt: skip
    assert expected in done.stdout + done.stderr
