// settle_states. A block takes a head of a slot, whose sizes it learns from the slot.
#include "cuda/recurrent/columns.cuh"
#include "cuda/recurrent/recent.cuh"

constexpr int WARPS = 8;

static __global__ void __launch_bounds__(32 * WARPS)
    rapt_settle_kernel(const __grid_constant__ recurrent_params a) {
    __shared__ rapt_record_layout l;
    __shared__ rapt_layer_request x;
    const rapt_recurrent &p = a.p;
    const int head = (int)blockIdx.x % p.heads;
    pdl_wait_and_launch_dependents();
    rapt_layer_request own;
    rapt_fault fault = {};
    float no_slope;
    bool is_sound = rapt_resolve_request(&p, (int)blockIdx.x / p.heads, &own.r, &fault);
    if (warp_id() == 0 && is_sound) {
        rapt_record_layout layout;
        is_sound = rapt_read_layout(&p, &own.r, &layout, &fault);
        if (!is_sound)
            report(a.faults, fault);
        is_sound = is_sound && read_layer_request(a, layout, head, own);
        if (threadIdx.x == 0)
            l = layout, x = own;
    }
    if (!request_is_legal(a, own.r, head, is_sound, &no_slope) || !x.past.has_record) // all also wait for those
        return;
    const int slot = x.r.source, dtype = l.sizes.dtype, bytes = rapt_dtype_bytes(dtype),
              ages = l.sizes.conv_width - 1;
    char *record = rapt_record_at(&p, slot, head);
#pragma unroll 1
    for (int column = 16 * warp_id(); x.past.count && column < p.dim_v; column += 16 * WARPS) {
        float s[RAPT_MAX_STATE_SIZE / 8][4] = {};
        const int state = p.pool.state.dtype;
        for_each_element<false>(p, slot, head, column, s,
                                [&](const char *from, float &to) { to = rapt_load(from, state, 0); });
        add_recorded_rows(s, l, dtype, record, x.past.rows, column);
        for_each_element<false>(p, slot, head, column, s,
                                [&](char *to, float from) { rapt_store(to, state, 0, from); });
    }
#pragma unroll 1
    for (int at = (int)threadIdx.x * bytes; at < l.input_bytes; at += 32 * WARPS * bytes) {
        const rapt_part part = (rapt_part)rapt_min(at / l.key_bytes, RAPT_VALUE_PART);
        const int index = (at - part * l.key_bytes) / bytes;
        const bool is_pooled = p.conv.width && index < rapt_part_size(&p, part) &&
                               (part == RAPT_VALUE_PART || head % (l.sizes.heads / l.sizes.key_heads) == 0);
        raw_element history[RAPT_MAX_AGES];
#pragma unroll
        for (int age = 0; age < RAPT_MAX_AGES; age++)
            history[age].load(rapt_recorded_history(&l, record, &x.past, age) + at, dtype, 0, age < ages);
#pragma unroll
        for (int age = 0; age < RAPT_MAX_AGES && age < ages; age++) {
            history[age].store(
                rapt_ring_input(&l, record, rapt_in_ring(&l, x.past.oldest + ages - 1 - age)) + at, dtype);
            if (is_pooled)
                history[age].store(
                    rapt_pooled_history(&p.conv, slot, rapt_recorded_channel(&l.sizes, head, part) + index, age)
                        .data,
                    dtype);
        }
    }
    const rapt_save folded = {};
    if (threadIdx.x == 0)
        *(rapt_record_header *)record = rapt_header_of(&l, &x, &folded);
}

cudaError_t rapt_cuda_settle_states(const rapt_problem &problem, workspace *scratch, const launch_site &site) {
    const recurrent_params a = params_of(problem.recurrent, scratch, site);
    const int64_t blocks = (int64_t)a.p.batch * a.p.heads;
    const cudaError_t error = launch_check(a, site);
    return error || !blocks ? error : launch<rapt_settle_kernel>(site, blocks, 32 * WARPS, 0, a);
}
