// The arithmetic of layer_ordered.cu for rows in the block's memory. They are made into a stage of the chunked
// kernel, with zeros for the tokens that have not come yet.
#pragma once

#include "cuda/recurrent/delta_chunked_mma/channels.cuh"
#include "cuda/recurrent/delta_chunked_mma/solve.cuh"
#include "cuda/recurrent/delta_chunked_mma/state.cuh"
#include "cuda/recurrent/layer/output.cuh"

static_assert(CHUNK == RAPT_FOLDED_TOKENS);

template <int KNOWN, bool PER_CHANNEL>
struct ordered_form : layer_form<KNOWN, 128> {
    using chunks = chunk_form<__nv_bfloat16, 128, PER_CHANNEL, true, true>;
    static constexpr bool IS_ORDERED = true, CHANNELS = PER_CHANNEL;
    static_assert(PANELS<chunks::DIM> == RAPT_PREPARING_WARPS && RAPT_SPARE_BYTES == PANEL_BYTES / 2);
};

// The pool is in float32.
template <typename F>
struct ordered_state : state_warp<typename F::chunks> {
    using base = state_warp<typename F::chunks>;
    using base::a, base::s, base::warp, base::D;

    // Calls visit(its address, whether it exists, the pair) for each two rows of a transposed pool.
    template <typename Visit>
    METHOD void for_each_pair(int slot, int head, Visit visit) {
        const int lane = fresh_lane(), column = 16 * warp + lane / 4;
        char *first =
            address_in<F>(a.p.pool.state, slot, lane % 4 * 2, head) + column * (unsigned)a.p.pool.column;
#pragma unroll
        for (int half = 0; half < 2; half++, first += 8 * (unsigned)a.p.pool.column) {
            const int rows = slot >= 0 && column + 8 * half < a.p.dim_v ? a.p.dim : 0;
#pragma unroll
            for (int n = 0; n < D / 8; n++)
                visit((float2 *)first + 4 * n, 8 * n < rows, s[n] + 2 * half);
        }
    }

    METHOD void load(int slot, int head) {
        warp = fresh_warp();
        if (F::IS_LEAN && a.p.pool.transposed)
            return for_each_pair(slot, head, [](const float2 *from, bool exists, float *to) {
                const float2 x = exists ? __ldcs(from) : float2{};
                to[0] = x.x, to[1] = x.y;
            });
        clear(s);
        if (slot >= 0)
            for_each_element<F::IS_LEAN>(a.p, slot, head, 16 * warp, s,
                                         [](const char *from, float &x) { x = __ldcs((const float *)from); });
    }

    METHOD void store(int slot, int head, int /* first_column */ = 0) {
        warp = fresh_warp();
        if (F::IS_LEAN && a.p.pool.transposed)
            return for_each_pair(slot, head, [](float2 *to, bool exists, const float *from) {
                if (exists)
                    __stcs(to, {from[0], from[1]});
            });
        if (slot >= 0)
            for_each_element<F::IS_LEAN>(a.p, slot, head, 16 * warp, s,
                                         [](char *to, float x) { __stcs((float *)to, x); });
    }

    // A `room` has the warp's columns one after another. Within each, octets change places to spread the banks.
    METHOD static uint32_t place_in(uint32_t room, int column, int row) {
        return room + (column * D + (row ^ column % 4 * 8)) * sizeof(float);
    }

    // Of s[n][i].
    METHOD static uint32_t own_place(uint32_t room, int lane, int n, int i) {
        return (place_in(room, lane / 4, lane % 4 * 2) ^ n % 4 * 8 * sizeof(float)) +
               (i / 2 * 8 * D + n / 4 * 32 + i % 2) * sizeof(float);
    }

    METHOD void park(uint32_t room) const {
        const int lane = fresh_lane();
#pragma unroll
        for (int i = 0; i < D / 2; i += 2)
            store_shared(own_place(room, lane, i / 4, i % 4),
                         uint2{__float_as_uint(s[i / 4][i % 4]), __float_as_uint(s[i / 4][i % 4 + 1])});
    }

