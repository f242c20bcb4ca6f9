// The long way's start: checking a request, and finding its chunks.
#pragma once

#include "cuda/recurrent/layer/layout.cuh"

// By a warp. Without `recent` a checkpoint ends it.
DEVICE rapt_chunk find_chunk(const rapt_recurrent &p, const rapt_layer_request &x, int first) {
    const int token = first + fresh_lane();
    const bool ends =
        !rapt_has_recent(&p) && token < x.r.length && rapt_checkpoint(&p, x.r.index, x.r.start + token) >= 0;
    const unsigned all = __ballot_sync(FULL_WARP, ends);
    return rapt_chunk_at(&x, first, all ? first + __ffs((int)all) : x.r.length);
}

// By a warp: asks L2 for a chunk's inputs, so that the block need not wait for memory.
template <typename F>
DEVICE void prefetch_tokens(const layer_block<F> &block, int first) {
    const rapt_recurrent &p = block.p;
    const rapt_request &r = block.c.x.r;
    const int token = first + block.lane / 2, line = 128 * (block.lane % 2), kind = block.warp % 4;
    const rapt_view &view = kind < RAPT_TOKEN_PARTS ? *rapt_part_view(&p, (rapt_part)kind)
                            : block.warp < 4        ? p.gates.g
                                                    : p.gated_norm.gate;
    prefetch_line(rapt_at(&view, r.index, r.start + token,
                          rapt_part_head(block.c.head, (rapt_part)rapt_min(kind, RAPT_VALUE_PART))) +
                      line,
                  token < r.length && view.data &&
                      line < (&view == &p.gates.g ? 1 : 2 * rapt_min(p.dim, p.dim_v)));
}

// By a warp, without a look at the record, which the other kernel may have changed.
DEVICE uint64_t tree_of(const rapt_recurrent &p, const rapt_request &r) {
    uint64_t unlike_chain = 0;
    rapt_fault unused;
    if (fresh_lane() < r.length)
        rapt_read_parent(&p, &r, fresh_lane(), &unlike_chain, &unused);
    return tree_of_lanes(unlike_chain);
}

// Whether the request is this kernel's, and legal.
template <typename F>
DEVICE bool begin_head(const layer_params &d, layer_control<F> &c, int item) {
    const recurrent_params &a = d.a;
    const rapt_recurrent &p = a.p;
    const rapt_state_tile at = rapt_state_tile_of(&p, &a.tiling, item);
    const rapt_head head = {at.head, at.key_head};
    rapt_layer_request x;
    rapt_fault unused;
    bool is_sound = rapt_resolve_request(&p, at.request, &x.r, &unused);
    if (x.r.length > a.short_len || (is_sound && !x.r.length && x.r.source < 0 && x.r.destination < 0))
        return false;
    if (d.parts_trees && (tree_of(p, x.r) == RAPT_CHAIN) != F::IS_ORDERED)
        return false;
    int clash = at.request;
    if (warp_id() == 0) {
        is_sound = read_layer_request(a, p.recent.layout, at.head, x) && is_sound;
        const rapt_chunk first = find_chunk(p, x, 0);
        if (threadIdx.x == 0)
            c.x = x, c.head = head, c.chunk = first;
    } else {
        clash = rapt_find_clash(&p, &x.r, (int)threadIdx.x - 32, (int)blockDim.x - 32, a.compared);
        is_sound &= verdict_of(a, at.request) < FAULTED;
    }
    if (!__syncthreads_or(!is_sound || clash != at.request)) // all also wait for the request
        return true;
    if (clash != at.request || threadIdx.x == 0)
        report_request(a, at.request, at.head, clash);
    fill_output(p, at.request, {x.r.start, x.r.start + x.r.length}, at.head, 0, p.dim_v, NAN);
    return false;
}
