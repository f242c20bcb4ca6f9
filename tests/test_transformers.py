"""attn_implementation="rapt", against stock attention."""

import copy
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import rapt.integrations.transformers
import torch
from conftest import needs_gpu
from hypothesis import given
from hypothesis import strategies as st
from rapt.generate.models import DEFAULT
from rapt.integrations.transformers.attention import attend
from rapt.integrations.transformers.mask import make_mask
from tiny_models import TINY, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, masking_utils

TYPES = ("llama", "qwen3", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "minimax")
counts_tokens = pytest.mark.skipif(
    not hasattr(masking_utils, "create_compression_mask"), reason="this Transformers has indexers of an older form"
)
SPARSE_TYPES = tuple(
    pytest.param(name, marks=counts_tokens) for name in ("deepseek_v32", "glm_moe_dsa", "minimax_m3_vl_text")
)
every_model = pytest.mark.parametrize("model_type", TYPES)
LENGTHS = (21, 2, 13)


@functools.cache
def pair(model_type, device):
    """The same weights on Rapt and on eager attention."""
    torch.manual_seed(0)
    ours = AutoModelForCausalLM.from_config(tiny_config(model_type), attn_implementation="rapt").to(device).eval()
    stock = copy.deepcopy(ours)
    stock.set_attn_implementation("eager")
    return ours, stock


def padded(side, device):
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    mask = {"left": mask.flip(1), "right": mask, "none": torch.ones_like(mask)}[side]
    return {
        "input_ids": (torch.randint(3, 300, mask.shape) * mask).to(device),
        "attention_mask": mask.long().to(device),
    }


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=2e-4, atol=2e-4)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("model_type", TYPES + SPARSE_TYPES)
@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_every_step(here, model_type, side, cache):
    """Decoding after right padding leaves a gap among the keys."""
    if (model_type, cache) == ("minimax", "static"):
        pytest.skip("MiniMax has a cache of its own")
    inputs = padded(side, here.device)
    if (
        side == "right"
    ):  # with a window, a last query that is padding may see no key, which stock gives arbitrary values
        inputs["attention_mask"][:, -1], inputs["input_ids"][:, -1] = 1, 7
    options = {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    ours, stock = (
        model.generate(
            **inputs, **options, max_new_tokens=9, min_new_tokens=9, do_sample=False, output_logits=True,
            return_dict_in_generate=True,
            # Stock MiniMax misplaces the padding once it has a cache, if its first layer is a lightning layer.
            use_cache=model_type != "minimax" or model.config._attn_implementation == "rapt",
        )
        for model in pair(model_type, here.device)
    )  # fmt: skip
    assert_close(ours.logits, stock.logits)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "kimi_linear", "olmo_hybrid"])
def test_delta_layers_follow_the_config(here, model_type):
    def launches():
        return sum(count for (_, name), count in rapt.kernels().items() if "delta" in name)

    inputs, options = padded("left", here.device), {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    logits, counts = [], [launches()]
    for model in pair(model_type, here.device):
        logits.append(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits)
        counts.append(launches())
    assert_close(*logits)
    assert counts[0] + 6 <= counts[1] == counts[2]


@pytest.mark.parametrize("model_type", SPARSE_TYPES[:2])
def test_indexers_follow_the_config(here, model_type):
    def launches():
        return sum(count for (_, name), count in rapt.kernels().items() if re.search("select_keys|top_k", name))

    counts = [launches()]
    for model in pair(model_type, here.device):
        model(**padded("left", here.device))
        counts.append(launches())
    assert counts[0] + 2 == counts[1] == counts[2]


@pytest.mark.parametrize("model_type", TYPES + SPARSE_TYPES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_every_position(here, model_type, side):
    inputs = padded(side, here.device)
    ours, stock = (model(**inputs).logits[inputs["attention_mask"] == 1] for model in pair(model_type, here.device))
    assert_close(ours, stock)


@every_model
def test_packed_sequences(here, model_type):
    ours, stock = pair(model_type, here.device)
    ids = torch.randint(3, 300, (1, sum(LENGTHS)), device=here.device)
    inputs = {"input_ids": ids, "position_ids": here.to(torch.cat([torch.arange(n) for n in LENGTHS])[None])}
    assert_close(ours(**inputs, use_cache=False).logits, stock(**inputs, use_cache=False).logits)
    offsets = here.tensor([0, *LENGTHS]).cumsum(0)
    alone = torch.cat([stock(part).logits for part in ids.split(LENGTHS, 1)], 1)
    assert_close(ours(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=False).logits, alone)


@every_model
def test_every_layer_runs_on_rapt(model_type, monkeypatch):
    calls = []
    for name in ("flash_attn_func", "flash_attn_with_kvcache", "lightning_attn"):
        function = getattr(rapt, name)
        monkeypatch.setattr(rapt, name, lambda *a, f=function, **k: calls.append(f) or f(*a, **k))
    for model in pair(model_type, "cpu"):
        model(torch.tensor([[5, 6, 7]]))
        assert len(calls) == model.config.num_hidden_layers


def test_chunked_attention(here):
    inputs = padded("left", here.device)
    ours, stock = (model(**inputs).logits[inputs["attention_mask"] == 1] for model in pair("llama4_text", here.device))
    assert_close(ours, stock)


def test_encoder(here):
    model = AutoModel.from_config(tiny_config("bert"), attn_implementation="rapt").to(here.device).eval()
    inputs = padded("right", here.device)
    ours = model(**inputs).last_hidden_state
    model.set_attn_implementation("eager")
    assert_close(ours, model(**inputs).last_hidden_state)


@given(data=st.data())
def test_any_mask_of_ranges(data):
    batch, queries, keys = (data.draw(st.integers(1, most)) for most in (3, 12, 12))
    steps = st.lists(st.sampled_from([0, 1, 1, 1, 2, -3]), min_size=batch * queries, max_size=batch * queries)
    begin, end = (torch.tensor(data.draw(steps)).view(batch, 1, queries, 1).cumsum(2) + start for start in (-2, 1))
    kept = torch.tensor([[data.draw(st.integers(0, 5)) < 5 for _ in range(keys)] for _ in range(batch)])
    mask = (begin <= torch.arange(keys)) & (torch.arange(keys) < end) & kept[:, None, None]
    q, (k, v) = torch.randn(batch, 2, queries, 8), torch.randn(2, batch, 2, keys, 8)
    expected = (q @ k.mT / 8**0.5).masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num() @ v
    assert_close(attend(None, q, k, v, mask)[0], expected.transpose(1, 2))


CAUSAL = torch.ones(1, 1, 4, 4).tril()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": CAUSAL.bool() ^ (torch.arange(16) == 13).view(4, 4)}, "query 3 of row 0 skips keys"),
        ({"attention_mask": CAUSAL.log() - torch.arange(4)}, "adds a bias"),
        ({"attention_mask": CAUSAL.bool().expand(1, 4, 4, 4)}, r"expected a tensor \[B, 1, Lq, Lk\]"),
        ({"position_bias": CAUSAL}, "uses position_bias"),
    ],
)
def test_what_rapt_cannot_express(inputs, message):
    with pytest.raises(NotImplementedError, match=message):
        pair("llama", "cpu")[0](torch.tensor([[5, 6, 7, 8]]), **inputs)


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "xglm"])
def test_model_with_attention_of_its_own_is_refused(model_type):
    config = AutoConfig.for_model(model_type, **TINY)
    with pytest.raises(NotImplementedError, match="does not take its attention from Transformers' interface"):
        AutoModelForCausalLM.from_config(config, attn_implementation="rapt")


