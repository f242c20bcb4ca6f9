// What a decode does in place of the append kernel: the norms and the rotary embedding, and storing the new
// keys.
//
// A block whose split has new keys makes their bytes while its first tiles are on their way. It stores them,
// and puts them in the place of what the tiles bring from their slots. The bytes are the append kernel's.
#pragma once

#include "cuda/attention/decode/new_slots.cuh"
#include "cuda/cache/formats.cuh"
#include "cuda/cache/quad.cuh"
#include "cuda/cache/quantise.cuh"
#include "plan/append.h"

template <typename F>
struct new_rows {
    static constexpr int QUADS = (F::DIM + 127) / 128, ROW_BYTES = 2 * F::DIM;
    using quads = float4[QUADS];               // a row, as in cache/hadamard.cuh
    enum { COS, SIN, KEY, VALUE, TOKEN_ROWS }; // after the two norms' weights, which take two rows each
    static_assert(TOKEN_ROWS == RAPT_NEW_TOKEN_ROWS);

    const decode_params &d;
    const rapt_decode_job &j;
    char *memory;

    METHOD char *weights(bool of_keys) const { return memory + d.new_rows_at + 2 * ROW_BYTES * of_keys; }
    METHOD char *input(int token, int kind) const {
        return memory + d.new_rows_at + (TOKEN_ROWS * (1 + token) + kind) * ROW_BYTES;
    }
    // Once a key or a value is stored, its row has its codes, and these.
    METHOD char *scales(int token, int kind) const { return input(token, kind) + F::DIM; }

    // The index-th four elements of weights or a table, which are in float32 or in q's type.
    METHOD float4 load_quad(const char *row, int dtype, int index) const {
        return dtype == RAPT_FLOAT32 ? ((const float4 *)row)[index]
                                     : widen_quad(((const uint2 *)row)[index], d.a.p.q.dtype);
    }

    METHOD int first_key() const { return j.e.s.new_position; }
    // They are the sequence's last keys, so the split has some only if its last tile does.
    METHOD int tokens() const {
        return j.first_key + (j.keys - F::KEYS) * d.tile_step + F::KEYS > first_key() ? j.e.s.new_len : 0;
    }

    // Loads return in order, so all that will be needed is copied ahead of the tiles.
    METHOD void load(int warp) const {
        const int lane = fresh_lane();
        const rapt_attention &p = d.a.p;
        const rapt_sequence &s = j.e.s;
#pragma unroll 1
        for (int item = warp - 2; item < TOKEN_ROWS * s.q_len; item += block_warps()) {
            const int token = item >> 2, kind = item & 3;
            char *to = item < 0 ? weights(kind & 1) : input(token, kind);
            const char *from;
            int bytes;
            if (item < 0) {
                from = kind & 1 ? p.k_norm.weights : p.q_norm.weights;
                bytes = from ? p.cache.dim * rapt_dtype_bytes(kind & 1 ? p.k_norm.dtype : p.q_norm.dtype) : 0;
            } else if (kind >= KEY) {
                from = kind == KEY ? rapt_at(&p.new_k, s.index, s.new_start + token, j.kv_head)
                                   : rapt_at(&p.new_v, s.index, s.new_start + token, j.kv_head);
                bytes = tokens() ? 2 * (kind == KEY ? p.cache.dim : p.cache.dim_v) : 0;
            } else {
                rapt_fault fault = {0, s.index};
                const int position = rapt_key_rope_position(&p, &s, token, &fault);
                from = kind == COS ? rapt_at(&p.rotary.cos, 0, position, 0)
                                   : rapt_at(&p.rotary.sin, 0, position, 0);
                bytes = p.rotary.pairs * rapt_dtype_bytes(p.rotary.cos.dtype);
                if (position < 0) {
                    report(d.a.faults, fault);
                    if (16 * lane < bytes)
                        ((uint4 *)to)[lane] = {~0u, ~0u, ~0u, ~0u}; // NaN in any type
                    bytes = 0;
                }
            }
#pragma unroll
            for (int at = 16 * lane, i = 0; i < QUADS; i++, at += 512)
                if (at < bytes)
                    cp_async(shared_address(to) + at, from + at, true);
        }
    }

    // By a warp. pairs_at(index) is where the row's index-th four elements are.
    template <typename PairsAt>
    METHOD void widen(quads &x, PairsAt pairs_at, int dim) const {
#pragma unroll
        for (int i = 0, index = fresh_lane(); i < QUADS; i++, index += 32)
            x[i] = 4 * index < dim ? widen_quad(*pairs_at(index), d.a.p.q.dtype) : float4{};
    }

