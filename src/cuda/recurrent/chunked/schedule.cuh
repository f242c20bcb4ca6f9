// How one warp of a chunked kernel finds its block's items, in the terms of plan/schedule/recurrent.h.
#pragma once

#include "cuda/recurrent/delta.cuh"
#include "cuda/recurrent/recent.cuh"

constexpr int NARROW_WARPS = RAPT_NARROW_WARPS, WIDE_WARPS = RAPT_WIDE_WARPS;

using item = rapt_delta_item;

struct alignas(16) chunk_info {
    int start, count, checkpoint;
    int continues; // a checkpoint has cut the chunk short, and the rest comes in this same stage
};

struct chunked_params {
    recurrent_params a;
    int stages, most_saved;
    int wide_percent; // a wide item's time, over a narrow one's
    bool has_transitions, is_second_pass;
};

// launch_pass() launches the kernel with `c`.
template <typename LaunchPass>
static cudaError_t launch_passes(chunked_params &c, const recurrent_params &a, const rapt_route &r,
                                 LaunchPass launch_pass) {
    c = {a, r.prefill.stages, RAPT_PARTIAL_BYTES / RAPT_SEGMENT_BYTES(r.prefill.dim, a.p.dim_v) / a.p.heads,
         r.wide_percent, rapt_has_transitions(&a.p, &r.prefill)};
    const cudaError_t error = launch_pass();
    c.is_second_pass = true;
    return error || a.p.tokens.count <= a.segment_tokens ? error : launch_pass();
}

struct progress {
    int64_t total, before; // items: of the pass, and before request `next`
    int next, saved_before;
    int state_warps; // of this block
    bool splits, mixes;
};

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

DEVICE rapt_delta_pass pass_of(const chunked_params &c, int state_warps, bool mixes = false) {
    return {&c.a.p, c.a.segment_tokens, mixes ? NARROW_WARPS : state_warps, c.has_transitions, c.is_second_pass,
            mixes};
}

enum class widens { NEVER, WHOLE_REQUESTS, SOME_SEGMENTS, SEGMENTS_TOO };

// A wide item takes less time than two narrow ones, so it pays unless it leaves the last wave too empty.
DEVICE progress count_items(const chunked_params &c, widens kernel, bool splits) {
    const rapt_recurrent &p = c.a.p;
    int64_t narrow = 0, wide = 0, mixed = 0, work = 0;
    int longest = 0, saved = 0;
#pragma unroll 1
    for (int b = fresh_lane(); b - fresh_lane() < p.batch; b += 32) {
        const rapt_cut_request x = cut_request(c, b, splits);
        const int items = rapt_delta_items(pass_of(c, NARROW_WARPS), x.segments),
                  tokens = x.segments > 1 ? c.a.segment_tokens : x.r.length;
        narrow += items, wide += rapt_delta_items(pass_of(c, WIDE_WARPS), x.segments),
            work += (int64_t)items * tokens;
        mixed += rapt_delta_items(pass_of(c, NARROW_WARPS, true), x.segments);
        longest = rapt_max(longest, items ? tokens : 0),
        saved = rapt_min(saved + rapt_max(x.segments - 1, 0), c.most_saved + 1);
    }
    const auto sum = [](int64_t x) { return __shfl_sync(FULL_WARP, warp_scan(x), 31); };
    narrow = sum(narrow), wide = sum(wide), saved = __reduce_add_sync(FULL_WARP, saved);
    const bool may_be_wide = kernel >= (saved ? widens::SEGMENTS_TOO : widens::WHOLE_REQUESTS);
    const int waves = __float2int_ru(
        __fdividef((float)(sum(work) * p.heads),
                   (float)gridDim.x * (float)rapt_max(__reduce_max_sync(FULL_WARP, longest), 1)));
    const bool is_wide =
        may_be_wide && wide < narrow && (int64_t)(waves + 1) / 2 * c.wide_percent < 100ll * waves;
    // A block's warps keep their roles, so only with an item for each can some be wide and others narrow.
    const bool mixes = kernel == widens::SOME_SEGMENTS && narrow * p.heads > gridDim.x &&
                       (mixed = sum(mixed)) * p.heads <= gridDim.x;
    // Only requests that overlap, which is a fault, can need more room than there is.
    return {(mixes     ? mixed
             : is_wide ? wide
                       : narrow) *
                p.heads,
            0,
            0,
            0,
            is_wide ? WIDE_WARPS : NARROW_WARPS,
            splits && saved <= c.most_saved,
            mixes};
}

DEVICE progress survey(const chunked_params &c, widens kernel) {
    progress at;
#pragma unroll 1
    for (bool splits = true, is_settled = false; !is_settled; is_settled = at.splits == splits, splits = false)
        at = count_items(c, kernel, splits);
    return at;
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
        const int64_t count = (int64_t)rapt_delta_items(pass_of(c, at.state_warps, at.mixes), x.segments) *
                              c.a.p.heads,
                      end = at.before + warp_scan(count);
        const int saved = rapt_max(x.segments - 1, 0), saved_end = at.saved_before + warp_scan(saved);
        if (end - count <= number && number < end && (!saved || saved_end <= c.most_saved))
            found = rapt_delta_item_of(pass_of(c, at.state_warps, at.mixes), &x, (int)(number - (end - count)),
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

DEVICE void next_item(const chunked_params &c, progress &at, bool is_first, bool is_layer, item &w) {
    find_item(c, at, is_first ? blockIdx.x : draw_number(c, at.total), w);
    complete_item(c.a, w, at.state_warps, is_layer);
}

// By the warps that hold the state, for an item that is not legal.
DEVICE void spoil_output(const rapt_recurrent &p, const item &w, int state_warps) {
    fill_output(p, w.r.index, {w.start, w.start + w.has_output * w.length}, w.head, w.first_column,
                16 * state_warps, NAN, state_warps);
}