    // From a slot, by cp_async().
    METHOD void start_parking(uint32_t room, int slot, int head) {
        const int lane = fresh_lane();
        warp = fresh_warp();
        if (a.p.pool.transposed) {
            const unsigned step = (unsigned)a.p.pool.column;
            const char *from = address_in<F>(a.p.pool.state, slot, QUAD * lane, head) + 16 * warp * step;
            const int columns = slot >= 0 && QUAD * lane < a.p.dim ? a.p.dim_v - 16 * warp : 0;
#pragma unroll
            for (int i = 0; i < 16; i++, from += step)
                cp_async<true>(place_in(room, i, QUAD * lane), from, i < columns);
        } else {
            clear(s), park(room);
            if (slot >= 0)
                for_each_element<true>(a.p, slot, head, 16 * warp, s, [&](const char *from, float &x) {
                    const int index = (int)(&x - s[0]);
                    cp_async_4(own_place(room, lane, index / 4, index % 4), from, true);
                });
        }
    }

    METHOD void take_back(uint32_t room) {
        const int lane = fresh_lane();
        cp_async_wait<0>();
        __syncwarp(); // all wait for every lane's copies
#pragma unroll
        for (int i = 0; i < D / 2; i += 2) {
            const float2 x = load_shared_floats(own_place(room, lane, i / 4, i % 4));
            s[i / 4][i % 4] = x.x, s[i / 4][i % 4 + 1] = x.y;
        }
    }
};

// Of a request's rows, from the first in the block's memory.
struct ordered_rows {
    int count, stored; // the others are tokens, from `token` on
    int token;
    bool folds; // the first chunk
};

template <typename F>
struct ordered_chunks : output_writer<F> {
    using base = layer_block<F>;
    using base::d, base::p, base::l, base::c, base::warp, base::lane, base::warps, base::row, base::memory;
    using C = typename F::chunks;
    using solver = chunk_solver<C>;

    METHOD stage<C> &own_stage() const { return *(stage<C> *)(memory + d.memory.sums); }

    // The first warps prepare the stage. That takes their registers, so their states wait in a room.
    METHOD bool prepares() const { return warp < RAPT_PREPARING_WARPS; }
    METHOD uint32_t room() const {
        return shared_address(memory) + d.memory.rooms + warp * RAPT_WARP_ELEMENTS * sizeof(float);
    }

    // Racecheck loses track of the block's barrier where some warps pass one of their own. Under it, all take
    // part.
    METHOD void sync_preparers() const {
        d.is_checked ? __syncthreads() : bar_sync(1, 32 * RAPT_PREPARING_WARPS);
    }

    // By the block.
    METHOD void fill_tiles(int first, int count, int stored) const {
        stage<C> &to = own_stage();
#pragma unroll 1
        for (int i = 32 * warp + lane; i < 16 * CHUNK; i += 32 * warps()) {
            const int t = i >> 4, chunk = i & 15, at = chunk_offset<CHUNK>(t, chunk);
            const auto part_of = [&](rapt_part part) {
                return t < count && this->has_element(part, 8 * chunk)
                           ? ((const uint4 *)(row(first + t) + rapt_in_row(&l, part)))[chunk]
                           : uint4{};
            };
            const float4 *query = (const float4 *)this->query(first + t - stored) + 2 * chunk;
            const bool has_query = t < count && first + t >= stored;
            const uint2 low = narrow_quad(has_query ? query[0] : float4{}, RAPT_BFLOAT16),
                        high = narrow_quad(has_query ? query[1] : float4{}, RAPT_BFLOAT16);
            *(uint4 *)(to.k + at) = part_of(RAPT_KEY_PART), *(uint4 *)(to.v + at) = part_of(RAPT_VALUE_PART);
            *(uint4 *)(to.q + at) = {low.x, low.y, high.x, high.y};
        }
    }