    // The same row, if it is a query or a key.
    template <typename PairsAt>
    METHOD void norm_and_rotate(quads &x, PairsAt pairs_at, int token, bool is_key) const {
        const int lane = fresh_lane();
        const rapt_attention &p = d.a.p;
        const rapt_rotary &r = p.rotary;
        const rapt_norm norm = is_key ? rapt_norm{p.k_norm} : rapt_norm{p.q_norm};
        if (!norm.weights && !r.pairs)
            return;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            float sum = rapt_quad_squares(x[i].x, x[i].y, x[i].z, x[i].w);
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2)
                add_lane(sum, distance);
            squares = i ? __fadd_rn(squares, sum) : sum;
        }
        const float factor = rapt_norm_factor(&norm, squares);
        const auto normed = [&](float4 y, int index) {
            if (!norm.weights)
                return y;
            const float4 w = load_quad(weights(is_key), norm.dtype, index);
            return float4{rapt_normed(y.x, factor, w.x), rapt_normed(y.y, factor, w.y),
                          rapt_normed(y.z, factor, w.z), rapt_normed(y.w, factor, w.w)};
        };
        token = is_key || r.queries_advance || r.rows.width ? token : 0;
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            const int index = 32 * i + lane, half = r.pairs >> 2;
            if (4 * index >= p.cache.dim)
                continue;
            const float4 own = x[i] = normed(x[i], index);
            if (index >= 2 * half)
                continue;
            const bool second = index >= half;
            const int other = second ? index - half : index + half,
                      at = r.interleaved ? index / 2 : rapt_min(index, other);
            float4 cos = load_quad(input(token, COS), r.cos.dtype, at),
                   sin = load_quad(input(token, SIN), r.cos.dtype, at), partner;
            if (r.interleaved) {
                cos = index % 2 ? float4{cos.z, cos.z, cos.w, cos.w} : float4{cos.x, cos.x, cos.y, cos.y};
                sin = index % 2 ? float4{sin.z, sin.z, sin.w, sin.w} : float4{sin.x, sin.x, sin.y, sin.y};
                partner = {-own.y, own.x, -own.w, own.z};
            } else {
                partner = normed(widen_quad(*pairs_at(other), p.q.dtype), other);
                partner = second ? partner : float4{-partner.x, -partner.y, -partner.z, -partner.w};
            }
            x[i] = {rapt_rotate(own.x, partner.x, cos.x, sin.x), rapt_rotate(own.y, partner.y, cos.y, sin.y),
                    rapt_rotate(own.z, partner.z, cos.z, sin.z), rapt_rotate(own.w, partner.w, cos.w, sin.w)};
        }
    }

    // By a warp, which has the row in the cache's coordinates. The tiles' loader reports a bad page.
    METHOD void store(quads &x, int token, bool is_v) const {
        const rapt_cache &cache = d.a.p.cache;
        const rapt_kv kv = is_v ? rapt_kv{cache.v} : rapt_kv{cache.k};
        const int lane = fresh_lane(), dim = is_v ? cache.dim_v : cache.dim;
        const cache_slot slot = find_slot(d.a, j.e.s.row, first_key() + token, true);
        const float descale = rapt_descale(&kv.descale, j.e.s.index, j.kv_head);
        char *row = input(token, KEY + is_v), *own_scales = scales(token, KEY + is_v);
        __syncwarp(); // the writers wait for the row's readers
        const bool is_one_group = QUADS > 1 && kv.scales.width > 128;
        if (is_one_group)
            quantise_quads<QUADS>(kv, x, 4 * lane, F::DIM, descale, row, own_scales);
#pragma unroll
        for (int i = 0, index = lane; i < QUADS && !is_one_group; i++, index += 32) {
            if (kv.scales.width)
                quantise_quads<1>(kv, x + i, 4 * index, F::DIM, descale, row, own_scales);
            else if (4 * index < F::DIM && kv.format.is_quantised)
                ((uint32_t *)row)[index] = 4 * index < dim ? encode_quad(x[i], descale) : 0;
            else if (4 * index < F::DIM)
                ((uint2 *)row)[index] = narrow_quad(x[i], d.a.p.q.dtype);
        }
        __syncwarp(); // and the readers for them
        const bool stores =
            !is_bad(d.a, slot) &&
            (!d.new_slots_at || new_slots{d, memory}.other_writer(slot, j.e.s.index, token) < 0);
        if (stores && 16 * lane < rapt_row_bytes(&kv, dim))
            ((uint4 *)slot_address(kv, slot, j.kv_head))[lane] = ((const uint4 *)row)[lane];
        if (stores && kv.scales.width &&
            4 * lane < F::DIM / kv.scales.width * rapt_dtype_bytes(kv.scales.rows.dtype))
            ((int *)slot_address(kv.scales.rows, slot, j.kv_head))[lane] = ((const int *)own_scales)[lane];
        __syncwarp(); // orders nothing: it tells the compiler that the warp is whole again
    }

    // By the block, once load()'s copies have come. A warp takes a row: of the work tile's queries, and after
    // them of the new keys and values. query_at(r, index) is as pairs_at, and put_query(x, r) takes a query in
    // the cache's coordinates.
    template <typename QueryAt, typename PutQuery>
    METHOD void prepare(int warp, QueryAt query_at, PutQuery put_query) const {
        const rapt_attention &p = d.a.p;
        const int rows = recomputed_uniform(j.rows), end = rows + 2 * recomputed_uniform(tokens());
        __syncthreads(); // all wait for every warp's copies
#pragma unroll 1
        for (int r = warp; r < end; r += block_warps()) {
            const bool is_new = r >= rows, is_v = is_new && (r - rows) & 1;
            const int token = is_new ? (r - rows) >> 1 : rapt_divide(j.first_row + r, d.a.group);
            const auto pairs_at = [&](int index) {
                return is_new ? (const uint2 *)input(token, KEY + is_v) + index : query_at(r, index);
            };
            quads x;
            widen(x, pairs_at, is_v ? p.cache.dim_v : p.cache.dim);
            if (!is_v)
                norm_and_rotate(x, pairs_at, token, is_new);
            if (p.cache.k.format.rotation) {
#pragma unroll
                for (int i = 0; i < QUADS && !is_new; i++)
                    x[i] = widen_quad(narrow_quad(x[i], p.q.dtype), p.q.dtype);
                rotate_quads(x, p.cache.k.format.rotation, false);
            }
            is_new ? store(x, token, is_v) : put_query(x, r);
        }
    }

    // The new tokens that lie in the tile from this key on.
    METHOD rapt_range tokens_in(int tile_key) const {
        return {rapt_max(tile_key - first_key(), 0), rapt_min(j.e.s.new_len, tile_key + F::KEYS - first_key())};
    }
};
