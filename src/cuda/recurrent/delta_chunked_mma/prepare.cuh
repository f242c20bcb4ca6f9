// A warp that loads chunks, and works out all that does not depend on the state.
#pragma once

#include "cuda/recurrent/chunked/convolve.cuh"
#include "cuda/recurrent/delta_chunked_mma/channels.cuh"
#include "cuda/recurrent/delta_chunked_mma/solve.cuh"

// Where a tile has columns for only half of the lanes, the others take its later rows.
template <typename F>
DEVICE void convolve_chunk(const rapt_recurrent &p, const item &w, stage<F> &to, int first_token, int count) {
#pragma unroll 1
    for (int part = w.has_output ? RAPT_QUERY_PART : RAPT_KEY_PART; part < RAPT_TOKEN_PARTS; part++) {
        const int columns = part == RAPT_VALUE_PART ? w.inputs.columns : p.dim, lane = fresh_lane();
        const bool is_narrow = columns <= PANEL_COLUMNS;
        const int first = is_narrow ? lane / 16 * (CHUNK / 2) : 0,
                  end = is_narrow ? rapt_min(first + CHUNK / 2, count) : count;
#pragma unroll 1
        for (int index = QUAD * (is_narrow ? lane % 16 : lane); index < columns && first < end;
             index += QUAD * 32)
            convolve_rows<is_half<typename F::operand> ? RAPT_FLOAT16 : RAPT_BFLOAT16, CHUNK, F::IS_ORDERED>(
                p, w, (rapt_part)part,
                part == RAPT_VALUE_PART ? to.v
                : part == RAPT_KEY_PART ? to.k
                                        : to.q,
                index, first_token, {first, end});
    }
    __syncwarp(); // all wait for every lane's channels
}

template <typename F>
struct preparer : chunk_solver<F> {
    using T = typename F::operand;
    using chunk_solver<F>::p, chunk_solver<F>::token;
    const item &w;
    control &shared;
    stage<F> *stages;
    const roles warps;

    // Rows past `count`, and columns past `dim`, become zeros.
    template <int COLUMNS>
    METHOD static void copy_tile(char *tile, const char *first, int64_t stride, int start, int count, int dim) {
        const int lane = F::CHANNELS ? fresh_lane() : F::lane(), chunk = lane % 8;
        const char *from = first + (unsigned)(start + lane / 8) * stride + 16 * chunk;
#pragma unroll
        for (int i = 0; i < CHUNK; i += 4, from += 4 * stride)
#pragma unroll
            for (int panel = 0; panel < PANELS<COLUMNS>; panel++)
                cp_async(shared_address(tile) + chunk_offset<CHUNK>(i + lane / 8, chunk) + panel * PANEL_BYTES,
                         from + panel * PANEL_ROW_BYTES,
                         i + lane / 8 < count && panel * PANEL_COLUMNS + 8 * chunk < dim);
    }

    // Into L2. A row that is no line's multiple may leave one out.
    METHOD void prefetch(const rapt_item_inputs &in, int64_t t) const {
        const bool is_second = F::lane() >= CHUNK;
        const char *keys = is_second ? in.q + t * p.q.token : in.k + t * p.k.token,
                   *gates = in.g + t * p.gates.g.token;
#pragma unroll
        for (int line = 0; line < PANELS<F::DIM>; line++) {
            prefetch_line(keys + 128 * line, line * PANEL_COLUMNS < p.dim);
            if constexpr (F::CHANNELS)
                prefetch_line(gates + 128 * (2 * line + is_second),
                              128 * (2 * line + is_second) < p.dim * rapt_dtype_bytes(p.gates.g.dtype));
        }
        prefetch_line(in.v + t * p.v.token + 128 * is_second, PANEL_COLUMNS * is_second < in.columns);
        prefetch_line(is_second ? in.beta + t * p.gates.beta.token : gates,
                      is_second ? p.gates.beta.data : p.gates.g.data);
    }

    // Half's range is too small for products of any keys and decays. This brings the token's row near 1 by a
    // power of two, and returns what undoes that.
    METHOD static float fit_row(char *tile) {
        if constexpr (!is_half<T>)
            return 1;
        const auto address = [&](int i) {
            return shared_address(tile) + chunk_offset<CHUNK>(token(), 2 * i + lane_id() / CHUNK);
        };
        unsigned largest = 0;
#pragma unroll 4
        for (int i = 0; i < F::DIM / 16; i++) {
            const uint4 x = load_shared(address(i));
            for (const unsigned pair : {x.x, x.y, x.z, x.w})
                largest = __vmaxu2(largest, pair & 0x7fff7fff);
        }
        largest = __vmaxu2(largest, __shfl_xor_sync(FULL_WARP, largest, CHUNK));
        const int shift = rapt_max(12 - (int)(max(largest & 0xffff, largest >> 16) >> 10), -14);
        const uint32_t by = pack<__half>(power_of_two(shift), power_of_two(shift));
#pragma unroll 4
        for (int i = 0; i < F::DIM / 16; i++) {
            const uint4 x = load_shared(address(i));
            store_shared(address(i), uint4{multiply_pairs<T>(x.x, by), multiply_pairs<T>(x.y, by),
                                           multiply_pairs<T>(x.z, by), multiply_pairs<T>(x.w, by)});
        }
        __syncwarp(); // all wait for every row
        return power_of_two(-shift);
    }

