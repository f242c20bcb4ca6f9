// A warpgroup that takes 64 columns of the state through the chunks. Its products are all transposed: the
// state's columns are their rows.
#pragma once

#include "cuda/recurrent/chunked/convolve.cuh"
#include "cuda/recurrent/delta_chunked_sm90/layout.cuh"

template <typename F>
struct state_warp : item_columns<F> {
    using base = item_columns<F>;
    using base::a, base::w, base::warp, base::s;
    using token_sums = float[CHUNK / 8][4];
    using token_operand = uint32_t[BLOCKS][4];

    shared_memory &shared;

    // The lane's first 16 bytes of the warp's values; the others are whole blocks further down.
    METHOD uint32_t own_values(int lane) const {
        return shared_address(shared.v) + chunk_offset<CHUNK>(lane / 2, (2 * warp + lane % 2) & 15);
    }

    METHOD void start_values(int start, int left) const {
        const int lane = fresh_lane(), column = 16 * warp + lane % 2 * 8,
                  rows = column < w.inputs.columns ? left - lane / 2 : 0;
        const char *from = w.inputs.v + (unsigned)(start + lane / 2) * a.p.v.token + 2 * column;
#pragma unroll
        for (int i = 0; i < CHUNK; i += 16, from += 16 * a.p.v.token)
            cp_async<true>(own_values(lane) + i * PANEL_ROW_BYTES, from, i < rows);
        cp_async_commit();
    }

    METHOD void await_values(int start, int count) const {
        const int lane = fresh_lane(), first = lane / 4 * 8, index = 16 * warp + lane % 4 * QUAD;
        cp_async_wait<0>();
#pragma unroll 1
        for (int i = count / 16 * 16; i < CHUNK; i += 16) // a checkpoint must not see the tokens after it
            if (i + lane / 2 >= count)
                store_shared(own_values(lane) + i * PANEL_ROW_BYTES, uint4{});
        __syncwarp(); // all wait for every lane's copies
        if (F::IS_LAYER && a.p.conv.width) {
            if (index < w.inputs.columns && first < count)
                convolve_rows<RAPT_BFLOAT16, CHUNK>(a.p, w, RAPT_VALUE_PART, shared.v, index, start - w.r.start,
                                                    {first, rapt_min(first + 8, count)});
            __syncwarp(); // and for its channels
        }
    }

    // For a transposed matrix of the warp's values.
    METHOD uint32_t values_at(int block) const {
        const int lane = lane_id();
        return shared_address(shared.v) + 16 * block * PANEL_ROW_BYTES +
               chunk_offset<CHUNK>(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2);
    }

    METHOD void load_values(uint32_t (&v)[4], int block) const { ldmatrix_trans(v, values_at(block)); }

