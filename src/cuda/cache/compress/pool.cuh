// Pooling a key's tokens, by a softmax for each channel.
#pragma once

#include "cuda/cache/compress/layout.cuh"
#include "plan/combine.h"

// Of four channels, over some tokens.
struct alignas(16) pooled {
    float most[4], sum[4], total[4];

    METHOD void raise(int c, float at_least) {
        const float by = rapt_split_weight(most[c], at_least, RAPT_LOG2_E);
        most[c] = at_least, sum[c] = __fmul_rn(sum[c], by), total[c] = __fmul_rn(total[c], by);
    }

    // It has the maximum of both.
    METHOD void add(int c, const pooled &x) {
        const float weight = rapt_split_weight(x.most[c], most[c], RAPT_LOG2_E);
        sum[c] = fmaf(weight, x.sum[c], sum[c]), total[c] = fmaf(weight, x.total[c], total[c]);
    }

    // Of the first `count`.
    METHOD static pooled of(pooled (&x)[BATCH], int count) {
        pooled all = {};
#pragma unroll
        for (int c = 0; c < 4; c++) {
            all.most[c] = x[0].most[c];
#pragma unroll
            for (int i = 1; i < BATCH; i++)
                x[i].most[c] = i < count ? x[i].most[c] : -INFINITY,
                all.most[c] = fmaxf(all.most[c], x[i].most[c]);
            for (const pooled &part : x)
                all.add(c, part);
        }
        return all;
    }

    // Over the lanes that are a multiple of four apart.
    METHOD void add_lanes() {
#pragma unroll
        for (int c = 0; c < 4; c++) {
            float largest = most[c];
#pragma unroll
            for (int distance = 4; distance < 32; distance *= 2)
                largest = fmaxf(largest, __shfl_xor_sync(FULL_WARP, largest, distance));
            raise(c, largest);
#pragma unroll
            for (int distance = 4; distance < 32; distance *= 2)
                sum[c] += __shfl_xor_sync(FULL_WARP, sum[c], distance),
                    total[c] += __shfl_xor_sync(FULL_WARP, total[c], distance);
        }
    }

    METHOD float4 mean() const {
        return {__fdividef(total[0], sum[0]), __fdividef(total[1], sum[1]), __fdividef(total[2], sum[2]),
                __fdividef(total[3], sum[3])};
    }
};

// If the tokens' type is KNOWN, their rows are aligned vectors, and a bias has that type or float32.
template <int KNOWN>
struct key_pooler {
    static constexpr bool WHOLE = KNOWN != RAPT_ABSENT;
    const compress_params &d;
    const rapt_compressing &p;
    const rapt_groups &g;
    pooled *partials; // one for each thread

    METHOD int dtype() const { return WHOLE ? KNOWN : p.x.dtype; }

    // Tokens past the key's `end` repeat its last.
    template <int BIAS_TYPE>
    METHOD void load_batch(pooled (&x)[BATCH], int channel, int first, int end) const {
        const int bias_type = BIAS_TYPE ? BIAS_TYPE : p.bias.dtype;
        raw_quad<WHOLE> values[BATCH], gates[BATCH], biases[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int t = rapt_min(first + i, end - 1), within = t - end + p.ratio,
                      at = channel + (p.span > p.ratio && within >= 0 ? p.dim : 0), count = p.dim - channel;
            const auto load = [&](raw_quad<WHOLE> &to, const char *row, int type, bool exists) {
                to.load(row + (unsigned)at * rapt_dtype_bytes(type), rapt_dtype_bytes(type), type,
                        exists ? count : 0);
            };
            load(values[i], rapt_token_at(&p, &g, t, false), dtype(), true);
            load(gates[i], rapt_token_at(&p, &g, t, true), dtype(), p.gates.dtype);
            load(biases[i], rapt_at(&p.bias, 0, (unsigned)(within < 0 ? within + p.ratio : within), 0),
                 bias_type, p.bias.dtype);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float4 gate = gates[i].value(dtype()), bias = biases[i].value(bias_type),
                         value = values[i].value(dtype());
            x[i] = {{gate.x + bias.x, gate.y + bias.y, gate.z + bias.z, gate.w + bias.w},
                    {1, 1, 1, 1},
                    {value.x, value.y, value.z, value.w}};
        }
    }

