// A warpgroup that works out all of a chunk that does not depend on the state. A warp has 16 keys: the later
// they are, the more it has of `solves`, and the less of `attends`.
#pragma once

#include "cuda/recurrent/chunked/convolve.cuh"
#include "cuda/recurrent/delta_chunked_sm90/inverse.cuh"

template <typename F>
struct preparer {
    const rapt_recurrent &p;
    shared_memory &shared;
    int warp; // of the warpgroup

    METHOD static int barrier() { return thread_id() / WARPGROUP; }

    METHOD int token(int half) const { return 16 * warp + fresh_lane() / 4 + 8 * half; }

    METHOD void wait_for_convolvers(unsigned n) const {
        if (has_convolvers<F>(p, shared))
            mbarrier_wait(&shared.is_convolved[n % STAGES], n / STAGES % 2);
    }

    // Convolves some rows of one tile, and clears the keys past the chunk's end.
    METHOD void change_tiles(unsigned n, const item &w, chunk_info info) const {
        const bool convolves = F::IS_LAYER && p.conv.width,
                   takes_keys = convolves && !has_convolvers<F>(p, shared),
                   takes_both = takes_keys && w.has_output, has_queries = takes_both ? warp >= 2 : !takes_keys;
        const int rows = takes_both ? 32 : 16, first = rows * warp % CHUNK,
                  end = rapt_min(first + rows, info.count), lane = fresh_lane();
        char *k = shared.tiles[n % STAGES].k;
        if (convolves && (takes_keys || w.has_output) && QUAD * lane < p.dim && first < end)
            convolve_rows<RAPT_BFLOAT16, CHUNK>(p, w, has_queries ? RAPT_QUERY_PART : RAPT_KEY_PART,
                                                k + has_queries * TILE_BYTES<CHUNK, DIM>, QUAD * lane,
                                                info.start - w.r.start, {first, end});
        __syncwarp(); // the zeros wait for the convolution's reads
        wait_for_convolvers(n);
#pragma unroll 1
        for (int row = rapt_max(first, end) + lane / 16; row < first + rows && rows * warp < CHUNK; row += 2)
            store_shared(shared_address(k) + chunk_offset<CHUNK>(row, lane % 16), uint4{});
        fence_async_proxy();
        bar_sync(barrier(), WARPGROUP); // the products wait for every warp's rows
    }

    METHOD static void start_product(float (&sums)[CHUNK / 8][4], const char *left, const char *right) {
        const smem_descriptor a(shared_address(left)), b(shared_address(right));
        wgmma_fence();
        wgmma<bfloat, CHUNK, false>(sums, a.at(0), b.at(0));
#pragma unroll
        for (int step = 1; step < DIM / 16; step++)
            wgmma<bfloat, CHUNK, true>(sums, a.at(step_offset(step)), b.at(step_offset(step)));
        wgmma_commit();
    }

    // Whether the lane has the diagonal's element in its two rows of a block, and that element.
    METHOD static bool is_on_diagonal(int lane) { return lane % 4 == lane / 8; }
    METHOD static float on_diagonal(const float (&block)[2][4], int half, int lane) {
        return lane / 4 % 2 ? block[half][2 * half + 1] : block[half][2 * half];
    }

