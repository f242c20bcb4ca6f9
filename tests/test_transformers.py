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
import transformers
from conftest import needs_gpu
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from rapt.generate.models import DEFAULT
from rapt.integrations.transformers import batching
from rapt.integrations.transformers.attention import attend
from rapt.integrations.transformers.mask import make_mask
from tiny_models import TINY, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    masking_utils,
)

TYPES = ("llama", "qwen3", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "minimax")
counts_tokens = pytest.mark.skipif(
    not hasattr(masking_utils, "create_compression_mask"), reason="this Transformers has indexers of an older form"
)
is_current = pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="needs Transformers 5.27")
SPARSE_TYPES = tuple(
    pytest.param(name, marks=counts_tokens) for name in ("deepseek_v32", "glm_moe_dsa", "minimax_m3_vl_text")
)
HYBRID_TYPES = ("qwen3_5_text", "qwen3_next", "kimi_linear", "olmo_hybrid")
MAMBA_TYPES = ("nemotron_h", "granitemoehybrid", "falcon_h1")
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


@pytest.mark.parametrize("model_type", [*HYBRID_TYPES, *(pytest.param(name, marks=is_current) for name in MAMBA_TYPES)])
def test_recurrent_layers_follow_the_config(here, model_type):
    def launches():
        return sum(count for (_, name), count in rapt.kernels().items() if re.search("delta|layer", name))

    inputs, options = padded("left", here.device), {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    logits, counts = [], [launches()]
    for model in pair(model_type, here.device):
        logits.append(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits)
        counts.append(launches())
    assert_close(*logits)
    assert counts[0] + 6 <= counts[1] == counts[2]


@is_current
@pytest.mark.parametrize("model_type", HYBRID_TYPES)
def test_a_decode_step_is_one_call_on_the_states_in_the_cache(model_type):
    model, tokens = pair(model_type, "cpu")[0], torch.randint(3, 300, (2, 6))
    cache = model(tokens[:, :5]).past_key_values
    state, seen = cache.layers[0].recurrent_states[0], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), keywords=None):
            result = function(*args, **(keywords or {}))
            seen.append((function.__name__, getattr(result, "shape", None)))
            return result

    with Watch():
        model(tokens[:, 5:], cache=cache)
    assert cache.layers[0].recurrent_states[0] is state
    assert not [name for name, shape in seen if shape == state.shape or "convolution" in name]


@is_current
@pytest.mark.parametrize("model_type", HYBRID_TYPES)
def test_invariant_recurrent_layers_ignore_cuts_and_padding_and_hand_their_cache_back(here, model_type):
    ours, stock = pair(model_type, here.device)
    layer = next(module for module in ours.modules() if hasattr(module, "rapt_config"))
    ours, tokens = copy.deepcopy(ours), torch.randint(3, 300, (1, 40), device=here.device)
    rapt.integrations.transformers.set_batch_invariant(ours)
    cache = ours(tokens[:, :37]).past_key_values
    rapt.integrations.transformers.set_batch_invariant(ours, False)
    assert_close(ours(tokens[:, 37:], cache=cache).logits, stock(tokens).logits[:, 37:])

    layer = copy.deepcopy(layer)
    rapt.integrations.transformers.set_batch_invariant(layer)
    for linear in (module for module in layer.modules() if isinstance(module, torch.nn.Linear)):
        linear.forward = lambda x, w=linear.weight: (x[..., None, :] * w).sum(-1)  # a product's bits follow its rows
    x = torch.randn(1, 43, stock.config.hidden_size, device=here.device)
    mask, cache = (torch.arange(43, device=here.device) >= 3)[None], transformers.DynamicCache(config=stock.config)
    pieces = [layer(part, cache=cache) for part in x[:, 3:].split([19, 1, 1, 19], 1)]
    assert torch.equal(torch.cat(pieces, 1), layer(x, attention_mask=mask)[:, 3:])


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, pytest.param({"prompt_lookup_num_tokens": 3}, marks=is_current)],
    ids=["beams", "drafts"],
)
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h"])
def test_hybrid_caches_are_reordered_and_rolled_back(here, model_type, options):
    tokens = torch.randint(3, 9, (1, 24), device=here.device)
    ours, stock = (
        model.generate(tokens, max_new_tokens=8, do_sample=False, **options) for model in pair(model_type, here.device)
    )
    assert torch.equal(ours, stock)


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


