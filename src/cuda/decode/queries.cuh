// The helper warp's work: it makes each piece's tile of queries while the math warps are on the piece before.
#pragma once

#include "cuda/decode/layout.cuh"
#include "cuda/decode/turn.cuh"

// The exponent, with its bias, to which a row of bfloat16 is scaled so that it fits in half.
constexpr int HALF_TOP_EXPONENT = 127 + 14;

DEVICE const uint4 *query_address(const attention_params &a, const rapt_sequence &s, query_row row) {
    return (const uint4 *)rapt_at(&a.p.q, s.index, s.q_start + row.query, row.head);
}

// Eight lanes share a row. Returns by what its scores are to be multiplied.
template <int N>
DEVICE float convert_to_half(uint4 (&chunks)[N]) {
    unsigned largest = 0;
#pragma unroll
    for (const uint4 &chunk : chunks)
        for (const unsigned pair : {chunk.x, chunk.y, chunk.z, chunk.w})
            largest = max(largest, max(pair & 0x7fff, pair >> 16 & 0x7fff));
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
        largest = max(largest, __shfl_xor_sync(FULL_WARP, largest, distance));
    const int shift = HALF_TOP_EXPONENT - rapt_max((int)largest >> 7, HALF_TOP_EXPONENT - 126);
#pragma unroll
    for (uint4 &chunk : chunks) {
        octet wide = widen_octet(chunk, true);
        for (float &x : wide.x)
            x *= __int_as_float((127 + shift) << 23);
        chunk = narrow_octet(wide, false);
    }
    return __int_as_float((127 - shift) << 23);
}

// Rows past the unit's last are left as they are: no row's result depends on another's.
template <typename F>
DEVICE void make_queries(const decode_params &d, const rapt_sequence &s, unit_rows rows, uint32_t tile,
                         float *scales) {
    constexpr int N = PANELS<F::DIM>;
    const rapt_attention &p = d.a.p;
    const float descale = F::IS_FP8 ? rapt_descale(&p.cache.k_descale, s.index, rows.kv_head) : 1;
#pragma unroll 1
    for (int first = 0; first < rows.count; first += 4) {
        const int r = first + lane_id() / 8;
        const query_row row = query_of_row(d.a, rows.kv_head, rows.first + rapt_min(r, rows.count - 1));
        const uint4 *from = query_address(d.a, s, row);
        const auto index = [](int i) { return 8 * i + lane_id() % 8; };
        uint4 chunks[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            chunks[i] = 8 * index(i) < p.cache.dim ? from[index(i)] : uint4{};
#pragma unroll
        for (int i = 0; i < N; i++)
            if (!F::LATENT && d.turns_queries && is_turned(p.rotary, index(i)))
                chunks[i] =
                    narrow_octet(turn_octet(p, rapt_query_turn(&p, &s, row.query), from, index(i), chunks[i]),
                                 p.dtype == RAPT_BFLOAT16);
        if constexpr (F::IS_FP8) {
            const float scale = p.dtype == RAPT_BFLOAT16 ? convert_to_half(chunks) : 1;
            if (lane_id() % 8 == 0)
                scales[r] = scale * descale;
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            const uint4 &x = chunks[i];
            if constexpr (F::IS_FP8) { // in the order in which add_fp8_scores() meets a key's elements
                store_shared(tile + chunk_offset<ROWS>(r, index(i) & ~1) + lane_id() % 2 * 8, uint2{x.x, x.z});
                store_shared(tile + chunk_offset<ROWS>(r, index(i) | 1) + lane_id() % 2 * 8, uint2{x.y, x.w});
            } else {
                store_shared(tile + chunk_offset<ROWS>(r, index(i)), x);
            }
        }
    }
}

// What a piece will need besides the cache, as key_loader::prefetch().
DEVICE void prefetch_queries(const decode_params &d, const rapt_sequence &s, unit_rows rows) {
    const rapt_attention &p = d.a.p;
    const int lane = lane_id();
    const char *row = nullptr;
    int bytes = 0;
    const auto take = [&](bool is_mine, const void *from, int size) {
        row = is_mine ? (const char *)from : row, bytes = is_mine ? size : bytes;
    };
    take(lane < rows.count, query_address(d.a, s, query_of_row(d.a, rows.kv_head, rows.first + lane)),
         2 * p.cache.dim);
    if (d.fused_tokens && s.new_len) {
        const int table_bytes = p.rotary.pairs * rapt_dtype_bytes(p.rotary.dtype);
        take(lane == ROWS, rapt_at(&p.new_k, s.index, s.new_start, rows.kv_head), 2 * p.cache.dim);
        take(lane == ROWS + 1, rapt_at(&p.new_v, s.index, s.new_start, rows.kv_head), 2 * p.cache.dim_v);
        take(lane == ROWS + 2 && table_bytes, rapt_at(&p.rotary.cos, 0, s.new_position, 0), table_bytes);
        take(lane == ROWS + 3 && table_bytes, rapt_at(&p.rotary.sin, 0, s.new_position, 0), table_bytes);
    }
    prefetch_row(row, bytes);
}
