"""The benchmark's bookkeeping. Nothing here depends on a time."""

import json

import pytest
import torch
from rapt.bench import model, padded, report, timing, workloads
from rapt.bench.inputs import Inputs
from rapt.cli import main
from rapt.generate import models
from tiny_models import tiny_config

SHAPES = """
[cpu_mine]
chunk  = { seqs = [[2, 5, 40]], heads = [4, 2], dim = 16, page = 8, padding = 1 }
ragged = { seqs = [[1, 9, 30], [2, 1, 7]], heads = [2, 2], dim = 8, page = 3, window = 4, dtypes = ["float16"] }
states = { batch = 2, tokens = 70, heads = 3, dim = 8, dtypes = ["float32"] }
"""


def test_users_file(tmp_path, capsys):
    path, results, chart = (tmp_path / name for name in ("mine.toml", "out.json", "out.svg"))
    path.write_text(SHAPES, encoding="utf-8-sig", newline="\r\n")
    main(["bench", "--workloads", str(path), "--rounds", "1", "--json", str(results), "--chart", str(chart)])
    assert "| chunk bfloat16" in capsys.readouterr().out
    assert "cpu_mine" in chart.read_text()
    rows = json.loads(results.read_text())["results"]
    assert [list(row["microseconds"]) for row in rows] == [["rapt", "floor", "torch"]] * 2 + [
        ["rapt", "floor"],
        ["rapt", "floor", "torch"],
    ]


def test_serving_features_are_checked_and_timed(tmp_path, capsys):
    shape = "seqs = [[2, 6, 40], [1, 1, 9]], heads = [4, 2], dim = 16, page = 8, dtypes = ['float16']"
    features = [
        "rotary = true, fp8 = true, chunk = 16",
        "tree = true, window = 9, sinks = true, dim_v = 8, latent = true",
    ]
    (tmp_path / "mine.toml").write_text(
        "\n".join(["[cpu_x]", *(f"{i} = {{{shape}, {f}}}" for i, f in enumerate(features))])
    )
    main(["bench", "--workloads", str(tmp_path / "mine.toml"), "--rounds", "1", "--batch-invariant", "--json"])
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [list(row["microseconds"]) for row in rows] == [["rapt", "floor", "invariant"]] * 2


def test_bytes_and_flops_count_what_is_visible():
    by_name = {f"{w.suite}/{w.name}": w for w in workloads.load(None)}
    assert round(by_name["prefill/len8k"].flops / 1e9, 1) == 549.8
    assert round(by_name["decode/ragged"].bytes_moved / 1e6, 1) == 453.0
    assert by_name["prefill_more/window"].flops == 4 * 32 * 128 * (1024 * 1025 // 2 + 1024 * (32768 - 1024))


def test_a_seed_draws_the_batches():
    first, again, other = ([w for w in workloads.load(None, seed) if w.suite == "random_decode"] for seed in (1, 1, 2))
    assert first == again != other and len(first) == 40
    assert all(sum(k for _, k in w.lengths) < 300000 for w in first)
    assert {len(set(w.lengths)) > 1 for w in first} == {False, True}


def test_other_kinds_are_drawn_too():
    drawn = workloads.load(None, 3)
    latent, wide, prefix = ([w for w in drawn if w.suite == f"random_{kind}"] for kind in ("latent", "wide", "prefix"))
    assert len(latent) == 24 and all(w.latent and w.dim_v == 512 for w in latent)
    assert {w.fp8 for w in wide} == {"cache", "all"}
    assert any(w.groups[2] for w in prefix) and all(w.groups[2] % w.page == 0 and w.groups[3] for w in prefix)


def test_the_best_peer_and_ties():
    def row(noise, **times):
        result = report.Result("s", "x", "float32", 1, 1, {"rapt": 100, "floor": 1, **times}, {}, {"rapt": noise})
        return report.table([result]).splitlines()[2]

    assert "0.90x fa3 " in row(0.01, cudnn=120, fa3=130, fa3_planned=90)
    assert "tie cudnn" in row(0.05, cudnn=103) and "1.03x cudnn" in row(0.01, cudnn=103)


def test_a_wrong_result_is_not_timed():
    inputs = Inputs(workloads.Workload("cpu_x", "y", "float32", [[1, 2, 9]], [2, 1], 8, 4), 0)
    with pytest.raises(ValueError, match="peer is wrong on cpu_x/y"):
        inputs.check("peer", torch.zeros_like(inputs.q))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dim = 16, ", "", "cpu_mine/chunk .* expected the keys"),
        ("padding", "pading", "expected the keys"),
        ("[2, 5, 40]", "[2, 50, 40]", "queries <= keys"),
        ("[4, 2]", "[4, 3]", "a multiple of the second"),
        ("page = 8", 'page = "8"', "positive integers"),
        ("float16", "int8", "dtypes among"),
        ("]\n", "\n", "is not TOML"),
    ],
)
def test_wrong_file(tmp_path, old, new, message):
    path = tmp_path / "mine.toml"
    path.write_text(SHAPES.replace(old, new))
    with pytest.raises(SystemExit, match=message):
        main(["bench", "--workloads", str(path)])


def test_unknown_suite():
    with pytest.raises(SystemExit, match="there is no workload 'decoed'; the suites are decode, prefill"):
        main(["bench", "decoed"])


@pytest.fixture
def tiny_model(here, monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_S", 0)
    monkeypatch.setattr(padded, "EAGER_QUERIES", 16)
    dtype = torch.float32 if here.device == "cpu" else torch.float16
    return models.load("llama", tiny_config("llama"), True, dtype, torch.device(here.device))


@pytest.mark.parametrize("lengths", [[40], [5, 37, 20]])
def test_model_contenders_agree(tiny_model, lengths):
    result = model.measure("tiny", tiny_model, lengths, ["sdpa", "eager"], 1, None)
    head, row = model.cells([result])
    assert head[1:4] == ["first token: rapt", "first token: sdpa", "first token: eager"] and len(row) == 7


def test_model_contender_that_is_wrong(tiny_model, monkeypatch):
    monkeypatch.setitem(model.PEERS, "eager", lambda: lambda q, k, v, scale, mask: padded.eager(q, k, v, scale, None))
    with pytest.raises(ValueError, match="the logits with eager and with Rapt differ"):
        model.measure("tiny", tiny_model, [5, 37], ["eager"], 1, None)


def test_model_contender_that_does_not_fit(tiny_model, monkeypatch, capsys):
    def too_large(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(model.PEERS, "eager", lambda: too_large)
    assert list(model.measure("tiny", tiny_model, [5], ["eager", "sdpa"], 1, None).first_token_ms) == ["rapt", "sdpa"]
    assert "does not fit in this GPU's memory with eager" in capsys.readouterr().err