def packed(device, rows=1):
    positions = torch.cat([torch.arange(n) for n in LENGTHS]).repeat(rows, 1)
    return {"input_ids": torch.randint(3, 300, positions.shape).to(device), "position_ids": positions.to(device)}


def alone(model, inputs):
    return torch.cat([model(part).logits for part in inputs["input_ids"].split(LENGTHS, 1)], 1)


@pytest.mark.parametrize("model_type", TYPES + HYBRID_TYPES + SPARSE_TYPES[:2])
@pytest.mark.parametrize("has_offsets", [False, True])
def test_each_packed_sequence_is_as_if_alone(here, model_type, has_offsets):
    (ours, stock), inputs, offsets = pair(model_type, here.device), packed(here.device), here.tensor([0, *LENGTHS])
    inputs |= dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"] * has_offsets, offsets.cumsum(0))
    assert_close(ours(**inputs, use_cache=False).logits, alone(stock, inputs))


@pytest.mark.parametrize("model_type", ["minimax", *HYBRID_TYPES])
def test_states_do_not_cross_sequences_in_several_rows_by_default(here, model_type):
    (ours, stock), inputs = pair(model_type, here.device), packed(here.device, rows=2)
    assert_close(ours(**inputs).logits, alone(stock, inputs))


@pytest.mark.parametrize(
    ("model_type", "rows", "cause"),
    [
        ("jamba", 2, "JambaMambaMixer would carry"),
        pytest.param("deepseek_v32", 2, "takes only one", marks=counts_tokens),
        pytest.param("minimax_m3_vl_text", 1, "among other sequences' keys", marks=counts_tokens),
    ],
)
def test_packing_that_would_leak_is_refused(model_type, rows, cause):
    with pytest.raises(NotImplementedError, match=cause):
        pair(model_type, "cpu")[0](**packed("cpu", rows))


def test_any_indexer_that_ignores_the_packing_is_refused():
    x, offsets, own = torch.randn(1, 1, 4, 8), torch.tensor([0, 2, 4]), torch.arange(4).view(1, 4, 1)
    assert torch.allclose(attend(None, x, x, x, None, indices=own, cu_seq_lens_q=offsets)[0], x.transpose(1, 2))
    with pytest.raises(NotImplementedError, match="among other sequences' keys"):
        attend(None, x, x, x, None, indices=own - 1, cu_seq_lens_q=offsets)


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


@pytest.mark.parametrize("kind", ["skips", "adds", "heads", "boolean"])
def test_a_mask_that_is_not_made_of_runs(here, kind):
    seen = (torch.rand(2, 4 if kind == "heads" else 1, 9, 9) < 0.6) | torch.eye(9, dtype=torch.bool)
    mask = here.to(torch.where(seen, torch.randn(9, 9) * (kind == "adds"), torch.finfo().min))
    (ours, stock), ids = pair("llama", here.device), torch.randint(3, 300, (2, 9), device=here.device)
    given = here.to(seen) if kind == "boolean" else mask
    assert_close(ours(ids, attention_mask=given).logits, stock(ids, attention_mask=mask).logits)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"head_mask": torch.ones(4)}, "uses head_mask"), ({"output_attentions": True}, "uses output_attentions")],
)
def test_what_rapt_cannot_express(inputs, message):
    with pytest.raises(NotImplementedError, match=message):
        attend(None, *torch.randn(3, 1, 2, 5, 8), None, **inputs)


@pytest.mark.download
def test_real_t5():
    name = "google-t5/t5-small"
    texts = ["translate English to German: The house is wonderful.", "translate English to French: Thank you."]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 9, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    before = sum(rapt.kernels().values())
    ours, stock = (
        AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation=attention).generate(**inputs, **options)
        for attention in ("rapt", "eager")
    )
    assert_close(ours.logits, stock.logits)
    assert "wunderbar" in AutoTokenizer.from_pretrained(name).decode(ours.sequences[0])
    assert sum(rapt.kernels().values()) > before