    METHOD void prepare(stage<F> &to, int start, int count) const {
        const rapt_item_inputs in = w.inputs;
        const int64_t own = start + token();
        raw_element raw_g, raw_beta;
        raw_g.load(in.g + own * p.gates.g.token, p.gates.g.dtype, 0,
                   !F::CHANNELS && token() < count && p.gates.g.data);
        raw_beta.load(in.beta + own * p.gates.beta.token, p.gates.beta.dtype, 0,
                      token() < count && p.gates.beta.data);
        copy_tile<F::DIM>(to.k, in.k, p.k.token, start, count, p.dim);
        copy_tile<F::DIM>(to.q, in.q, p.q.token, start, count, p.dim);
        copy_tile<16 * NARROW_WARPS>(to.v, in.v, p.v.token, start, count, in.columns);
        if (!F::IS_LARGE && warps.state_warps == WIDE_WARPS)
            copy_tile<16 * NARROW_WARPS>(to.v + PANEL_BYTES, in.v + PANEL_ROW_BYTES, p.v.token, start, count,
                                         in.columns - PANEL_COLUMNS);
        if (F::CHANNELS && p.gates.g.dtype != RAPT_FLOAT32)
            copy_tile<F::DIM>(to.k_to_end, in.g, p.gates.g.token, start, count, p.dim);
        cp_async_commit();
        prefetch(in, rapt_min((int)own + warps.preparers * CHUNK, w.start + w.length - 1));
        const rapt_token_gates gates =
            F::CHANNELS ? rapt_token_gates{0, beta_of(p, raw_beta)}
            : !F::IS_LAYER
                ? rapt_token_gates{log_decay_of(p, raw_g, in.gates.rate, in.gates.bias), beta_of(p, raw_beta)}
                : rapt_token_gates_of(&p, in.gates, raw_g.value(p.gates.g.dtype),
                                      raw_beta.value(p.gates.beta.dtype));
        if constexpr (!F::CHANNELS)
            this->take_decays(to, token() < count ? gates.log_decay : 0);
        const float beta = token() < count ? gates.beta : 0;
        cp_async_wait<0>();
        __syncwarp(); // all wait for every lane's copies
        if (F::IS_LAYER && p.conv.width)
            convolve_chunk(p, w, to, start - w.r.start, count);
        const float k_unit = fit_row(to.k), q_unit = fit_row(to.q);
        this->multiply_tokens(to);
        __syncwarp(); // and for the products
        if constexpr (F::CHANNELS) {
            channel_decays<F>{p, to, fresh_lane()}.run(w, start, count);
            __syncwarp(); // and for their changes
        }
        this->solve(to, beta, k_unit, q_unit);
    }

    METHOD int checkpoint_of(int first) const {
        return !F::IS_ORDERED && w.has_output && lane_id() < rapt_min(w.length - first, CHUNK)
                   ? (int)rapt_checkpoint(&p, w.r.index, w.start + first + lane_id())
                   : -1;
    }

    // A helper copies its stage to the same one of the block that holds the state. It does that itself, and so
    // knows when it may prepare the next.
    METHOD void send(int index, unsigned laps) const {
        if constexpr (F::MAY_PAIR) {
            __syncwarp(); // the copy waits for every lane's stores
            wait_until_free(shared, index, laps);
            const uint32_t first = shared_address(stages + index);
#pragma unroll 8
            for (unsigned at = RAPT_VECTOR_BYTES * fresh_lane(); at < sizeof *stages;
                 at += 32 * RAPT_VECTOR_BYTES)
                store_in_block(0, first + at, load_shared(first + at));
            mbarrier_release_to(&shared.full[index], 0);
            __syncwarp(); // and the next chunk for the copy
        }
    }

    // `laps` has a bit for each stage.
    METHOD void run(int index, unsigned &laps) const {
        int checkpoint = checkpoint_of(index * CHUNK);
#pragma unroll 1
        for (int first = index * CHUNK; first < w.length; first += warps.preparers * CHUNK) {
            const int count = rapt_min(w.length - first, CHUNK),
                      next = checkpoint_of(first + warps.preparers * CHUNK);
            unsigned ends = __ballot_sync(FULL_WARP, checkpoint >= 0 || lane_id() == count - 1);
#pragma unroll 1
            for (int begin = 0; ends; ends &= ends - 1, laps ^= 1 << index) {
                stage<F> &to = stages[index];
                const int end = __ffs((int)ends);
                if (!is_helper<F>(shared.pairs))
                    wait_until_free(shared, index, laps);
                if (lane_id() == end - 1)
                    to.info = {w.start + first + begin, end - begin, checkpoint, end < count};
                prepare(to, w.start + first + begin, end - begin);
                if constexpr (HAS_WGMMA && F::SUITS_WGMMA)
                    fence_async_proxy();
                is_helper<F>(shared.pairs) ? send(index, laps) : mbarrier_arrive(&shared.full[index]);
                begin = end;
            }
            index += warps.preparers - (index + warps.preparers >= warps.stages ? warps.stages : 0);
            checkpoint = next;
        }
    }
};
