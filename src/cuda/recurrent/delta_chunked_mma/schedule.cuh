// How one of a block's warps finds its items, in the terms of plan/schedule/recurrent.h.
#pragma once

#include "cuda/recurrent/delta_chunked_mma/layout.cuh"

constexpr int MOST_NARROW_WAVES = 12;

DEVICE rapt_cut_request cut_request(const chunked_params &c, int b, bool splits) {
    rapt_cut_request x = {};
    rapt_fault unused;
    if (b >= c.a.p.batch)
        return x;
    x.resolved = rapt_resolve_request(&c.a.p, b, &x.r, &unused);
    // Segments run side by side, so they could not write a slot in order.
    if (x.r.length > c.a.short_len)
        x.segments = splits && x.r.length > c.a.segment_tokens && verdict_of(c.a, b) == ALONE
                         ? rapt_ceil_div(x.r.length, c.a.segment_tokens)
                         : 1;
    return x;
}

DEVICE rapt_delta_pass pass_of(const chunked_params &c, int state_warps) {
    return {&c.a.p, c.a.segment_tokens, state_warps, c.is_second_pass};
}

// A wide item takes a little less time than two narrow ones, so it pays where it fills the last wave.
DEVICE progress survey(const chunked_params &c, bool may_be_wide, bool splits) {
    const rapt_recurrent &p = c.a.p;
    int64_t narrow = 0, wide = 0, work = 0;
    int longest = 0, saved = 0;
#pragma unroll 1
    for (int b = fresh_lane(); b - fresh_lane() < p.batch; b += 32) {
        const rapt_cut_request x = cut_request(c, b, splits);
        const int items = rapt_delta_items(pass_of(c, NARROW_WARPS), x.segments),
                  tokens = x.segments > 1 ? c.a.segment_tokens : x.r.length;
        narrow += items, wide += rapt_delta_items(pass_of(c, WIDE_WARPS), x.segments),
            work += (int64_t)items * tokens;
        longest = rapt_max(longest, items ? tokens : 0),
        saved = rapt_min(saved + rapt_max(x.segments - 1, 0), c.most_saved + 1);
    }
    const auto sum = [](int64_t x) { return __shfl_sync(FULL_WARP, warp_scan(x), 31); };
    narrow = sum(narrow), wide = sum(wide);
    const int waves = __float2int_ru(
        __fdividef((float)(sum(work) * p.heads),
                   (float)gridDim.x * (float)rapt_max(__reduce_max_sync(FULL_WARP, longest), 1)));
    const bool is_wide = may_be_wide && wide < narrow && (waves % 2 == 0 || waves > MOST_NARROW_WAVES);
    // Only requests that overlap, which is a fault, can need more room than there is.
    return {(is_wide ? wide : narrow) * p.heads,
            0,
            0,
            0,
            is_wide ? WIDE_WARPS : NARROW_WARPS,
            splits && __reduce_add_sync(FULL_WARP, saved) <= c.most_saved};
}

// A block's numbers only grow, so a window of 32 requests slides over the batch.
DEVICE void find_item(const chunked_params &c, progress &kept, int64_t number, item &found) {
    progress at = kept;
    if (fresh_lane() == 0)
        found.length = 0;
    __syncwarp(); // the writers wait for that, and for the reads of the progress
#pragma unroll 1
    for (; at.next < c.a.p.batch && number < at.total; at.next += 32) {
        const rapt_cut_request x = cut_request(c, at.next + fresh_lane(), at.splits);
        const int64_t count = (int64_t)rapt_delta_items(pass_of(c, at.state_warps), x.segments) * c.a.p.heads,
                      end = at.before + warp_scan(count);
        const int saved = rapt_max(x.segments - 1, 0), saved_end = at.saved_before + warp_scan(saved);
        if (end - count <= number && number < end && (!saved || saved_end <= c.most_saved))
            found = rapt_delta_item_of(pass_of(c, at.state_warps), &x, (int)(number - (end - count)),
                                       saved_end - saved);
        if (__any_sync(FULL_WARP, number < end))
            break;
        at.before = __shfl_sync(FULL_WARP, end, 31), at.saved_before = __shfl_sync(FULL_WARP, saved_end, 31);
    }
    if (fresh_lane() == 0)
        kept.before = at.before, kept.next = at.next, kept.saved_before = at.saved_before;
}

// Finds its inputs, and checks it as request_is_legal() does for a block.
DEVICE void complete_item(const recurrent_params &a, item &w, int state_warps, bool is_layer) {
    __syncwarp(); // all wait for the item
    if (!w.length)
        return;
    float slope;
    rapt_layer_request x = {w.r};
    bool is_sound = w.is_legal && read_slope(a.p, w.head, &slope) && verdict_of(a, w.r.index) < FAULTED;
    if (is_layer)
        is_sound &= read_layer_request(a, a.p.recent.layout, w.head, x);
    const int clash = rapt_find_clash(&a.p, &w.r, fresh_lane(), 32, a.compared);
    if (fresh_lane() == 0)
        w.inputs = rapt_inputs_of(&a.p, &w, state_warps, is_layer), w.past = x.past;
    if (!__any_sync(FULL_WARP, !is_sound || clash != w.r.index))
        return;
    report_request(a, w.r.index, w.head, clash);
    __syncwarp(); // the verdict waits for its readers
    w.is_legal = false;
}

// The blocks begin with their own numbers. Each item then draws one, so the last draw can clear the counter.
DEVICE int64_t draw_number(const chunked_params &c, int64_t total) {
    int64_t drawn = total;
    if (total > gridDim.x && fresh_lane() == 0) {
        drawn = (int64_t)atomicAdd(&c.a.scratch->counters.next_tile, 1ull);
        if (drawn == total - 1)
            c.a.scratch->counters.next_tile = 0;
    }
    return __shfl_sync(FULL_WARP, drawn, 0) + gridDim.x;
}