@is_current
@pytest.mark.parametrize(
    "model_type", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "phimoe", "qwen2_moe", "diffllama", "jetmoe"]
)
def test_continuous_batching(here, model_type, monkeypatch):
    """Prompts are cut into chunks. Only a model that reads its whole cache as it is stored gets block tables."""
    calls, paged = [], rapt.flash_attn_with_kvcache
    monkeypatch.setattr(rapt, "flash_attn_with_kvcache", lambda *a, **k: calls.append(k) or paged(*a, **k))
    (ours, stock), prompts = pair(model_type, here.device), [torch.randint(3, 300, (n,)).tolist() for n in LENGTHS]
    config = transformers.GenerationConfig(max_new_tokens=7, do_sample=False, eos_token_id=-1, pad_token_id=0)
    settings = transformers.ContinuousBatchingConfig(page_size=8, num_blocks=64, max_batch_tokens=16)
    results = ours.generate_batch(prompts, config, continuous_batching_config=settings, progress_bar=False)
    for prompt, result in zip(prompts, results.values(), strict=True):
        expected = stock.generate(here.tensor([prompt], torch.long), config)[0, len(prompt) :]
        assert result.generated_tokens == expected.tolist()
    assert ours.config._attn_implementation == "rapt" and any("block_table" in call for call in calls) == (
        model_type == "llama"
    )


@is_current
@pytest.mark.parametrize(("model_type", "cause"), [("gpt_neox", "keywords"), ("qwen3_next", "linear_attention")])
def test_a_model_that_cannot_be_batched_is_refused(model_type, cause):
    with pytest.raises(NotImplementedError, match=f"cannot run on Rapt in continuous batching: .*{cause}"):
        pair(model_type, "cpu")[0].generate_batch([[5, 6]], transformers.GenerationConfig(max_new_tokens=1))


def test_continuous_batching_names_the_version_that_it_needs(monkeypatch):
    monkeypatch.setattr(batching.transformers, "__version__", min(transformers.__version__, "5.17.0", key=Version))
    with pytest.raises(NotImplementedError, match=r"continuous batching on Rapt needs 5\.27 or later"):
        pair("llama", "cpu")[0].generate_batch([[5, 6]], transformers.GenerationConfig(max_new_tokens=1))


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_left_padded_prefill_compiles(here, model_type):
    (ours, stock), inputs = pair(model_type, here.device), padded("left", here.device)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_close(compiled(**inputs).logits, stock(**inputs).logits)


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
    named = ["gemma4_text", "pegasus_x", "videoprism", "mllama", "deepseek_v4", "qwen2_vl"]
    named += {"inkling2_text", "inkling_mm_model"} & set(transformers.CONFIG_MAPPING)  # 5.17 lacks the first
    done = subprocess.run(
        [sys.executable, script, "--jobs=1", "--sample=8", "--verbose", *named], capture_output=True, text=True
    )
    right = re.search(r"^right: : (.*)", done.stdout, re.MULTILINE)
    assert done.returncode == 0 and right and set(named) <= set(right[1].split()), done.stdout + done.stderr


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


def test_the_switch_gives_a_decode_the_bits_of_a_prefill(here):
    """The projections' bits are PyTorch's matter, so one layer's attention is called alone."""
    model = copy.deepcopy(pair("llama", here.device)[0])
    rapt.integrations.transformers.set_batch_invariant(model)
    layer, (q, k, v) = model.model.layers[0].self_attn, here.randn(3, 2, 4, 700, 64)
    visible = here.to(torch.ones(2, 1, 700, 700, dtype=torch.bool).tril())
    visible[1, :, :, :37] = False
    whole = attend(layer, q, k, v, visible)[0]
    assert torch.equal(attend(layer, q[:, :, -1:], k, v, visible[:, :, -1:])[0], whole[:, -1:])
    assert torch.equal(attend(layer, q[1:, :, -1:], k[1:, :, 37:], v[1:, :, 37:], None)[0], whole[1:, -1:])