def test_compiled_decode_over_a_static_cache(here):
    ours, stock = pair("mistral", here.device)
    compiled = copy.deepcopy(ours)
    graph = torch.compile(compiled.forward, backend="aot_eager", fullgraph=True)
    compiled.forward = functools.wraps(compiled.forward)(
        lambda **inputs: (graph if inputs["input_ids"].shape[1] == 1 else ours)(**inputs)
    )
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    inputs = padded("left", here.device)
    assert torch.equal(compiled.generate(**inputs, **options), stock.generate(**inputs, **options))


@needs_gpu
@every_model
def test_bfloat16_is_as_close_to_float32_as_eager(model_type):
    inputs, models = padded("left", "cuda"), pair(model_type, "cuda")
    ours, eager, exact = (
        model(**inputs).logits[inputs["attention_mask"] == 1].float()
        for model in (*(copy.deepcopy(model).bfloat16() for model in models), models[1])
    )
    assert (ours - exact).abs().median() <= 1.5 * (eager - exact).abs().median()


@pytest.mark.download
def test_real_model():
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT, padding_side="left")
    inputs = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(DEFAULT, dtype=torch.float32, attn_implementation="rapt")
    ours = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    model.set_attn_implementation("sdpa")
    assert torch.equal(ours, model.generate(**inputs, max_new_tokens=12, do_sample=False))
    assert "Paris" in tokenizer.decode(ours[0])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_whole_forward_compiled(here, cache):
    ours, stock = pair("llama", here.device)
    compiled = copy.deepcopy(ours)
    compiled.forward = torch.compile(compiled.forward, backend="aot_eager", fullgraph=True)
    ids = torch.randint(3, 300, (2, 9), device=here.device)
    if cache == "dynamic":
        assert_close(compiled(ids).logits, stock(ids).logits)
    else:
        options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
        assert torch.equal(compiled.generate(ids, **options), stock.generate(ids, **options))


def test_a_sample_of_all_model_types():
    script = Path(__file__).parent.parent / "scripts/transformers_check.py"
    named = ["gemma4_text", "pegasus_x", "videoprism", "mllama", "deepseek_v4"]
    done = subprocess.run(
        [sys.executable, script, "--jobs=1", "--sample=8", "--verbose", *named], capture_output=True, text=True
    )
    right = re.search(r"^right: : (.*)", done.stdout, re.MULTILINE)
    assert done.returncode == 0 and right and set(named[:4]) <= set(right[1].split()), done.stdout + done.stderr


def test_a_causal_prompt_makes_no_mask():
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
            return result

    ids = torch.randint(3, 300, (1, 2048))
    with Largest() as largest:
        pair("llama", "cpu")[0](ids, attention_mask=torch.ones_like(ids), logits_to_keep=1)
    assert 0 < largest.nbytes < 2048 * 2048


def test_a_mask_that_the_model_changes():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    mask = make_mask(1, 5, 5, device="cpu")
    mask[..., :1] = torch.finfo(mask.dtype).min
    expected = (q @ k.mT / 8**0.5 + mask).softmax(-1) @ v
    assert_close(attend(None, q, k, v, mask)[0][:, 1:], expected.transpose(1, 2)[:, 1:])
