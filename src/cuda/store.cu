// Writing into the cache: the append before attention, and the write by slot number. A warp takes one head of
// one token, its first half K and its second half V.
#include "cuda/pages.cuh"
#include "plan/element.h"

constexpr int HALF_WARP = 16;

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

DEVICE void append_row(const attention_params &a, int row) {
    const rapt_attention &p = a.p;
    const token_owner owner = owner_of(p.appended, p.batch, row / p.cache.kv_heads);
    const int kv_head = row % p.cache.kv_heads;
    rapt_sequence s;
    rapt_fault unused; // attention reports it
    rapt_resolve(&p, owner.sequence, &s, &unused);
    const int t = owner.token - s.new_start;
    cache_slot slot = find_slot(a, s.row, s.new_position + t, t >= 0 && t < s.new_len);
    if (!check_slot(a, s.index, slot) || slot.offset < 0)
        return;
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
    rapt_append_kernel(const __grid_constant__ attention_params a, int key_rows, int query_rows) {
    take_turn();
    for (int row = first_row_of_warp(); row < key_rows + query_rows; row += row_stride()) {
        if (row < key_rows)
            append_row(a, row);
        else
            turn_query(a.p, row - key_rows);
    }
}

cudaError_t launch_append(const attention_params &a, bool turn_queries, const launch_site &site) {
    const int key_rows = total_tokens(a.p.appended, a.p.batch) * a.p.cache.kv_heads;
    const int query_rows = turn_queries ? total_tokens(a.p.queries, a.p.batch) * a.p.heads : 0;
    return launch_rows<rapt_append_kernel>(site, key_rows + query_rows, a, key_rows, query_rows);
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
