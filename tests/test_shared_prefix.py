"""shared_prefix changes only the rounding, whatever the sequences share."""

import dataclasses
import math

import oracle
import pytest
import rapt
import torch
from cases import Case, Sequence, check_case
from conftest import needs_gpu
from hypothesis import given, settings
from hypothesis import strategies as st

one_of = st.sampled_from
FEATURES = [
    {}, {"append": True}, {"append": True, "rotary_pairs": 16}, {"window": (300, 0)}, {"chunk": 400}, {"tree": True},
    {"sinks": "float32"}, {"alibi": "batch", "softcap": 30.0}, {"fp8": "batch"}, {"fp8": "heads", "append": True},
    {"dim": 576, "dim_v": 512, "latent": True}, {"dim": 192, "dim_v": 128}, {"dim": 256, "dtype": torch.float16},
    {"remap": True, "index_dtype": torch.int64, "layout": "head_major"}, {"causal": False}, {"dtype": torch.float32},
]  # fmt: skip


@pytest.mark.parametrize("features", FEATURES, ids=lambda features: "-".join(features))
@settings(max_examples=8)
@given(data=st.data())
def test_any_tree_of_prefixes(here, features, data):
    draw, sequences = data.draw, []
    random = draw(st.randoms(use_true_random=True))
    for b in range(draw(one_of([9, 2, 24]))):
        q_len = random.choice([1, 1, 1, 2, 5, 0, 40 if b == 3 else 1])
        source = random.randrange(b) if b else 0
        held = max(sequences[source].stored, 0) if b else 0
        shared = min(random.choice([held, held, 256, random.randint(0, held)]), held)
        stored = -1 if b and random.random() < 0.1 else shared + random.choice([0, 1, 70] if shared else [520, 200])
        sequences.append(Sequence(q_len, stored, q_len * ("append" in features), 0, source, shared * (stored > 0)))
    case = Case(
        "ragged", tuple(sequences), kv_heads=draw(one_of([2, 1])), group=draw(one_of([4, 1, 7])),
        page=draw(one_of([16, 1, 24, 256])), causal=True, shared_prefix=True,
    )  # fmt: skip
    check_case(dataclasses.replace(case, **features), here)


def test_every_provider_takes_the_flag(target):
    sequences = tuple(Sequence(1, 300 + b, 0, 0, 0, 256) for b in range(3))
    check_case(Case("kvcache", sequences, page=256, shared_prefix=True), target)


def test_it_is_refused_with_batch_invariance():
    x = torch.ones(1, 1, 1, 8)
    with pytest.raises(ValueError, match="shared_prefix is given with batch_invariant"):
        rapt.flash_attn_func(x, x, x, shared_prefix=True, batch_invariant=True)


class Step:
    """Sequences of 320 keys in pages of 64, of which those in one group share the first four. With less capacity a GPU
    would not search."""

    def __init__(self, here, groups, heads=4):
        self.q, (self.k, self.v) = here.randn(len(groups), 1, heads, 64), here.randn(2, 5 * len(groups), 64, 1, 64)
        self.table = here.to(torch.arange(5 * len(groups)).view(-1, 5))
        self.table = torch.nn.functional.pad(self.table, (0, 2**14 // len(groups)), value=-1)
        self.regroup(groups)

    def regroup(self, groups):
        self.table[:, :4] = 5 * torch.tensor(groups)[:, None] + torch.arange(4)

    def run(self):
        return rapt.flash_attn_with_kvcache(
            self.q, self.k, self.v, cache_seqlens=320, block_table=self.table, shared_prefix=True
        )

    def assert_right(self, out, rows):
        for b in rows:
            oracle.assert_attention(out[b], self.q[b], *(x[self.table[b, :5]].flatten(0, 1) for x in (self.k, self.v)))


@pytest.mark.parametrize(("batch", "heads"), [(1100, 4), (500, 64)])
def test_more_sequences_than_can_share(here, batch, heads):
    step = Step(here, [b % 3 for b in range(batch)], heads)
    out = step.run()
    step.assert_right(out, range(0, batch, 23))
    assert oracle.same_bits(out, step.run())


@needs_gpu
def test_a_replay_finds_the_groups_anew(gpu):
    step = Step(gpu, [0, 1, 2, 3, 4])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step.run()
    for groups in ([1, 0, 1, 0, 4], [0, 1, 2, 3, 4], [2] * 5):
        step.regroup(groups)
        graph.replay()
        step.assert_right(out, range(5))


@needs_gpu
@pytest.mark.parametrize("spoiled", [[0, 2, 3], [2], [0]])
def test_a_bad_page_is_a_fault_only_for_those_who_need_it(gpu, spoiled):
    step = Step(gpu, [0, 1, 0, 0, 1])
    step.table[spoiled, 2] = 999
    out = step.run()
    with pytest.raises(ValueError, match=rf"block_table: sequence {spoiled} has page id 999"):
        rapt.check()
    assert out[spoiled].isnan().all()
    step.assert_right(out, [b for b in range(5) if b not in spoiled])


def test_nan_reaches_only_those_who_see_it(here):
    step = Step(here, [0, 0, 0])
    step.q[0], step.v[step.table[1, 4]] = math.nan, math.nan
    out = step.run()
    assert out[:2].isnan().all()
    step.assert_right(out, [2])
