"""The models that pool their keys or choose blocks of them, against eager attention."""

import copy
import functools
import re

import pytest
import rapt.integrations.transformers
import torch
import transformers
from tiny_models import tiny_config

# The launches of compress_keys and select_keys in a step.
CALLS = {"deepseek_v4": (3, 1), "glm5_next_text": (1, 1), "qwen4_text": (1, 1), "minimax_m3_vl_text": (0, 2)}
TINY_TOWER = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64, "projection_intermediate_size": 8}
LENGTHS = (23, 2, 13)  # none ends a group
pytestmark = [
    pytest.mark.parametrize("model_type", CALLS),
    pytest.mark.skipif(not hasattr(transformers, "Qwen4TextConfig"), reason="needs a later Transformers"),
]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@functools.cache
def pair(model_type, device):
    """The same weights on Rapt and on eager attention. Constant ones would hide faults, or tie all scores."""
    torch.manual_seed(0)
    config, maker = tiny_config(model_type), transformers.AutoModelForCausalLM
    if model_type == "glm5_next_text":  # which generates only with its vision tower
        config = transformers.Glm5NextConfig(text_config=config, vision_config=TINY_TOWER)
        maker = transformers.AutoModelForImageTextToText
    ours = maker.from_config(config, attn_implementation="rapt").eval()
    for name, weight in ours.named_parameters():
        if any(word in name for word in ("indexer", "compressor", "sinks", "embed")):
            weight += 0.3 * torch.randn_like(weight)
    stock = copy.deepcopy(ours.to(device))
    stock.set_attn_implementation("eager")
    return ours, stock


def padded(side, device):
    """After right padding, the last token leaves a gap among the keys."""
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    mask = {"left": mask.flip(1), "right": mask | (torch.arange(max(LENGTHS)) == max(LENGTHS) - 1)}.get(
        side, mask | True
    )
    return {
        "input_ids": (torch.randint(3, 300, mask.shape) * mask).to(device),
        "attention_mask": mask.long().to(device),
    }


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=2e-4, atol=2e-4)


def launches():
    kernels = rapt.kernels().items()
    return torch.tensor(
        [sum(n for (_, name), n in kernels if re.search(x, name)) for x in ("compress", "select_keys|top_k")]
    )


@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_every_step(here, model_type, side, cache):
    options = {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    options |= padded(side, here.device) | {
        "max_new_tokens": 9,
        "min_new_tokens": 9,
        "do_sample": False,
        "output_logits": True,
    }
    logits = []
    for model, steps in zip(pair(model_type, here.device), (9, 0), strict=True):
        before = launches()
        logits.append(model.generate(**options, return_dict_in_generate=True).logits)
        assert (launches() - before).tolist() == [steps * n for n in CALLS[model_type]]
    assert_close(*logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_position_without_a_cache(here, model_type, side):
    inputs = padded(side, here.device)
    assert_close(
        *(m(**inputs, use_cache=False).logits[inputs["attention_mask"] == 1] for m in pair(model_type, here.device))
    )


def test_a_cache_passes_between_the_two_inside_a_group(here, model_type):
    (ours, stock), tokens, cache = pair(model_type, here.device), here.to(torch.randint(3, 300, (2, 40))), None
    wanted = stock(tokens).logits.split([7, 12, 10, 11], 1)
    for model, part, logits in zip((ours, stock, ours, ours), tokens.split([7, 12, 10, 11], 1), wanted, strict=True):
        result = model(part, cache=cache)
        cache = result.past_key_values
        assert_close(result.logits, logits)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["beams", "drafts"])
def test_caches_are_reordered_and_rolled_back(here, model_type, options):
    tokens = here.to(torch.randint(3, 9, (1, 25)))
    assert torch.equal(
        *(m.generate(tokens, max_new_tokens=8, do_sample=False, **options) for m in pair(model_type, here.device))
    )


def test_one_graph(here, model_type):
    (ours, stock), inputs = pair(model_type, here.device), padded("left", here.device) | {"use_cache": False}
    compiled, is_valid = torch.compile(ours, backend="eager", fullgraph=True), inputs["attention_mask"] == 1
    assert_close(compiled(**inputs).logits[is_valid], stock(**inputs).logits[is_valid])


def test_sixteen_bits(here, model_type):
    """Rounding may change a choice, so most positions must be near."""
    ours, inputs = copy.deepcopy(pair(model_type, here.device)[0]).bfloat16(), padded("none", here.device)
    wanted, stock = (
        pair(model_type, here.device)[1](**inputs).logits,
        copy.deepcopy(pair(model_type, here.device)[1]).bfloat16(),
    )
    errors = [(model(**inputs).logits - wanted).norm(dim=-1).median() for model in (ours, stock)]
    assert errors[0] <= 1.5 * errors[1]
