// Copying a split's queries, and its tiles of keys, into shared memory.
#pragma once

#include "cuda/attention/decode_mma/layout.cuh"

// A lane's page ids for the steps ahead, and the last bad one that it has met.
struct slots_ahead {
    cache_slot steps[MAX_STAGES], bad;
};

// How far from a split's first key the one at `offset` in it lies.
template <typename F>
DEVICE int key_distance(const decode_params &d, unsigned offset) {
    return (int)(offset / F::KEYS * F::KEYS * d.tile_step + offset % F::KEYS);
}

// The key of a step that this lane finds, as an offset in the split.
template <typename F>
DEVICE int offset_of_lane(int step) {
    return (int)((step * (blockDim.x / 32) + threadIdx.x / 32) * F::WARP_KEYS + threadIdx.x % F::WARP_KEYS);
}

template <typename F>
DEVICE void prefetch_keys(const attention_params &a, cache_slot slot, int kv_head) {
    const rapt_cache &cache = a.p.cache;
    if (slot.offset < 0 || is_bad(a, slot) || lane_id() >= F::WARP_KEYS)
        return;
    prefetch_row(slot_address(cache.k, slot, kv_head), F::bytes(cache.dim));
    prefetch_row(slot_address(cache.v, slot, kv_head), F::bytes(a.value_columns));
}

// Most sequences' keys start at the head of their own row, so a static split's first page ids need not wait for
// the length. While the scheduler works, the other warps ask L2 for those keys.
template <typename F>
DEVICE void guess_slots(const decode_params &d, rapt_static_block own, slots_ahead &slots) {
    const rapt_attention &p = d.a.p;
    const auto key_of = [&](int step) {
        return own.split * F::SPLIT_KEYS + key_distance<F>(d, offset_of_lane<F>(step));
    };
    int length = p.length, unused = 0;
    load_words(length, unused, p.lengths.data + own.sequence * p.lengths.row, rapt_min(p.lengths.width, 4));
#pragma unroll
    for (int step = 0; step < MAX_STAGES; step++)
        slots.steps[step] =
            find_slot(d.a, own.sequence, key_of(step), key_of(step) < p.capacity && own.sequence < p.rows);
    if (threadIdx.x + 32 >= blockDim.x)
        return;
    if (key_of(0) < length && length <= p.mask.left && own.work_tile < p.cache.kv_heads)
        prefetch_keys<F>(d.a, slots.steps[0], own.work_tile);
}

template <typename F>
struct split_loader {
    static constexpr int KEYS = F::KEYS, WARP_KEYS = F::WARP_KEYS, TILE = KEYS * F::KEY_BYTES;

    const decode_params &d;
    const rapt_decode_job &j;
    const rapt_entry &e; // the job's
    char *memory;        // the ring, the tiles of 16 queries, and the rows
    uint64_t tree;       // of all the sequence's queries
    int warp;
    rapt_range *needed; // see run_jobs()

    METHOD int step_keys() const { return (int)blockDim.x / 32 * WARP_KEYS; }
    METHOD int stage_bytes() const { return step_keys() * F::KEY_BYTES; }
    // The queries of a tall work tile are one tile of 64 rows, and take the place of a third stage.
    METHOD bool is_tall() const { return F::IS_TALL && j.rows > 16; }
    METHOD int q_rows() const { return is_tall() ? 64 : 16; }
    METHOD int stages() const { return is_tall() ? 2 : d.stages; }
    METHOD char *q_tiles() const { return memory + stages() * stage_bytes(); }
    METHOD tile_row *tile_rows() const {
        return (tile_row *)(q_tiles() +
                            (F::Q_BYTES * (F::IS_TALL ? q_rows() : 1 << d.schedule.rows_log2) >> 4));
    }
    // Starting copies holds a warp up for about as long as they take. So half of a block's warps do it after
    // their products, which is a step later, while the others do it before.
    METHOD bool loads_late() const {
        return F::IS_LEAN && !F::IS_ORDERED && warp < d.late_warps && (!F::IS_TALL || stages() == MAX_STAGES);
    }
    METHOD int steps_ahead() const { return stages() - 1 - loads_late(); }
    METHOD int key_at(int offset) const {
        return rapt_key_past_hole(&e, j.first_key + key_distance<F>(d, offset));
    }

    METHOD bool k_has_codes() const { return F::LATENT ? F::has_codes(d.a.p.cache.k) : F::IS_QUANTISED; }

    METHOD tile_scales<KEYS> scales_of(uint32_t tile, bool is_v) const {
        float *first = (float *)(memory + (tile - shared_address(memory)) + KEYS * 16 * F::CHUNKS);
        return {is_v ? d.v_scales : d.k_scales, first + (is_v ? 0 : F::DIM_V / RAPT_SCALE_STEP * KEYS)};
    }

