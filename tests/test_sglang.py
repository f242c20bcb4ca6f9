"""The SGLang plug-in's steps, on tensors laid out as SGLang's. scripts/sglang_check.py runs them inside SGLang."""

from types import SimpleNamespace

import oracle
import pytest
import rapt
import torch
from rapt.integrations.sglang import rows, states, step

DIM = 64


def layer(kind="DECODER", **changes):
    fields = {"scaling": 0.2, "logit_cap": 0.0, "sliding_window_size": -1, "use_irope": False}
    return SimpleNamespace(attn_type=SimpleNamespace(name=kind), **step._LAYER_FEATURES | fields | changes)


@pytest.mark.parametrize("counts", [None, (70, 1)], ids=["decode", "extend"])
@pytest.mark.parametrize("page", [1, 16])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {}),
        ({"sliding_window_size": 30, "logit_cap": 2.0}, {"window": (30, 0), "softcap": 2.0}),
        ({"use_irope": True}, {"chunk": 50}),
    ],
)
def test_a_step_attends_to_its_requests_slots(here, page, counts, changes, expected):
    lengths, requests = (200, 170), (2, 0)
    table = torch.randperm(624 // page, dtype=torch.int32).view(3, -1)
    table[0, : 160 // page] = table[2, : 160 // page]
    (k, v), q = here.randn(2, 624, 2, DIM), here.randn(sum(counts or (1, 1)), 4, DIM)
    offsets = counts and step.offsets_of(here.tensor(counts))
    own = step.Step(here.to(table), here.tensor(requests, torch.int64), page, here.tensor(lengths), offsets, True)
    given = q.new_empty(len(q), 4 * DIM) if page > 1 else None
    out = own.attend(q, {"k_cache": k, "v_cache": v}, given, **step.options_of(layer(**changes), 50))
    assert given is None or out.data_ptr() == given.data_ptr()
    for row, length, queries, result in zip(
        requests, lengths, *(x.cpu().split(counts or 1) for x in (q, out.view_as(q))), strict=True
    ):
        slots = (table[row, :, None] * page + torch.arange(page)).flatten()[:length]
        oracle.assert_attention(result, queries, k.cpu()[slots], v.cpu()[slots], causal=True, scale=0.2, **expected)


def test_a_mask_of_drafts_becomes_each_nodes_bits():
    trees = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]], [[1, 0, 0], [1, 1, 0], [1, 1, 1]]], dtype=torch.bool)
    for lengths in ([5, 2], [0, 0]):
        mask = torch.cat(
            [torch.cat([tree.new_ones(3, n), tree], 1).flatten() for tree, n in zip(trees, lengths, strict=True)]
        )
        padded = torch.tensor([*lengths, 1])
        assert step.trees_of(mask, padded, 3)[:2].tolist() == [[1, 3, 5], [1, 3, 7]]


@pytest.mark.parametrize("format", rows.SMALL.values())
@pytest.mark.parametrize("heads", [1, 3])
def test_rows_of_bytes_hold_a_small_cache_and_move_whole(here, format, heads):
    layout, slots, length = rows.Rows(format, heads, DIM, DIM), here.tensor([0, 0, 4, 9, 2]), here.tensor([3])
    keys, values = (here.to(torch.zeros(16, 1, width, dtype=torch.uint8)) for width in layout.widths())
    k, v = here.randn(2, 5, heads, DIM).bfloat16()
    q, planes = here.randn(1, 2 * heads, DIM).bfloat16(), layout.planes(keys, values)
    usual = rapt.allocate_cache(16, 1, heads, DIM, format, like=q)
    for cache in (usual, {name: x[None] for name, x in planes.items()}):
        rapt.write_cache(k=k, v=v, slots=slots, **cache)  # padding writes slot 0
    for x in (keys, values):
        x[7], x[9] = x[9], 0
    out = step.Step(here.tensor([[4, 7, 2]]), None, 1, length, None, False).attend(q, planes)
    stored = rapt.read_cache(slots=slots[2:], dtype=torch.float32, **usual)
    scores = q[0].float().unflatten(0, (heads, 2)) @ stored[0].permute(1, 2, 0) * DIM**-0.5
    expected = scores.softmax(-1) @ stored[1].transpose(0, 1)
    torch.testing.assert_close(out.float().view_as(expected), expected, atol=2**-6, rtol=2**-7)