    // By the block, which must then wait.
    METHOD void pool_slice(int key, int slice) const {
        const int team = rapt_divide(thread_id(), d.by_team_threads),
                  channel = 4 * (thread_id() + (slice - team) * d.team_threads);
        const int end = (key + 1) * p.ratio, begin = rapt_max(end - p.span, 0) + team * BATCH;
        pooled own = {{-INFINITY, -INFINITY, -INFINITY, -INFINITY}};
#pragma unroll 1
        for (int first = begin; first < end; first += d.teams * BATCH) {
            pooled x[BATCH];
            if (KNOWN == RAPT_BFLOAT16 && p.bias.dtype == RAPT_FLOAT32)
                load_batch<RAPT_FLOAT32>(x, channel, first, end);
            else
                load_batch<KNOWN>(x, channel, first, end);
            const pooled earlier = own;
            own = pooled::of(x, end - first);
            if (first == begin)
                continue;
#pragma unroll
            for (int c = 0; c < 4; c++)
                own.raise(c, fmaxf(own.most[c], earlier.most[c])), own.add(c, earlier);
        }
        partials[threadIdx.x] = own;
    }

    // Of the teams from the first on.
    METHOD pooled merged(int first_team, int thread) const {
        pooled x[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            x[i] = partials[rapt_min(first_team + i, d.teams - 1) * d.team_threads + thread];
        return pooled::of(x, d.teams - first_team);
    }

    // Into L2.
    METHOD void prefetch(int key, int slice) const {
        const int t = (key + 1) * p.ratio - 1 - thread_id() / 2, channel = 4 * slice * d.team_threads;
        if (p.span == p.ratio && t >= key * p.ratio && channel < p.dim &&
            (p.gates.dtype || threadIdx.x % 2 == 0))
            prefetch_row(rapt_token_at(&p, &g, t, threadIdx.x % 2) + channel * rapt_dtype_bytes(dtype()),
                         4 * d.team_threads * rapt_dtype_bytes(dtype()));
    }

    // By a cluster, through the first block's `row`. Gives its finishing threads their channels.
    METHOD float4 pool_in_slices(int key, int rank, float *row) const {
        const auto wait_for_blocks = [&] { d.blocks_log2 ? cluster_sync() : __syncthreads(); };
        const int step = 1 << d.blocks_log2, own = (int)(threadIdx.x / 32 * 4 + threadIdx.x % 4);
#pragma unroll 1
        for (int slice = rank + step; slice < d.slices; slice += step)
            prefetch(key, slice);
#pragma unroll 1
        for (int slice = rank; slice < d.slices; slice += step) {
            pool_slice(key, slice);
            // For the other teams; and at first for the first block to have begun, and to have read the last
            // row.
            slice == rank ? wait_for_blocks() : __syncthreads();
            if (own < d.team_threads) {
                pooled x = merged(lane_id() / 4 * BATCH, own);
                x.add_lanes();
                const float4 mean = x.mean();
                float4 *to = (float4 *)row + slice * d.team_threads + own;
                if (lane_id() < 4 && !rank)
                    *to = mean;
                else if constexpr (FROM_HOPPER_ON)
                    if (lane_id() < 4)
                        store_in_block(0, shared_address(to), (const uint4 &)mean);
            }
            slice + step < d.slices ? __syncthreads()
                                    : wait_for_blocks(); // for the readers, and last for the row
        }
        return !rank && 4 * thread_id() < p.dim ? ((const float4 *)row)[threadIdx.x] : float4{};
    }

    // By a block, likewise.
    METHOD float4 pool_whole(int key) const {
        pool_slice(key, 0);
        __syncthreads(); // the finishing threads wait for the other teams
        return thread_id() < d.row_threads ? merged(0, thread_id()).mean() : float4{};
    }
};