    // Through shared memory, so that a token's row is a sector.
    METHOD void write_output(const token_sums &o, int start, int count) const {
        constexpr int BEHIND = offsetof(shared_memory, out) - offsetof(shared_memory, v);
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            uint32_t pairs[4];
            pack_weights<bfloat>(pairs, o, block);
            stmatrix_trans(values_at(block) + BEHIND, pairs);
        }
        const int lane = fresh_lane(), column = 16 * warp + lane % 2 * 8,
                  rows = column < w.inputs.columns ? count - lane / 2 : 0;
        char *to = rapt_at(&a.p.out, w.r.index, start + lane / 2, w.head) + 2 * (w.first_column + column);
        __syncwarp(); // all wait for every lane's columns
        uint4 x[BLOCKS];
#pragma unroll
        for (int block = 0; block < BLOCKS; block++)
            x[block] = load_shared(own_values(lane) + BEHIND + 16 * block * PANEL_ROW_BYTES);
#pragma unroll
        for (int block = 0; block < BLOCKS; block++, to += 16 * a.p.out.token)
            store_global(to, x[block], 16 * block < rows);
    }

    METHOD static void start_reading(token_sums &sums, uint32_t (&state)[DIM / 16][4], const char *tile) {
        const smem_descriptor rows(shared_address(tile));
        pin(state), wgmma_fence();
        wgmma<bfloat, CHUNK, false, false>(sums, state[0], rows.at(0));
#pragma unroll
        for (int step = 1; step < DIM / 16; step++)
            wgmma<bfloat, CHUNK, true, false>(sums, state[step], rows.at(step_offset(step)));
        wgmma_commit();
    }

    METHOD static void start_solving(token_sums &u, const token_operand &r, const squares &from) {
        const smem_descriptor solves(shared_address(from.solves));
        wgmma_fence();
        wgmma<bfloat, CHUNK, false, false>(u, r[0], solves.at(0));
#pragma unroll
        for (int i = 1; i < BLOCKS; i++)
            wgmma<bfloat, CHUNK, true, false>(u, r[i], solves.at(step_offset(i)));
        wgmma_commit();
    }

    // x(block, i) is the i-th of the lane's eight numbers in a block.
    template <typename Number>
    METHOD static void pack_block(uint32_t (&to)[4], Number x) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            to[i] = pack<bfloat>(x(2 * i), x(2 * i + 1));
    }

    METHOD static float element_of(const uint32_t (&pairs)[4], int i) {
        return i % 2 ? unpack<bfloat>(pairs[i / 2]).y : unpack<bfloat>(pairs[i / 2]).x;
    }

    // ptxas would leave the arithmetic until its results are needed, which is after the wait for the products.
    // Stores that are never made need them now.
    template <int N>
    METHOD void finish_now(const float (&x)[N][4]) const {
        if (a.p.batch < 0) {
#pragma unroll
            for (int i = 0; i < 4 * N; i++)
                ((volatile float *)shared.v)[i] = x[i / 4][i % 4];
        }
    }

    METHOD void load_next_values(const chunk_tokens &t, int left) const {
        __syncwarp(); // they wait for the readers of these
        start_values(t.info.start + t.info.count, left - t.info.count);
    }

    // Arithmetic that need not wait for a product stands under it.
    template <bool HAS_OUTPUT>
    METHOD chunk_info advance(unsigned n, int left) {
        const chunk_tokens &t = shared.tokens[n % STAGES];
        const auto &tiles = shared.tiles[n % STAGES];
        const squares &prepared = shared.prepared[n % SQUARE_STAGES];
        const volatile chunk_info &info = t.info; // there are no registers to hold it
        token_sums sums, o;                       // the second first holds what the keys know
        token_operand u, added;
        uint32_t state[DIM / 16][4];
        if constexpr (F::IS_LAYER) { // the convolution needs the registers, but not the preparer
            mbarrier_wait(&shared.stage_pipeline.full[n % STAGES], n / STAGES % 2);
            await_values(info.start, info.count);
        }
#pragma unroll
        for (int step = 0; step < DIM / 16; step++)
            pack_weights<bfloat>(state[step], s, step);
        mbarrier_wait(&shared.is_prepared[n % STAGES], n / STAGES % 2);
        if constexpr (F::ERASES || HAS_OUTPUT)
            start_reading(o, state, F::ERASES ? tiles.k : tiles.q);
        if constexpr (!F::IS_LAYER)
            await_values(info.start, info.count);
        scale_rows(s, 0, t.decay), scale_rows(s, 1, t.decay), finish_now(s);
        if constexpr (F::ERASES) {
            wgmma_wait<0>(), pin(o), pin(state);
#pragma unroll
            for (int block = 0; block < BLOCKS; block++) {
                const float4 erase = t.erase.of_block(block);
                uint32_t v[4];
                load_values(v, block);
                pack_block(u[block], [&](int i) {
                    return fmaf(-of_column(erase, i), o[2 * block + i / 4][i % 4], element_of(v, i));
                });
            }
            pin(u);
            if constexpr (HAS_OUTPUT) // not sooner, for want of registers
                start_reading(o, state, tiles.q), load_next_values(t, left);
        }
        if constexpr (HAS_OUTPUT)
            wgmma_wait<0>(), pin(state), pin(o);
        if constexpr (F::ERASES)
            start_solving(sums, u, prepared);
        if constexpr (F::ERASES && !HAS_OUTPUT)
            load_next_values(t, left);
        if constexpr (HAS_OUTPUT) {
#pragma unroll
            for (int i = 0; i < 8 * BLOCKS; i++)
                o[i / 4][i % 4] *= of_column(t.before.of_block(i / 8), i % 8);
            finish_now(o);
        }
        if constexpr (F::ERASES)
            wgmma_wait<0>(), pin(sums), pin(u);
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            const float4 to_end = t.to_end.of_block(block);
            if constexpr (F::ERASES)
                pack_weights<bfloat>(u[block], sums, block);
            else
                load_values(u[block], block);
            pack_block(added[block], [&](int i) {
                return of_column(to_end, i) *
                       (F::ERASES ? sums[2 * block + i / 4][i % 4] : element_of(u[block], i));
            });
        }
        const smem_descriptor attends(shared_address(prepared.attends));
        const smem_descriptor keys(shared_address(tiles.k), 8 * PANEL_ROW_BYTES, PANEL_BYTES);
        if constexpr (HAS_OUTPUT)
            pin(u);
        pin(added), wgmma_fence();
        if constexpr (HAS_OUTPUT) {
#pragma unroll
            for (int block = 0; block < BLOCKS; block++)
                wgmma<bfloat, CHUNK, true, true>(o, u[block], attends.at(16 * block * PANEL_ROW_BYTES));
            wgmma_commit();
        }