    // Two lanes take a row. Not on the tensor cores, where each mma.sync would wait for a wgmma.
    METHOD void scale_queries(const char *q, chunk_tokens &t) const {
        const int lane = fresh_lane(), row = 16 * warp + lane % 16;
        const uint32_t first = shared_address(q) + chunk_offset<CHUNK>(row, 0) + lane / 16 * PANEL_BYTES;
        float factor = (float)p.scale;
        if constexpr (F::ERASES) {
            float lows = 0, highs = 0;
#pragma unroll
            for (int chunk = 0; chunk < PANEL_COLUMNS / 8; chunk++) {
                const uint4 bits = load_shared(first ^ 16 * chunk);
                for (const uint32_t pair : {bits.x, bits.y, bits.z, bits.w}) {
                    const float low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000);
                    lows = fmaf(low, low, lows), highs = fmaf(high, high, highs);
                }
            }
            const float own = lows + highs;
            factor *= quick_rsqrt(own + __shfl_xor_sync(FULL_WARP, own, 16) + RAPT_NORM_EPSILON);
        }
        (lane < 16 ? t.after : t.before)[row] =
            lane < 16 ? factor : factor * rapt_quick_exp2(t.log2_decay[row]);
    }

    // From K K^T's block on the diagonal. Gives the logs of the keys' factors, with their decays.
    METHOD void scale_keys(const float (&diagonal)[2][4], const float (&own_log2)[2], float (&scaled_log2)[2],
                           chunk_tokens &t) const {
        const int lane = fresh_lane();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float factor =
                quick_rsqrt(__shfl_sync(FULL_WARP, on_diagonal(diagonal, half, lane), lane / 4 * 4 + lane / 8) +
                            RAPT_NORM_EPSILON);
            scaled_log2[half] = own_log2[half] + __log2f(factor);
            if (is_on_diagonal(lane))
                t.beta[token(half)] *= factor, t.to_end[token(half)] *= factor,
                    t.erase[token(half)] = rapt_quick_exp2(scaled_log2[half]);
        }
    }

    // A block of A, from one of K K^T.
    METHOD static void find_erasing(half_block &to, const float (*products)[4], int block,
                                    const float (&scaled_log2)[2], const chunk_tokens &t) {
        const float4 log2 = t.log2_decay.of_block(block), beta = t.beta.of_block(block);
        float x[2][4];
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[i / 4][i % 4] = products[i / 4][i % 4] * -of_column(beta, i) *
                              rapt_quick_exp2(scaled_log2[i / 2 % 2] - of_column(log2, i));
        pack_weights<__half>(to, x, 0);
    }

    // The products' block on the diagonal.
    METHOD void take_own(float (&to)[2][4], const float (&products)[CHUNK / 8][4]) const {
#pragma unroll
        for (int i = 0; i < 8 * BLOCKS; i++)
            to[i / 4 % 2][i % 4] = i < 8 || i / 8 == warp ? products[i / 4][i % 4] : to[i / 4 % 2][i % 4];
    }

    // From K Q^T. `skip` is Mamba-2's D.
    METHOD void store_attends(const float (&products)[CHUNK / 8][4], const float (&own_log2)[2],
                              chunk_tokens &t, uint32_t to, float skip) const {
        const float beta[2] = {t.beta[token(0)], t.beta[token(1)]};
        const int lead = lane_column() - token(0);
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            if (block < warp)
                continue;
            const float4 log2 = t.log2_decay.of_block(block), after = t.after.of_block(block);
            float x[2][4];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int half = i / 2 % 2, distance = lead + 16 * block + i / 4 * 8 + i % 2 - 8 * half;
                float y = products[2 * block + i / 4][i % 4] * of_column(after, i) * beta[half] *
                          rapt_quick_exp2(of_column(log2, i) - own_log2[half]);
                if (!F::ERASES && F::IS_LAYER && i / 4 == half && !distance)
                    y += skip;
                x[i / 4][i % 4] = distance < 0 ? 0 : y;
            }
            uint32_t pairs[4];
            pack_weights<bfloat>(pairs, x, 0);
            stmatrix(to ^ 32 * block, pairs);
        }
    }

    // This passes at once, but it is a loop, across which ptxas does not mix a product with other work.
    METHOD void keep_apart(unsigned n) const {
        mbarrier_wait(&shared.stage_pipeline.full[n % STAGES], n / STAGES % 2);
    }

    template <bool HAS_OUTPUT>
    METHOD void prepare(unsigned n, chunk_tokens &t) const {
        const auto &tiles = shared.tiles[n % STAGES];
        float keys[CHUNK / 8][4], queries[CHUNK / 8][4];
        start_product(F::ERASES ? keys : queries, tiles.k, F::ERASES ? tiles.k : tiles.q);
        keep_apart(n);
        const float own_log2[2] = {t.log2_decay[token(0)], t.log2_decay[token(1)]};
        if constexpr (HAS_OUTPUT)
            scale_queries(tiles.q, t);
        float own_products[2][4], scaled_log2[2];
        if constexpr (F::ERASES) {
            wgmma_wait<0>(), pin(keys);
            take_own(own_products, keys);
            scale_keys(own_products, own_log2, scaled_log2, t);
        }
        bar_sync(barrier(),
                 WARPGROUP); // all wait for the factors, and for the last chunk's triangle to be read
        const int lane = fresh_lane();
        const inverter to = {shared_address(&shared.triangles[barrier() - 1].blocks[0][lane]),
                             shared_address(&shared.prepared[n % SQUARE_STAGES]) +
                                 chunk_offset<CHUNK>(16 * warp + lane % 16, lane / 16),
                             warp};
        half_block x;
        if constexpr (F::ERASES) {
#pragma unroll
            for (int block = 0; block < BLOCKS - 1; block++)
                if (block < warp)
                    find_erasing(x, keys + 2 * block, block, scaled_log2, t), to.publish(block, x);
            find_erasing(x, own_products, warp, scaled_log2, t);
            invert_diagonal(x, lane);
            to.publish(warp, x);
            if constexpr (HAS_OUTPUT) // not sooner, or the inverse's mma.sync would wait for it
                keep_apart(n), start_product(queries, tiles.k, tiles.q);
            bar_sync(barrier(), WARPGROUP); // all wait for the triangle
        }
        // These squares are free when the stage after this one is.
        mbarrier_wait(&shared.stage_pipeline.empty[(n + 1) % STAGES], ~((n + 1) / STAGES) % 2);
        if constexpr (HAS_OUTPUT) {
            wgmma_wait<0>(), pin(queries);
            store_attends(queries, own_log2, t, to.square + offsetof(squares, attends), t.w->inputs.skip);
        }
        if constexpr (F::ERASES)
            to.finish(x);
        fence_async_proxy();
    }

    METHOD void run(unsigned first) {
#pragma unroll 1
        for (unsigned n = first;; n += preparers_of(shared)) {
            chunk_tokens &t = shared.tokens[n % STAGES];
            mbarrier_wait(&shared.stage_pipeline.full[n % STAGES], n / STAGES % 2);
            const int count = recomputed_uniform(t.info.count);
            if (count == ENDS_PREPARER)
                return;
            if (count != HOLDS_TRANSITION) {
                warp = fresh_warp() % 4;
                if (count < CHUNK || (F::IS_LAYER && p.conv.width))
                    change_tiles(n, *t.w, t.info);
                if (__any_sync(FULL_WARP, t.w->has_output))
                    prepare<true>(n, t);
                else if (F::ERASES)
                    prepare<false>(n, t);
            } else {
                wait_for_convolvers(n); // or they could miss a lap
            }
            mbarrier_arrive(&shared.is_prepared[n % STAGES]);
        }
    }
};
