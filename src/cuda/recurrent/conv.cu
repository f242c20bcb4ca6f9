// causal_conv. A block takes some channels of a tile of a request's tokens. That of the first tile alone reads
// the source, so it also stores the last inputs.
#include "cuda/recurrent/conv.cuh"

constexpr int THREADS = 128, CHANNELS = QUAD * THREADS, TOKENS = 64, BATCH = 8;

template <int KNOWN>
static __global__ void __launch_bounds__(THREADS, KNOWN ? 6 : 4)
    rapt_conv_kernel(const __grid_constant__ recurrent_params a, rapt_divisor by_strips, int strips) {
    constexpr bool WHOLE = KNOWN != RAPT_ABSENT;
    const rapt_recurrent &p = a.p;
    const rapt_conv &conv = p.conv;
    const int dtype = KNOWN ? KNOWN : p.v.dtype, tile = rapt_divide((int)blockIdx.x, by_strips),
              first_channel = ((int)blockIdx.x - tile * strips) * CHANNELS,
              channel = first_channel + QUAD * (int)threadIdx.x, count = p.dim_v - channel;
    pdl_wait_and_launch_dependents();
    filter<KNOWN> f;
    f.load(conv, channel, count);
    if (tile == 0)
        clear_unowned(p, rapt_max(p.batch - 1, 0), 0, first_channel, CHANNELS);
    if (!p.batch)
        return;
    const int b = p.tokens.offsets.width ? rapt_tile_owner(&p.tokens, p.batch, 1, tile, TOKENS)
                                         : tile / rapt_ceil_div(rapt_max(p.tokens.count, 1), TOKENS),
              first = p.tokens.count || p.tokens.offsets.width
                          ? (tile - (int)rapt_first_tile(&p.tokens, 1, b, TOKENS)) * TOKENS
                          : 0;
    rapt_request r;
    rapt_fault unused;
    float no_slope;
    const bool resolved = rapt_resolve_request(&p, b, &r, &unused);
    const int end = rapt_min(first + TOKENS, r.length);
    if (first < 0 || (first && first >= end))
        return;
    const auto load = [&](int token, bool wanted) {
        raw_quad<WHOLE> x;
        x.load_from(rapt_at(&p.v, b, r.start + token, 0), dtype, channel, wanted ? p.dim_v : 0);
        return x;
    };
    float4 before[RAPT_MAX_AGES];
#pragma unroll
    for (int age = 0; age < RAPT_MAX_AGES; age++) {
        const rapt_strided from = rapt_pooled_history(&conv, r.source, channel, age);
        raw_quad<false> pooled;
        if (!first)
            pooled.load(from.data, from.step, dtype, from.data ? count : 0);
        before[age] = first ? load(first - 1 - age, true).value(dtype) : pooled.value(dtype);
    }
    if (!request_is_legal(a, r, 0, resolved, &no_slope))
        return fill_output(p, b, {r.start + first, r.start + end}, 0, first_channel, CHANNELS, NAN);
    if (!first)
        for_each_saved_slot(p, r, [&](int slot, int last) {
#pragma unroll 1
            for (int age = 0; age < conv.width - 1; age++) {
                const rapt_strided to = rapt_pooled_history(&conv, slot, channel, age);
                const int token = last - age;
                const float4 x = token >= 0    ? load(token, true).value(dtype)
                                 : token == -1 ? before[0]
                                 : token == -2 ? before[1]
                                               : before[2];
                store_elements<false>(to.data, to.step, dtype, count, x);
            }
        });
    float4 window[RAPT_MAX_CONV_WIDTH] = {before[0], before[1], before[2]};
    constexpr int STEP = WHOLE ? BATCH : 1;
#pragma unroll 1
    for (int t = first; t < end; t += STEP) {
        raw_quad<WHOLE> x[STEP];
#pragma unroll
        for (int i = 0; i < STEP; i++)
            x[i] = load(t + i, t + i < end);
#pragma unroll
        for (int i = 0; i < STEP; i++)
            store_to<WHOLE>(rapt_at(&p.out, b, r.start + t + i, 0), dtype, channel, t + i < end ? p.dim_v : 0,
                            f.slide(window, x[i].value(dtype), conv.width, conv.is_linear));
    }
}

cudaError_t rapt_cuda_causal_conv(const rapt_problem &problem, workspace *scratch, const launch_site &site) {
    const rapt_recurrent &p = problem.recurrent;
    const recurrent_params a = params_of(p, scratch, site);
    const int strips = rapt_ceil_div(p.dim_v, CHANNELS), quad = QUAD * RAPT_HALF_BYTES;
    const int64_t tiles = rapt_tile_count(&p.tokens, p.batch, 1, TOKENS), least = rapt_max(p.batch, 1);
    const bool is_whole = p.dim_v % QUAD == 0 && rapt_is_aligned(&p.v, quad) && rapt_is_aligned(&p.out, quad);
    const auto run = !is_whole || p.v.dtype == RAPT_FLOAT32
                         ? launch<rapt_conv_kernel<RAPT_ABSENT>, recurrent_params, rapt_divisor, int>
                     : p.v.dtype == RAPT_FLOAT16
                         ? launch<rapt_conv_kernel<RAPT_FLOAT16>, recurrent_params, rapt_divisor, int>
                         : launch<rapt_conv_kernel<RAPT_BFLOAT16>, recurrent_params, rapt_divisor, int>;
    const cudaError_t error = launch_check(a, site);
    return error ? error
                 : run(site, (tiles > least ? tiles : least) * strips, THREADS, 0, a, rapt_divisor_of(strips),
                       strips);
}
