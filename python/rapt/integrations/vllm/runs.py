"""Cuts a sparse layer's step into runs of tokens. It does not import vLLM, and never waits for a GPU.

The first tokens of a new prompt choose every key, so dense attention over expanded keys gives their result with under
a third of the products, and without the indexer.
"""

import dataclasses
import itertools

from rapt.integrations.vllm.layer import Step

# On an H100, in the time that dense attention saves for one query and one key: what a cut step costs for each token,
# whose query vLLM then copies, and for each run.
_TOKEN_COST, _RUN_COST = 300, 300_000


@dataclasses.dataclass
class Run:
    is_dense: bool
    rows: slice
    requests: slice
    longest: int  # of its requests' rows

    def of(self, step: Step) -> Step:
        """A sparse run ends where a request does, so its queries keep their positions."""
        count, requests = self.rows.stop - self.rows.start, self.requests
        offsets = (step.query_start_loc[requests.start : requests.stop + 1] - self.rows.start).clamp_(0, count)
        return Step(
            count, self.longest, offsets, step.max_seq_len, step.seq_lens[requests], step.block_table[requests], None,
            step.causal,
        )  # fmt: skip


def cut(query_lengths: list[int], lengths: list[int], count: int, shortest: int) -> list[Run]:
    """No runs if that would not pay. A query chooses `count` keys, and prompts up to `shortest` are not worth a run."""
    pieces, saved = [], 0
    for request, (queries, length) in enumerate(zip(query_lengths, lengths, strict=True)):
        dense = min(queries, count) if shortest < queries == length else 0
        pieces += [(is_dense, request, rows) for is_dense, rows in ((True, dense), (False, queries - dense)) if rows]
        saved += dense * dense // 2
    runs, row = [], 0
    for is_dense, group in itertools.groupby(pieces, lambda piece: piece[0]):
        _, requests, sizes = zip(*group, strict=True)
        runs.append(
            Run(is_dense, slice(row, row := row + sum(sizes)), slice(requests[0], requests[-1] + 1), max(sizes))
        )
    return runs if saved > _TOKEN_COST * row + _RUN_COST * len(runs) else []
