// Stores the convolution's last inputs once the kernels that read a source's have run, and completes the
// records of the chunked kernel's requests, whose states hold all their tokens. A block takes a head of a
// request, and a thread a channel.
#include "cuda/recurrent/conv.cuh"
#include "cuda/recurrent/delta.cuh"
#include "cuda/recurrent/recent.cuh"

static __global__ void __launch_bounds__(RAPT_TOKEN_PARTS *RAPT_MAX_STATE_SIZE)
    rapt_history_kernel(const __grid_constant__ recurrent_params a) {
    const rapt_recurrent &p = a.p;
    const rapt_record_layout &l = p.recent.layout;
    const int b = (int)blockIdx.x / p.heads, dtype = p.v.dtype, bytes = rapt_dtype_bytes(dtype),
              at = (int)threadIdx.x * bytes;
    const rapt_head head = {(int)blockIdx.x % p.heads, (int)blockIdx.x % p.heads / p.group};
    const rapt_part part = (rapt_part)rapt_min(at / l.key_bytes, RAPT_VALUE_PART);
    const int index = (at - part * l.key_bytes) / bytes;
    const bool exists = p.conv.width && index < rapt_part_size(&p, part);
    pdl_wait_and_launch_dependents();
    rapt_layer_request x;
    rapt_fault unused;
    float no_slope;
    const bool resolved = rapt_resolve_request(&p, b, &x.r, &unused);
    if (rapt_has_recent(&p) && x.r.length <= a.short_len)
        return;
    // At its barrier the header's writer also waits for its readers.
    if (!request_is_legal(a, x.r, head.of_values, read_layer_request(a, l, head.of_values, x) && resolved,
                          &no_slope))
        return;
    const bool writes = rapt_has_recent(&p)
                            ? at < l.input_bytes
                            : exists && (part == RAPT_VALUE_PART || head.of_values % p.group == 0);
    raw_element before[RAPT_MAX_AGES];
#pragma unroll
    for (int age = 0; age < RAPT_MAX_AGES; age++) {
        const rapt_strided from = rapt_history_of(&p, x.r.source, &x.past, head, part, age);
        before[age].load(from.data + index * from.step, dtype, 0, writes && exists && from.data);
    }
    __syncthreads(); // the ring's writers wait for its readers
    for_each_saved_slot(p, x.r, [&](int slot, int last) {
        char *record = rapt_record_at(&p, slot, head.of_values);
#pragma unroll 1
        for (int age = 0; writes && age < p.conv.width - 1; age++) {
            const int token = last - age;
            raw_element input = token == -1 ? before[0] : token == -2 ? before[1] : before[2];
            if (token >= 0)
                input.load(rapt_part_at(&p, &x.r, token, head, part), dtype, index, exists);
            char *to =
                rapt_has_recent(&p)
                    ? rapt_ring_input(&l, record, rapt_in_ring(&l, x.past.oldest + p.conv.width - 2 - age)) + at
                    : rapt_pooled_history(&p.conv, slot, rapt_first_channel(&p, head, part) + index, age).data;
            input.store(to, dtype);
        }
        const rapt_save folded = {};
        if (rapt_has_recent(&p) && threadIdx.x == 0)
            *(rapt_record_header *)record = rapt_header_of(&l, &x, &folded);
    });
}

cudaError_t launch_history(const recurrent_params &a, const launch_site &site) {
    const rapt_recurrent &p = a.p;
    const int channels = p.conv.width ? p.recent.layout.input_bytes / rapt_dtype_bytes(p.v.dtype) : 1;
    return launch<rapt_history_kernel>(site, (int64_t)p.batch * p.heads, rapt_round_up(channels, 32), 0, a);
}