    // By a warp for each panel.
    METHOD void find_decays(int first, int count) const {
        stage<C> &to = own_stage();
        channel_decays<C> decays = {p, to, lane,
                                    warp * (int)(sizeof to - offsetof(stage<C>, k_to_end) - C::TILE)};
        const int channel = PANEL_COLUMNS * warp + 2 * lane;
#pragma unroll
        for (int t = 0; t < CHUNK; t++)
            decays.since[t] =
                t < count && channel < p.dim
                    ? ((const float2 *)(row(first + t) + rapt_in_row(&l, RAPT_TOKEN_PARTS)))[channel / 2]
                    : float2{};
        float sums[LEVELS][4] = {};
        decays.take_panel(count, warp, sums);
        if (warp == 1)
            decays.put_products(sums, false);
        sync_preparers(); // the first panel's products wait for the second's
        if (warp == 0)
            decays.put_products(sums, true);
    }

    METHOD rapt_row_gates gates_of_lane(int first, int count) const {
        return solver::token() < count ? this->gates_of(first + solver::token()) : rapt_row_gates{};
    }

    // By a warp.
    METHOD void solve(int first, int count, bool folds) const {
        const float beta = gates_of_lane(first, count).beta;
        __syncwarp(); // all wait for the products
        if (count <= CHUNK / 2)
            solver{p}.template solve<CHUNK / 2>(own_stage(), beta, 1, 1, count, false);
        else
            solver{p}.solve(own_stage(), beta, 1, 1, count, folds);
    }

    // A warp's outputs take the place of its values.
    METHOD void advance(ordered_state<F> &state, bool folds) const {
        uint32_t o[4];
        state.warp = warp;
        state.advance(own_stage(), o, folds);
        __syncwarp(); // they wait for the values' readers
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_shared(shared_address(own_stage().v) +
                             chunk_offset<CHUNK>(lane / 4 + i / 2 * 8, 2 * warp + i % 2) + lane % 4 * 4,
                         movmatrix_trans(o[i]));
    }

    // By a warp, for the stage's t-th row.
    METHOD void write_output(int t, int token, const raw_norm<F> &norm) const {
        const uint2 *from = (const uint2 *)(own_stage().v + chunk_offset<CHUNK>(t, lane / 2)) + lane % 2;
        this->store_output(address_in<F>(p.out, c.x.r.index, token, c.head.of_values), 0,
                           QUAD * lane < p.dim_v ? widen_quad(*from, RAPT_BFLOAT16) : float4{}, norm);
    }

    // By the block, for the chunk from row `first` on.
    METHOD void take_chunk(ordered_state<F> &state, const ordered_rows &rows, int first, bool is_parked) const {
        const int count = rapt_min(rows.count - first, CHUNK),
                  origin = c.x.r.start + rows.token + first - rows.stored;
        if (prepares() && !is_parked)
            state.park(room());
        fill_tiles(first, count, rows.stored);
        __syncthreads(); // the preparers wait for the tiles
        if (prepares()) {
            solver::multiply_half(own_stage(), warp);
            if (!F::CHANNELS && warp == 0)
                solver::take_decays(own_stage(), gates_of_lane(first, count).log_decay);
            sync_preparers(); // both wait for the products
            if constexpr (F::CHANNELS)
                find_decays(first, count);
            if (warp == 0)
                solve(first, count, rows.folds && !first);
            state.take_back(room());
        } else if (d.is_checked) {
            for (int i = 0; i < (F::CHANNELS ? 2 : 1); i++)
                sync_preparers();
        }
        int t = rapt_max(rows.stored - first, 0) + this->warp_from_end();
        raw_norm<F> norm =
            t < count ? this->load_norm(c.x.r.index, origin + t, c.head.of_values) : raw_norm<F>{};
        __syncthreads(); // all wait for the squares
        if (16 * warp < d.columns)
            advance(state, rows.folds && !first);
        __syncthreads(); // and for the outputs
#pragma unroll 1
        while (t < count) {
            write_output(t, origin + t, norm);
            t += warps();
            if (t < count)
                norm = this->load_norm(c.x.r.index, origin + t, c.head.of_values);
        }
    }
};