    // Starts the load of this lane's page id for a step.
    METHOD cache_slot find(int step) const {
        const int offset = offset_of_lane<F>(step), key = key_at(offset);
        return find_slot(d.a, e.s.row, e.s.k_start + key,
                         offset < j.keys && rapt_is_read(&d.a.p, &e, tree, key));
    }

    // Empties a bad slot, and keeps it in `bad`.
    METHOD cache_slot checked(cache_slot slot, cache_slot &bad) const {
        constexpr bool HAS_REGISTERS = F::IS_LEAN || F::DIM != 256;
        cache_slot good = HAS_REGISTERS ? settled(d.a, slot) : slot;
        if (!HAS_REGISTERS || __any_sync(FULL_WARP, is_bad(d.a, slot))) {
            if (is_bad(d.a, slot))
                bad = slot, good.offset = -1;
            if constexpr (HAS_REGISTERS)
                __syncwarp(); // orders nothing: it keeps this a branch, which the next page id's load cannot
                              // pass
        }
        return good;
    }

    // Starts this warp's copies of a step. What is not read becomes zeros.
    METHOD void load(int step, int stage, cache_slot slot) const {
        const rapt_cache &cache = d.a.p.cache;
        const int first = warp * WARP_KEYS, lane = F::IS_CROWDED ? fresh_lane() : lane_id();
        if (step * step_keys() + (is_tall() ? 0 : first) < j.keys) {
            new_slots{d, memory}.note_writers(needed, slot, e.s, key_at(offset_of_lane<F>(step)));
            const char *my_k = slot_address(cache.k, slot, j.kv_head),
                       *my_v = slot_address(cache.v, slot, j.kv_head);
            const uint32_t tile = shared_address(memory) + stage * stage_bytes() + first / KEYS * TILE,
                           rows = tile + first % KEYS * PANEL_ROW_BYTES;
            const int k_bytes = k_has_codes() ? F::bytes(cache.dim) : 2 * cache.dim,
                      v_bytes = F::bytes(d.a.value_columns);
#pragma unroll(F::IS_CROWDED ? 1 : WARP_KEYS)
            for (int i = 0; i < WARP_KEYS; i += 4) {
                const int r = i + lane / 8;
                const char *k = pointer_of_lane(my_k, r), *v = pointer_of_lane(my_v, r);
#pragma unroll
                for (int chunk = 0; chunk < F::CHUNKS; chunk += 8) {
                    const bool is_v = chunk + 8 > F::K_CHUNKS && chunk + lane % 8 >= F::K_CHUNKS;
                    const int at = 16 * (chunk - (is_v ? F::K_CHUNKS : 0));
                    cp_async(rows + chunk_offset<KEYS>(r, lane % 8) + chunk / 8 * KEYS * PANEL_ROW_BYTES,
                             (is_v ? v : k) + 16 * (lane % 8) + at,
                             k && at + 16 * (lane % 8) < (is_v ? v_bytes : k_bytes));
                }
            }
            if constexpr (F::IS_SCALED) {
                if (lane < WARP_KEYS) {
                    scales_of(tile, false)
                        .load(first % KEYS + lane, cache.k.scales,
                              slot_address(cache.k.scales.rows, slot, j.kv_head), cache.dim);
                    scales_of(tile, true)
                        .load(first % KEYS + lane, cache.v.scales,
                              slot_address(cache.v.scales.rows, slot, j.kv_head), d.a.value_columns);
                }
            }
        }
    }

    METHOD rapt_entry_row row_at(int r) const {
        return rapt_row_of_entry(&d.a, d.prefix.plan, &e, j.kv_head, j.first_row + rapt_min(r, j.rows - 1));
    }

    template <int COLUMNS>
    METHOD void load_query(uint32_t to, const char *from, int dim) const {
        const int chunk = lane_id() % 8;
#pragma unroll
        for (int panel = 0; panel < PANELS<COLUMNS>; panel++) {
            const int column = panel * PANEL_COLUMNS + 8 * chunk;
            if (F::has_codes(d.a.p.q))
                cp_async_8(to + panel * q_rows() * PANEL_ROW_BYTES, from + column, column < dim);
            else
                cp_async(to + panel * q_rows() * PANEL_ROW_BYTES, from + 2 * column, column < dim);
        }
    }