def test_padding_names_no_state_and_tracked_requests_get_checkpoints():
    assert step.used_slots(torch.tensor([4, 0, -1])).tolist() == [4, -1, -1]
    offsets, is_tracked = torch.tensor([0, 3, 5, 8]), torch.tensor([True, False, True])
    found = step.checkpoints_of(offsets, 8, is_tracked, torch.tensor([2, -1, 3]), torch.tensor([7, 8, 9]))
    assert found.tolist() == [-1, 7, -1, -1, -1, -1, -1, 9]


def test_trees_are_read_only_to_verify_and_padding_gets_a_chain():
    trees, mask = step.Trees(4, 3, "cpu", True), torch.tensor([1, 0, 0, 1, 1, 0, 1, 0, 1] + [0] * 9, dtype=torch.bool)
    for verifies, first in ((False, [1, 3, 7]), (True, [1, 3, 5])):
        mode, drafts = SimpleNamespace(is_target_verify=verifies.__bool__), SimpleNamespace(custom_mask=mask)
        trees.read(SimpleNamespace(forward_mode=mode, seq_lens=torch.tensor([9, 1]), batch_size=2, spec_info=drafts))
        assert trees.of(torch.tensor([5, -1])).tolist() == [first, [1, 3, 7]]


@pytest.mark.parametrize("state_type", [torch.float32, torch.bfloat16])
def test_a_copy_of_a_slot_keeps_a_path_of_its_own(here, state_type):
    slots, width = states.Slots(4, 2, DIM, DIM, torch.bfloat16, 4, 3), 8 * DIM
    weights = {"A_log": here.randn(4) - 4, "dt_bias": here.randn(4), "conv_weights": here.randn(width, 4), "bias": None}
    own = SimpleNamespace(q_dim=2 * DIM, k_dim=2 * DIM, v_dim=4 * DIM, **weights)
    pool, inputs = here.to(torch.zeros(4, *slots.shape(state_type), dtype=state_type)), here.randn(35, width + 8)

    def run(tokens, source, destination, **options):
        indices = here.tensor([source]), here.tensor([destination])
        return slots.run(own, *inputs[None, tokens].split([width, 4, 4], -1), pool, *indices, **options)[0, -1]

    tree = here.tensor([[0b1, 0b11, 0b101, 0b1101]], torch.int64)
    run(slice(30), -1, 1)
    run(slice(30, 34), 1, 1, tree_mask=tree)
    pool[2] = pool[1]
    states.keep(pool, here.tensor([1, 2, 1, -1]), tree.expand(4, -1), here.tensor([3, 1, -1, 0]))
    for slot, path in ((1, [30, 32, 33]), (2, [30, 31])):
        out = run([34], slot, slot, kept=states.kept_of(pool)[[slot]])
        expected = run([*range(30), *path, 34], -1, -1)
        torch.testing.assert_close(out, expected, atol=2**-6 * expected.abs().max().item(), rtol=0)
    assert not pool[3].any()


def test_what_rapt_lacks_is_refused():
    for unusual, cause in (
        (layer(xai_temperature_len=8), "xai_temperature_len"),
        (layer("DECODER_BIDIRECTIONAL"), "type"),
    ):
        with pytest.raises(NotImplementedError, match=cause):
            step.options_of(unusual, None)
    step.check_batch(SimpleNamespace(**step._BATCH_FEATURES))
    with pytest.raises(NotImplementedError, match="bidir_blocks"):
        step.check_batch(SimpleNamespace(**step._BATCH_FEATURES | {"bidir_blocks": torch.zeros(2, 2)}))
