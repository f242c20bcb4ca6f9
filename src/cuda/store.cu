// Writing into the cache: the append before attention, and the write by slot number. A warp takes one head of
// one token, its first half K and its second half V.
#include "cuda/pages.cuh"
#include "plan/element.h"

constexpr int HALF_WARP = 16;
constexpr int COPIED_HEADS = 8; // that a warp takes instead, where an append is a plain copy

// By half a warp, bit for bit.
DEVICE void copy_row(char *to, const char *from, int bytes) {
    const int lane = lane_id() % HALF_WARP;
    if (((uintptr_t)to | (uintptr_t)from | (unsigned)bytes) % 16 == 0) {
        for (int i = lane; i < bytes / 16; i += HALF_WARP)
            ((uint4 *)to)[i] = ((const uint4 *)from)[i];
    } else {
        for (int i = lane; i < bytes / 2; i += HALF_WARP)
            ((uint16_t *)to)[i] = ((const uint16_t *)from)[i];
    }
}

// By half a warp: elements `first` to `end` of a row.
DEVICE void store_elements(char *to, int to_dtype, const char *from, int dtype, int first, int end,
                           float descale) {
    const int bytes = rapt_dtype_bytes(dtype);
    if (to_dtype == dtype)
        copy_row(to + first * bytes, from + first * bytes, (end - first) * bytes);
    for (int d = first + lane_id() % HALF_WARP; to_dtype != dtype && d < end; d += HALF_WARP)
        rapt_store_cached(to, to_dtype, d, rapt_load(from, dtype, d), descale);
}

// By a whole warp. Elements past the rotary size keep their bits, unless they are quantised.
DEVICE void turn_row(char *to, int to_dtype, const char *from, const rapt_attention &p, int position,
                     float descale) {
    const int turned = 2 * p.rotary.pairs;
#pragma unroll 2
    for (int d = lane_id(); d < turned; d += 32)
        rapt_store_cached(to, to_dtype, d, rapt_turned(&p.rotary, position, from, p.dtype, d), descale);
    if (lane_id() < HALF_WARP)
        store_elements(to, to_dtype, from, p.dtype, turned, p.cache.dim, descale);
}

// By half a warp, with all its loads under way at once.
DEVICE void copy_heads(char *to, int64_t to_stride, const char *from, int64_t from_stride, int heads,
                       int bytes) {
    for (int at = lane_id() % HALF_WARP * 16; at < bytes; at += HALF_WARP * 16) {
        uint4 chunks[COPIED_HEADS];
#pragma unroll
        for (int h = 0; h < COPIED_HEADS; h++)
            chunks[h] = h < heads ? *(const uint4 *)(from + h * from_stride + at) : uint4{};
#pragma unroll
        for (int h = 0; h < COPIED_HEADS; h++)
            if (h < heads)
                *(uint4 *)(to + h * to_stride + at) = chunks[h];
    }
}

DEVICE void append_row(const attention_params &a, int row, int heads) {
    const rapt_attention &p = a.p;
    const int token_rows = rapt_ceil_div(p.cache.kv_heads, heads), kv_head = row % token_rows * heads;
    const token_owner owner = owner_of(p.appended, p.batch, row / token_rows);
    rapt_sequence s;
    rapt_fault unused; // attention reports it
    rapt_resolve(&p, owner.sequence, &s, &unused);
    const int t = owner.token - s.new_start;
    cache_slot slot = find_slot(a, s.row, s.new_position + t, t >= 0 && t < s.new_len);
    if (!check_slot(a, s.index, slot) || slot.offset < 0)
        return;
    if (heads > 1) {
        const bool is_k = lane_id() < HALF_WARP;
        const rapt_view &to = is_k ? p.cache.k : p.cache.v, &from = is_k ? p.new_k : p.new_v;
        copy_heads(slot_address(to, slot, kv_head), to.head, rapt_at(&from, s.index, owner.token, kv_head),
                   from.head, p.cache.kv_heads - kv_head,
                   (is_k ? p.cache.dim : p.cache.dim_v) * rapt_dtype_bytes(p.dtype));
        return;
    }
    if (lane_id() >= HALF_WARP && !p.cache.latent)
        store_elements(slot_address(p.cache.v, slot, kv_head), p.cache.dtype,
                       rapt_at(&p.new_v, s.index, owner.token, kv_head), p.dtype, 0, p.cache.dim_v,
                       rapt_descale(&p.cache.v_descale, s.index, kv_head));
    turn_row(slot_address(p.cache.k, slot, kv_head), p.cache.dtype,
             rapt_at(&p.new_k, s.index, owner.token, kv_head), p, s.new_position + t,
             rapt_descale(&p.cache.k_descale, s.index, kv_head));
}

