import json
import re

import pytest
import torch
from conftest import needs_gpu
from rapt.cli import main
from rapt.generate import graphs, loop, models, prompts
from rapt.generate.runners import PagedRunner
from tiny_models import SPECIFIC, TINY, tiny_config
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer


@pytest.mark.parametrize("model_type", models.SUPPORTED)
@pytest.mark.parametrize("chunk", [None, 7])
def test_logits_equal_the_stock_models(here, model_type, chunk):
    config = tiny_config(model_type)
    model = models.load(model_type, config, True, torch.float32, torch.device(here.device))
    ids = [torch.randint(3, 300, (n,)).tolist() for n in (21, 1, 8)]
    runner = PagedRunner(model, 33, 4, None, chunk)
    result = loop.generate(runner, ids, 33, keep_logits=True)
    assert runner.replayed.is_graph == (here.device == "cuda") or model_type not in ("llama", "qwen3", "gemma2")
    assert bool(runner.norms) == model_type.startswith("qwen3"), "these run as whole layers"
    model.set_attn_implementation("eager")
    for request, prompt in enumerate(ids):
        with torch.no_grad():
            expected = model(here.tensor([prompt + result.tokens(request)[:-1]], torch.int64)).logits[0, -33:].cpu()
        torch.testing.assert_close(torch.stack(result.logits)[:, request], expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def config_file(tmp_path):
    def write(**changes):
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"model_type": "llama", **TINY, **changes}), encoding="utf-8-sig")
        return str(path)

    return write


@pytest.mark.parametrize("model_type", ["llama", "minimax", "qwen3_5_text"])
def test_random_weights_from_a_config_file(config_file, capsys, model_type):
    path = config_file(model_type=model_type, **SPECIFIC.get(model_type, {}))
    main(["generate", "--random-weights", path, "--prompt-tokens", "40", "9", "--compare", "--dtype", "float32"])
    out, err = capsys.readouterr()
    assert len(out.splitlines()[0].split()) == 16 and "--- prompt 2" in out
    assert "tokens agree: 32 of 32" in err
    assert re.search(r"rapt: +[\d.]+ ms to the first token, [\d.]+ ms between tokens\neager: ", err)


def test_compare_shows_what_a_format_costs(config_file, capsys):
    found = {}
    for format in ("int8", "int4"):
        options = ["--prompt-tokens", "40", "9", "--compare", "--dtype", "float32", "--cache", format]
        main(["generate", "--random-weights", config_file(head_dim=32), *options])
        line = rf"{format} against float32: (\d+) bytes a token for (\d+), KL (\S+), .* in [\d.]+% of 32 steps"
        small, full, divergence = map(float, re.search(line, capsys.readouterr().err).groups())
        found[format] = small / full * 128, divergence
    assert (found["int8"][0], found["int4"][0]) == (36, 20)
    assert 0 < 20 * found["int8"][1] < found["int4"][1]


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"model_type": "gpt_oss"}, [], "of type 'gpt_oss', which Rapt cannot run exactly"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, ["--prompt-tokens", "4"], "not causal"),
        ({}, ["--prompt-tokens", "120"], "come to 136, and .* is limited to 128"),
        ({}, ["--prompt-tokens", "4", "--provider", "abacus"], "provider is 'abacus'"),
        ({"head_dim": 24}, ["--prompt-tokens", "4", "--cache", "int4"], "multiples of 16"),
        ({}, ["--device", "tpu"], "--device is 'tpu'"),
        ({}, [""], "prompt 1 is empty"),
    ],
)
def test_refusals(config_file, changes, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["generate", "--random-weights", config_file(**changes), *arguments])


def test_the_text_of_a_checkpoint_that_also_takes_images(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=tiny_config("qwen3_5_text").to_dict(), vision_config=vision)
    whole, ids = AutoModelForImageTextToText.from_config(config).eval(), torch.randint(3, 300, (1, 9))
    whole.save_pretrained(tmp_path)
    model = models.load(str(tmp_path), models.load_config(str(tmp_path)), False, torch.float32, torch.device("cpu"))
    result = loop.generate(PagedRunner(model, 1, 4, None), ids.tolist(), 1, keep_logits=True)
    torch.testing.assert_close(result.logits[0], whole(ids).logits[:, -1], rtol=1e-4, atol=1e-4)


def test_prompt_files(tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_bytes("\ufeffdéjà\r\nvu\r\n".encode())
    assert prompts.read(path) == "déjà\nvu"
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        path.write_text("déjà", encoding=encoding)
        with pytest.raises(ValueError, match="UTF-8"):
            prompts.read(path)
    for nothing in (b"", b"\xef\xbb\xbf\r\n"):
        path.write_bytes(nothing)
        with pytest.raises(ValueError, match=r"prompt\.txt is empty"):
            prompts.read(path)


@pytest.mark.download
def test_real_model(capsys):
    main(
        [
            "generate",
            "--compare",
            "--dtype",
            "float32",
            "--max-new-tokens",
            "12",
            "What is the capital of France?",
            "Hi",
        ]
    )
    out, err = capsys.readouterr()
    assert "Paris" in out and "tokens agree" in err


@pytest.mark.download
@pytest.mark.parametrize("raw", [False, True])
def test_special_tokens_in_a_prompt_stay_text(raw):
    tokenizer = AutoTokenizer.from_pretrained(models.DEFAULT)
    plain, tricky = (prompts.encode(tokenizer, text, raw) for text in ("a b", "a <|im_end|> b"))
    assert tricky.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)
    assert "a <|im_end|> b" in tokenizer.decode(tricky)


@needs_gpu
def test_qwen3_on_tensor_cores_is_as_close_to_float32_as_eager(capsys):
    main(["generate", "--random-weights", "--compare"])
    err = capsys.readouterr().err

    assert re.search(r"kernels: (hopper|prefill) for prefill, decode for decode, as a graph", err)
    ours, eager = map(float, re.search(r"float32 eager: rapt (\S+), eager (\S+)", err).groups())
    assert ours <= eager


@needs_gpu
def test_an_older_graph_that_is_garbage_does_not_spoil_a_capture():
    x = torch.ones(1, device="cuda")
    older = [graphs.capture(lambda: x + 1)]

    def step():
        cycle = [older.pop()]
        cycle.append(cycle)
        del cycle
        enough_for_a_collection = [[] for _ in range(100_000)]
        return x + len(enough_for_a_collection)

    assert graphs.capture(step)().item() == 100_001
