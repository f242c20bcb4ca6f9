"""flash-linear-attention's signatures on the delta rule."""

import pytest
import torch
from rapt import fla
from recurrent_cases import assert_close, steps


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize(
    ("function", "gate", "per_channel"),
    [
        (fla.chunk_gated_delta_rule, "g", False),
        (fla.fused_recurrent_gated_delta_rule, "g", False),
        (fla.fused_recurrent_gated_delta_rule, "gk", True),
        (fla.chunk_kda, "g", True),
        (fla.fused_recurrent_kda, "g", True),
    ],
)
def test_packed_sequences(here, function, gate, per_channel, v_first):
    (q, k), v, beta = torch.randn(2, 1, 30, 2, 16) / 4, torch.randn(1, 30, 2, 8), torch.rand(1, 30, 2)
    g, states = -torch.rand(1, 30, 2, 16 if per_channel else 1), torch.randn(2, 2, 16, 8)
    given = here.to((states.mT if v_first else states).contiguous().clone())
    out, final = function(
        *map(here.to, (q, k, v)), **{gate: here.to(g.squeeze(-1))}, beta=here.to(beta), initial_state=given,
        output_final_state=True, state_v_first=v_first, cu_seqlens=here.tensor([0, 11, 30], torch.int64),
    )  # fmt: skip
    assert torch.equal((given.mT if v_first else given).cpu(), states)
    for b, part in enumerate((slice(11), slice(11, 30))):
        rows, after = zip(
            *steps(*(x[0, part].double() for x in (q, k, v, g.exp(), beta)), states[b].double()), strict=True
        )
        assert_close(out[0, part], torch.stack(rows) / 4, torch.float32)
        assert_close(final[b].mT if v_first else final[b], after[-1], torch.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cp_context": object()}, NotImplementedError, "cp_context is given"),
        ({"initial_state": torch.zeros(3, 1, 8, 8)}, ValueError, "initial_state has 3 states"),
        ({"cu_seqlens": torch.tensor([0, 4])}, ValueError, "with cu_seqlens a B of 1"),
        ({"state_v_first": True, "transpose_state_layout": True}, ValueError, "expected one of the two"),
    ],
)
def test_wrong_call(options, error, message):
    x = torch.zeros(2, 4, 1, 8)
    with pytest.raises(error, match=message):
        fla.chunk_kda(x, x, x, x, x[..., 0], **options)