// The turned query goes to its own row of `out`, where attention reads it before it writes the result.
DEVICE void turn_query(const rapt_attention &p, int row) {
    const token_owner owner = owner_of(p.queries, p.batch, row / p.heads);
    rapt_sequence s;
    rapt_fault unused;
    rapt_resolve(&p, owner.sequence, &s, &unused);
    const int i = owner.token - s.q_start;
    if (s.k_len && i >= 0 && i < s.q_len)
        turn_row(rapt_at(&p.out, s.index, owner.token, row % p.heads), p.dtype,
                 rapt_at(&p.q, s.index, owner.token, row % p.heads), p, rapt_query_turn(&p, &s, i), 1);
}

static __global__ void __launch_bounds__(32 * ROW_WARPS, 2)
    rapt_append_kernel(const __grid_constant__ attention_params a, int heads, int key_rows, int query_rows) {
    take_turn();
    for (int row = first_row_of_warp(); row < key_rows + query_rows; row += row_stride()) {
        if (row < key_rows)
            append_row(a, row, heads);
        else
            turn_query(a.p, row - key_rows);
    }
}

cudaError_t launch_append(const attention_params &a, bool turn_queries, const launch_site &site) {
    const rapt_attention &p = a.p;
    const bool is_copy = !p.rotary.pairs && p.cache.dtype == p.dtype && !p.cache.latent &&
                         (p.cache.dim | p.cache.dim_v) * rapt_dtype_bytes(p.dtype) % 16 == 0 &&
                         is_aligned(p.cache.k) && is_aligned(p.cache.v) && is_aligned(p.new_k) &&
                         is_aligned(p.new_v);
    const int heads = is_copy ? COPIED_HEADS : 1;
    const int key_rows = total_tokens(p.appended, p.batch) * rapt_ceil_div(p.cache.kv_heads, heads);
    const int query_rows = turn_queries ? total_tokens(p.queries, p.batch) * p.heads : 0;
    return launch_rows<rapt_append_kernel>(site, key_rows + query_rows, a, heads, key_rows, query_rows);
}

static __global__ void __launch_bounds__(32 * ROW_WARPS)
    rapt_write_kernel(const __grid_constant__ rapt_writing p, fault_sink faults) {
    const rapt_cache &cache = p.cache;
    const bool is_k = lane_id() < HALF_WARP;
    take_turn();
    for (int row = first_row_of_warp(); row < p.tokens * cache.kv_heads; row += row_stride()) {
        const int token = row / cache.kv_heads, kv_head = row % cache.kv_heads;
        const int64_t slot = rapt_index(&p.slots, token, 0);
        rapt_fault fault;
        fault.sequence = token;
        if (!rapt_slot_exists(&cache, slot, &fault))
            report(faults, fault);
        else if (slot >= 0 && (is_k || !cache.latent))
            store_elements(
                rapt_at(is_k ? &cache.k : &cache.v, slot / cache.page_size, slot % cache.page_size, kv_head),
                cache.dtype, rapt_at(is_k ? &p.k : &p.v, 0, token, kv_head), p.dtype, 0,
                is_k ? cache.dim : cache.dim_v,
                rapt_descale(is_k ? &cache.k_descale : &cache.v_descale, token, kv_head));
    }
}

cudaError_t launch_write(const rapt_writing &p, const launch_site &site) {
    return launch_rows<rapt_write_kernel>(site, (int64_t)p.tokens * p.cache.kv_heads, p, site.device->faults);
}
