// Decode on Hopper where work tiles may be tall, as those of a shared prefix are, and mma.sync would be the
// limit. It is decode_mma.cu's lean body with larger tiles of keys. For up to 16 rows the warps share out each
// tile. For more, a warpgroup multiplies it by all 64 with wgmma.
#include "cuda/attention/decode_mma/block.cuh"
#include "cuda/attention/decode_mma/split.cuh"
#include "cuda/ptx/wgmma.cuh"

// Partial results in half would be one rounding too many for an output in half.
template <int D>
struct tall_form : form<bf16, D, true, false, false> {
    static constexpr bool IS_TALL = true;
    static constexpr int KEYS = RAPT_TALL_TILE_KEYS(D), SPLIT_KEYS = KEYS;
    static constexpr int REGISTERS = D <= 128 ? 192 : 255;
};

template <typename F>
struct tall_split : split<F> {
    using base = split<F>;
    using base::d, base::e, base::j, base::memory, base::warp, base::KEYS, base::TILE;
    using T = typename F::operand;
    static constexpr int SHORT_KEYS = 16, TALL_ROWS = 64;
    static_assert(KEYS == 4 * F::WARP_KEYS, "a step has a tile for each warpgroup");

    template <int N>
    METHOD void mask(float (&s)[N][4], int first_row, int key) const {
        if (__any_sync(FULL_WARP, key < j.common.begin || key + 8 * N > j.common.end))
            mask_scores(s, d.a, false, j.common, e.keys.end, key,
                        [&](int half) { return this->tile_rows()[first_row + lane_row(half)].scores; });
    }

    // `rows` is the address of the first of the warp's keys in their tile.
    METHOD void compute_short(typename base::outputs &o, online_softmax &state, uint32_t rows, int key) const {
        float s[2][1][SHORT_KEYS / 8][4] = {}; // two sums halve the chain of products
#pragma unroll
        for (int step = 0; step < F::DIM / 16; step++) {
            uint32_t q[1][4];
            ldmatrix(q[0], this->q_cursor({}).at(0, 2 * step));
            add_scores<T, KEYS>(s[step % 2], q, rows, step);
        }
#pragma unroll
        for (int i = 0; i < SHORT_KEYS / 2; i++)
            s[0][0][i / 4][i % 4] += s[1][0][i / 4][i % 4];
        mask(s[0][0], 0, key);
        state.step<true>(s[0][0], {d.a.factor, 0}, o[0]);
        add_values<T, KEYS>(o, s[0], rows + 16 * F::K_CHUNKS * KEYS);
    }

    template <int STEP = 0>
    METHOD void multiply_keys(float (*s)[4], smem_descriptor queries, smem_descriptor keys) const {
        constexpr int PANEL = STEP / 4 * PANEL_ROW_BYTES, WITHIN = STEP % 4 * 32;
        wgmma<T, KEYS, (STEP > 0)>(s, queries.at(TALL_ROWS * PANEL + WITHIN), keys.at(KEYS * PANEL + WITHIN));
        if constexpr (STEP + 1 < F::DIM / 16)
            multiply_keys<STEP + 1>(s, queries, keys);
    }

    METHOD void multiply_values(float (&o)[F::DIM / 8][4], uint32_t (&p)[KEYS / 16][4], uint32_t tile) const {
        constexpr int WIDTH = 128, PANEL_BYTES = KEYS * PANEL_ROW_BYTES;
        const smem_descriptor values(tile + 16 * F::K_CHUNKS * KEYS, 8 * PANEL_ROW_BYTES, PANEL_BYTES);
        pin(o);
        pin(p);
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < KEYS; key += 16)
#pragma unroll
            for (int column = 0; column < F::DIM; column += WIDTH)
                wgmma<T, WIDTH, true, true>(
                    o + column / 8, p[key / 16],
                    values.at(key * PANEL_ROW_BYTES + column / PANEL_COLUMNS * PANEL_BYTES));
        wgmma_commit();
        wgmma_wait<0>();
        pin(o);
        pin(p);
    }

    // The scores are under way while the warps start the next copies. A warp without rows multiplies whatever
    // lies in their place, and its results are dropped.
    METHOD void run_tall(float (&o)[F::DIM / 8][4], online_softmax &state) const {
#pragma unroll 1
        for (int step = 0; __any_sync(FULL_WARP, step * this->step_keys() < j.keys); step++) {
            const int first = step * this->step_keys() + warp / 4 * KEYS;
            const uint32_t tile = shared_address(memory) + step % 2 * this->stage_bytes() + warp / 4 * TILE;
            float s[KEYS / 8][4];
            uint32_t p[KEYS / 16][4];
            cp_async_wait<0>();
            fence_async_proxy();
            __syncthreads(); // all wait for this step's copies and the last step's readers
            pin(s);
            wgmma_fence();
            multiply_keys(s, smem_descriptor(shared_address(this->q_tiles())), smem_descriptor(tile));
            wgmma_commit();
            this->refill(step, ~step & 1);
            wgmma_wait<0>();
            pin(s);
            if (__any_sync(FULL_WARP, warp % 4 * 16 < j.rows)) {
                mask(s, warp % 4 * 16, first < j.keys ? this->key_at(first) : e.keys.end);
                state.step(s, {d.a.factor, d.a.headroom}, o);
            }
#pragma unroll
            for (int k = 0; k < KEYS / 16; k++)
                pack_weights<T>(p[k], s, k);
            multiply_values(o, p, tile);
        }
    }

    METHOD void run_short(typename base::outputs &o, online_softmax &state) const {
        const int offset = warp * SHORT_KEYS;
        this->for_each_step([&](int step, int stage) {
            const int first = step * this->step_keys();
            if (__any_sync(FULL_WARP, offset < rapt_min(this->step_keys(), j.keys - first)))
                compute_short(o, state,
                              shared_address(memory) + stage * this->stage_bytes() +
                                  (offset & -KEYS) * F::KEY_BYTES + (offset & (KEYS - 1)) * PANEL_ROW_BYTES,
                              this->key_at(first + offset));
        });
    }

    METHOD void run(const int &partial_at) const {
        const int size_log2 = this->is_tall() ? 2 : 0;
        online_softmax state = online_softmax::empty();
        typename base::outputs o;
        clear(o[0]);
        __any_sync(FULL_WARP, this->is_tall()) ? run_tall(o[0], state) : run_short(o, state);
        this->end(o, state,
                  {size_log2, block_warps() >> size_log2, warp >> size_log2, size_log2 ? warp % 4 : 0, 0},
                  partial_at);
    }
};

template <typename F>
static __global__ void __maxnreg__(F::REGISTERS)
    rapt_sm90_decode_kernel(const __grid_constant__ decode_params given) {
    extern __shared__ __align__(1024) char memory[];
    run_decode_block<F, tall_split<F>>(given, memory);
}

template <int D>
constexpr auto launch_size = launch_decode_form<rapt_sm90_decode_kernel<tall_form<D>>, decode_params>;

cudaError_t launch_decode_sm90(const attention_params &a, const launch_site &site) {
    const rapt_launch &l = site.route.decode;
    return (l.dim == 128 ? launch_size<128> : launch_size<256>)(decode_params_of(a, site.route), site, l.warps);
}
