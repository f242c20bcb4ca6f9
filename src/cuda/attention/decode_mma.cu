// Attention for sequences with few queries, where the time is that of reading K and V, and a chain of latencies
// in front. docs/internals/decode.md has the reasons, and plan/schedule/ the words.
//
// A block takes its splits one after another. In each step all its warps copy some tiles of keys into a ring of
// stages, and share out an earlier step's: by rows if the work tile has more than 16, and otherwise by tiles.
#include "cuda/attention/decode_mma/block.cuh"
#include "cuda/attention/decode_mma/ordered_split.cuh"
#include "cuda/attention/decode_mma/split.cuh"

template <typename F>
static __global__ void __maxnreg__(F::REGISTERS)
    rapt_decode_kernel(const __grid_constant__ decode_params given) {
    extern __shared__ __align__(128) char memory[];
    if constexpr (F::IS_ORDERED)
        run_decode_block<F, ordered_split<F>>(given, memory);
    else
        run_decode_block<F, split<F>>(given, memory);
}

template <typename Format, int D>
struct decode_launcher {
    template <int DIM, bool LEAN, bool SCALED, bool TREES, bool APPENDS = false, bool ORDERED = false>
    static cudaError_t run_form(const decode_params &d, const launch_site &site) {
        return launch_decode_form<rapt_decode_kernel<
            form<Format, DIM, LEAN, SCALED && Format::IS_QUANTISED, TREES, APPENDS, ORDERED>>>(
            d, site, site.route.decode.warps);
    }

    // As in the route, wide forms have only the lean body and the most general one, and scales, trees and the
    // append have fewer sizes.
    static cudaError_t run(const decode_params &d, const launch_site &site) {
        const rapt_launch &l = site.route.decode;
        constexpr int COARSE_D = D == 192 ? 256 : D;
        if constexpr (Format::IS_QUANTISED) {
            if (l.scaled)
                return run_form<COARSE_D, false, true, true>(d, site);
        }
        if constexpr (RAPT_HOPPER && D <= RAPT_MAX_PREFILL_DIM && !Format::IS_QUANTISED) {
            if (l.kernel == RAPT_DECODE_ORDERED)
                return run_form<COARSE_D, true, false, false, true, true>(d, site);
        }
        if constexpr (D <= RAPT_MAX_PREFILL_DIM) {
            if (l.appends)
                return run_form<COARSE_D, true, false, false, true>(d, site);
            if (l.kernel == RAPT_DECODE)
                return run_form<D, false, false, false>(d, site);
        }
        if constexpr (D <= RAPT_MAX_PREFILL_DIM || !Format::IS_QUANTISED) {
            if (l.kernel == RAPT_DECODE_LEAN)
                return run_form<D, true, false, false>(d, site);
        }
        return run_form<(D < 128 ? 128 : COARSE_D), false, (D > RAPT_MAX_PREFILL_DIM), true>(d, site);
    }
};

cudaError_t launch_decode(const attention_params &a, const launch_site &site) {
    const rapt_route &r = site.route;
    decode_params d = decode_params_of(a, r);
    if (r.decode.kernel == RAPT_DECODE_ORDERED)
        d.tile_step = 1, d.a.headroom = RESCALE_LOG2 / a.factor;
    if (r.decode.scaled) {
        d.k_scales = rapt_scale_layout_of(&a.p.cache.k.scales, a.first_k_channel, a.p.cache.dim);
        d.v_scales = rapt_scale_layout_of(&a.p.cache.v.scales, 0, a.value_columns);
    }
    return specialise<decode_launcher, 64, 128, 192, 256, 512, RAPT_LATENT_DIM>(a.p.cache.v.rows.dtype,
                                                                                r.decode.dim, d, site);
}
