// The gated norm in place, where no block of the recurrent kernels has all of a head's columns. A warp takes
// one head of some tokens.
#include "cuda/recurrent/gated_norm.cuh"

#include "cuda/recurrent/delta.cuh"

template <int KNOWN, int QUADS>
static __global__ void __launch_bounds__(32 * ROW_WARPS)
    rapt_gated_norm_kernel(const __grid_constant__ recurrent_params a, bool follows_history) {
    constexpr bool WHOLE = KNOWN != RAPT_ABSENT;
    constexpr int TOKENS = WHOLE ? 4 : 1;
    const rapt_recurrent &p = a.p;
    const rapt_norm &norm = p.gated_norm.norm;
    const int dtype = KNOWN ? KNOWN : p.out.dtype, waiting = dtype == RAPT_FLOAT16 ? RAPT_BFLOAT16 : dtype;
    // That kernel has already waited for everything earlier, and the two share no data.
    follows_history ? see_finished_kernels() : pdl_wait();
    pdl_launch_dependents();
    float4 weights[QUADS];
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        raw_quad<false> raw;
        raw.load_from(norm.weights, type_in<KNOWN>(norm.dtype), 128 * i + QUAD * lane_id(), p.dim_v);
        weights[i] = raw.value(type_in<KNOWN>(norm.dtype));
    }
    const rapt_range owned = rapt_owned_tokens(&p.tokens, p.batch);
    const unsigned groups = rapt_ceil_div(owned.end - owned.begin, TOKENS), heads = p.heads,
                   count = groups * heads * (p.tokens.offsets.width ? 1 : p.batch);
#pragma unroll 1
    for (unsigned item = first_row_of_warp(); item < count; item += row_stride()) {
        const int head = (int)(item % heads), b = (int)(item / heads / groups),
                  first = owned.begin + (int)(item / heads % groups) * TOKENS;
        raw_quad<WHOLE> o[TOKENS][QUADS], gates[TOKENS][QUADS];
#pragma unroll
        for (int i = 0; i < TOKENS * QUADS; i++) {
            const int t = first + i / QUADS, column = 128 * (i % QUADS) + QUAD * lane_id(),
                      size = t < owned.end ? p.dim_v : 0;
            o[i / QUADS][i % QUADS].load_from(rapt_at(&p.out, b, t, head), waiting, column, size);
            gates[i / QUADS][i % QUADS].load_from(rapt_at(&p.gated_norm.gate, b, t, head), dtype, column, size);
        }
#pragma unroll
        for (int t = 0; t < TOKENS; t++) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < QUADS; i++)
                squares = dot(o[t][i].value(waiting), o[t][i].value(waiting), squares);
            const float factor = norm_factor(norm, warp_total(squares));
#pragma unroll
            for (int i = 0; i < QUADS; i++)
                store_to<WHOLE>(
                    rapt_at(&p.out, b, first + t, head), dtype, 128 * i + QUAD * lane_id(),
                    first + t < owned.end ? p.dim_v : 0,
                    gated(p.gated_norm, o[t][i].value(waiting), factor, weights[i], gates[t][i].value(dtype)));
        }
    }
    if (blockIdx.x == 0)
        pdl_wait(); // so that the end of this kernel means the end of both
}

cudaError_t launch_gated_norm(const recurrent_params &a, bool follows_history, const launch_site &site) {
    const rapt_recurrent &p = a.p;
    const int64_t rows = rapt_total_tokens(&p.tokens, p.batch) * p.heads;
    const int quad = QUAD * RAPT_HALF_BYTES;
    if (p.out.dtype != RAPT_BFLOAT16 || p.dim_v % QUAD || !rapt_is_aligned(&p.out, quad) ||
        !rapt_is_aligned(&p.gated_norm.gate, quad))
        return launch_rows<rapt_gated_norm_kernel<RAPT_ABSENT, 2>>(site, rows, a, follows_history);
    return p.dim_v <= 128
               ? launch_rows<rapt_gated_norm_kernel<RAPT_BFLOAT16, 1>>(site, rows, a, follows_history)
               : launch_rows<rapt_gated_norm_kernel<RAPT_BFLOAT16, 2>>(site, rows, a, follows_history);
}