    // Eight lanes copy a row, and each finds one of their rows, since a group's are a round trip away. Those
    // past the work tile's last get queries of zeros.
    METHOD void load_queries() const {
        const rapt_attention &p = d.a.p;
        const int first = (int)(threadIdx.x / 8), step = (int)(blockDim.x / 8),
                  own = first + lane_id() % 8 * step;
        const rapt_entry_row row = row_at(own);
        const bool exists = own < j.rows && row.query < row.s.q_len;
        const char *q = exists ? rapt_row_in(&p.q, row) : nullptr, *qv = rapt_row_in(&p.qv, row);
#pragma unroll 1
        for (int r = first, i = 0; __any_sync(FULL_WARP, r < ((j.rows + 15) & ~15)); r += step, i++) {
            const uint32_t to = shared_address(q_tiles()) +
                                (r >> 4) * (F::IS_TALL ? 16 * PANEL_ROW_BYTES : F::Q_BYTES) +
                                chunk_offset<16>(r & 15, lane_id() % 8);
            const char *from = pointer_of_lane(q, i, 8);
            load_query<F::LATENT ? PANEL_COLUMNS : F::DIM>(to, from, from ? p.cache.dim : 0);
            if constexpr (F::LATENT)
                load_query<F::DIM_V>(to + 16 * PANEL_ROW_BYTES, pointer_of_lane(qv, i, 8),
                                     from ? d.a.value_columns : 0);
        }
    }

    METHOD void describe_row(int r) const {
        const rapt_attention &p = d.a.p;
        const rapt_entry_row row = row_at(r);
        tile_row mine = {d.prefix.target(p, e, row), rapt_score_row_of(&p, &row.s, row.query, row.head), 1, 1};
        if constexpr (F::IS_QUANTISED) {
            const float q_descale = rapt_descale(&p.q_descale, row.s.index, j.kv_head);
            mine.q_scale = q_descale * rapt_descale(&p.cache.k.descale, row.s.index, j.kv_head);
            mine.qv_scale = F::LATENT ? q_descale * rapt_descale(&d.a.qv_descale, row.s.index, j.kv_head) : 1;
            mine.target.v_descale = rapt_descale(&p.cache.v.descale, row.s.index, j.kv_head);
        }
        prefetch_gate(p, mine.target);
        tile_rows()[r] = mine;
    }

    // Eight lanes for each row.
    METHOD void prepare_queries() const {
        __syncthreads(); // all wait for the queries and the rows
#pragma unroll 1
        for (int first = 4 * warp; first < j.rows; first += (int)(blockDim.x / 8)) {
            const int r = first + lane_id() / 8;
            const uint32_t tile = shared_address(q_tiles()) + (first >> 4) * F::Q_BYTES;
            const float scale =
                k_has_codes()
                    ? prepare_query<F, F::LATENT ? PANEL_COLUMNS : F::DIM>(tile, r & 15, d.a.p.q.dtype)
                    : 1;
            const float qv_scale =
                F::LATENT ? prepare_query<F, F::DIM_V>(tile + 16 * PANEL_ROW_BYTES, r & 15, d.a.p.q.dtype) : 1;
            if (lane_id() % 8 == 0)
                tile_rows()[r].q_scale *= scale, tile_rows()[r].qv_scale *= qv_scale;
        }
    }

    METHOD new_rows<F> added() const { return {d, j, memory}; }

    // Norms and rotates the queries in their tiles, and stores the new keys.
    METHOD void change_rows() const {
        const auto query_at = [&](int r, int index) {
            return (uint2 *)(q_tiles() + (r >> 4) * F::Q_BYTES + chunk_offset<16>(r & 15, index >> 1)) +
                   (index & 1);
        };
        added().prepare(warp, query_at, [&](const auto &x, int r) {
            __syncwarp(); // the writers wait for the row's readers
#pragma unroll
            for (int i = 0, index = fresh_lane(); i < new_rows<F>::QUADS; i++, index += 32)
                if (4 * index < F::DIM)
                    *query_at(r, index) = narrow_quad(x[i], d.a.p.q.dtype);
        });
    }

    // By the block, for a step that has come. The new keys can lie only in the split's last two tiles.
    METHOD void put_new_keys(int first, int stage) const {
#pragma unroll 1
        for (int offset = rapt_max(j.keys - 2 * KEYS, first); offset < rapt_min(j.keys, first + step_keys());
             offset += KEYS) {
            const rapt_range tokens = added().tokens_in(key_at(offset));
            char *tile = memory + stage * stage_bytes() + (offset - first) * F::KEY_BYTES;
#pragma unroll 1
            for (int i = tokens.begin * F::CHUNKS + (int)threadIdx.x; i < tokens.end * F::CHUNKS;
                 i += (int)blockDim.x) {
                const unsigned token = (unsigned)i / F::CHUNKS, chunk = (unsigned)i % F::CHUNKS;
                *(uint4 *)(tile + chunk_offset<KEYS>((added().first_key() + token) % KEYS, chunk)) =
                    ((const uint4 *)added().input(token,
                                                  new_rows<F>::KEY + chunk / F::K_CHUNKS))[chunk % F::K_CHUNKS];
            }
        }
        __syncthreads(); // all wait for the new keys
    }
};