#pragma unroll
        for (int block = 0; block < BLOCKS; block++)
            wgmma<bfloat, DIM, true, true>(s, added[block], keys.at(16 * block * PANEL_ROW_BYTES));
        wgmma_commit();
        if constexpr (!F::ERASES)
            load_next_values(t, left);
        if constexpr (HAS_OUTPUT) {
            wgmma_wait<1>(), pin(o), pin(u);
            write_output(o, info.start, info.count);
        }
        // This passes at once, but it is a loop, and ptxas would otherwise move the wait up, above the output.
        mbarrier_wait(&shared.is_prepared[n % STAGES], n / STAGES % 2);
        wgmma_wait<0>(), pin(s), pin(added);
        const chunk_info done = {0, info.count, info.checkpoint};
        mbarrier_arrive(&shared.stage_pipeline.empty[n % STAGES]);
        return done;
    }

    template <bool HAS_OUTPUT>
    METHOD int run_to_checkpoint(unsigned &n, int &left) {
        int checkpoint = -1;
#pragma unroll 1
        while (left && checkpoint < 0) {
            const chunk_info info = advance<HAS_OUTPUT>(n++, left);
            left -= recomputed_uniform(info.count), checkpoint = recomputed_uniform(info.checkpoint);
        }
        return checkpoint;
    }

    // In two parts, each as a stage's tiles.
    METHOD void save_transition() const {
        const int row = this->first_column() + fresh_lane() / 4;
        char *to =
            segment_memory(a, w, DIM, w.index) + row / CHUNK * TILE_BYTES<CHUNK, DIM> + fresh_lane() % 4 * 4;
#pragma unroll
        for (int i = 0; i < DIM / 4; i++) {
            uint32_t *pair =
                (uint32_t *)(to + chunk_offset<CHUNK>(row % CHUNK, i / 2) + i % 2 * 8 * PANEL_ROW_BYTES);
            split_pair<bfloat>(pair[0], pair[sizeof(chunk_tiles) / 4], s[i / 2][i % 2 * 2],
                               s[i / 2][i % 2 * 2 + 1]);
        }
    }

    METHOD void add_transition(const uint32_t (&state)[DIM / 16][4], unsigned n) {
        const smem_descriptor rows(shared_address(&shared.tiles[n % STAGES]), 8 * PANEL_ROW_BYTES, PANEL_BYTES);
#pragma unroll
        for (int step = 0; step < DIM / 16; step++)
            wgmma<bfloat, DIM, true, true>(
                s, state[step],
                rows.at(step / BLOCKS * TILE_BYTES<CHUNK, DIM> + step % BLOCKS * 16 * PANEL_ROW_BYTES));
    }

    METHOD void join_segment(int segment, unsigned &n) {
        if constexpr (F::ERASES) {
            uint32_t high[DIM / 16][4], low[DIM / 16][4];
#pragma unroll
            for (int i = 0; i < DIM / 4; i++)
                split_pair<bfloat>(high[i / 4][i % 4], low[i / 4][i % 4], s[i / 2][i % 2 * 2],
                                   s[i / 2][i % 2 * 2 + 1]);
            pin(high), pin(low);
            this->load_offset(segment);
            for (const unsigned part : {n, n + 1})
                mbarrier_wait(&shared.is_prepared[part % STAGES], part / STAGES % 2);
            pin(s), wgmma_fence();
            add_transition(high, n + 1), add_transition(low, n), add_transition(high, n);
            wgmma_commit(), wgmma_wait<0>(), pin(s), pin(high), pin(low);
            for (int part = 0; part < 2; part++)
                mbarrier_arrive(&shared.stage_pipeline.empty[n++ % STAGES]);
        } else {
            const float decay = *(const float *)segment_memory(a, w, DIM, segment);
            float before[DIM / 8][4];
            memcpy(before, s, sizeof s);
            this->load_offset(segment);
#pragma unroll
            for (int i = 0; i < DIM / 2; i++)
                s[i / 4][i % 4] = fmaf(decay, before[i / 4][i % 4], s[i / 4][i % 4]);
        }
    }

    // `n` counts the block's stages.
    METHOD void run(unsigned &n) {
        const bool has_output = __any_sync(FULL_WARP, w.has_output);
        cp_async_wait<0>(); // for the zeros after the last item
        start_values(w.start, w.length);
        this->begin();
        if (has_output && w.index)
            this->load_offset(0);
#pragma unroll 1
        for (int segment = 1; __any_sync(FULL_WARP, has_output && segment < w.index); segment++)
            join_segment(segment, n);
        this->run_chunks(
            [&](int &left) {
                return has_output ? run_to_checkpoint<true>(n, left) : run_to_checkpoint<false>(n, left);
            },
            [&] { save_transition(); });
    }
};
