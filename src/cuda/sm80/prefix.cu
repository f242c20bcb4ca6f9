#include "cuda/sm80/prefix.cuh"

#include "cuda/common/pages.cuh"

constexpr int THREADS = 256, MOST = RAPT_MAX_PREFIX_BATCH;

struct candidate {
    rapt_sequence s;
    rapt_range keys;
    int64_t page;
};

DEVICE candidate candidate_of(const attention_params &a, int b, int column) {
    const rapt_attention &p = a.p;
    candidate c = {};
    rapt_fault unused;
    if (p.table.width && !p.row_of.width && p.capacity > RAPT_LEAST_PREFIX)
        prefetch_row(table_entry(p.table, b, column), 1);
    rapt_resolve(&p, b, &c.s, &unused);
    c.keys = rapt_shareable(&p, &c.s, a.short_len);
    c.page = c.keys.end ? rapt_page_of(&p, c.s.row, column) : 0;
    return c;
}

// By a block: the first sequence with the same page in the probed column, and how far this one follows it.
DEVICE prefix_match match_sequence(const attention_params &a, int b, int batch, int probed) {
    __shared__ int leader, end;
    const rapt_attention &p = a.p;
    if (threadIdx.x == 0)
        leader = b, end = RAPT_MAX_SIZE;
    candidate other = candidate_of(a, (int)threadIdx.x % batch, probed);
    const candidate own = candidate_of(a, b, probed);
    __syncthreads(); // all wait for the minima's first values
    for (int i = (int)threadIdx.x; i < b && own.keys.end; i += THREADS) {
        other = i < THREADS ? other : candidate_of(a, i, probed);
        if (other.keys.end && other.page == own.page)
            atomicMin(&leader, i);
    }
    __syncthreads(); // all wait for the leader
    if (leader == b)
        return {b, own.s.q_len, own.keys};
    other = candidate_of(a, leader, probed);
    const rapt_range keys = {rapt_max(own.keys.begin, other.keys.begin),
                             rapt_min(own.keys.end, other.keys.end)};
    int differs = keys.end;
#pragma unroll 4
    for (int column = rapt_divide(keys.begin, a.page_size) + (int)threadIdx.x;
         column <= rapt_divide(keys.end - 1, a.page_size); column += THREADS)
        if (rapt_page_of(&p, own.s.row, column) != rapt_page_of(&p, other.s.row, column))
            differs = rapt_min(differs, rapt_match_end(&p, column));
    atomicMin(&end, differs);
    __syncthreads(); // all wait for the first difference
    return {leader, own.s.q_len, {keys.begin, end - keys.begin >= RAPT_LEAST_PREFIX ? end : 0}};
}

// By one block. A group's prefix ends where it saves the most reading, and those who leave it sooner are left
// out.
DEVICE void form_groups(const prefix_memory &memory, int batch) {
    __shared__ int4 matches[MOST]; // leader, q_len, begin, end
    __shared__ unsigned long long best[MOST];
    __shared__ prefix_group groups[MOST / 2];
    __shared__ short group_of[MOST];
    __shared__ int count;
    prefix_plan &plan = *memory.plan;
    const auto each = [&](int end, auto visit) {
        for (int i = (int)threadIdx.x; i < end; i += THREADS)
            visit(i);
        __syncthreads(); // each pass waits for the one before
    };
    bool any = false;
    each(batch, [&](int i) {
        matches[i] = __ldcg((const int4 *)&plan.matches[i]);
        best[i] = 0, group_of[i] = -1, plan.of_sequence[i] = {};
        any |= matches[i].x != i;
    });
    if (threadIdx.x == 0)
        plan.groups = count = 0;
    if (!__syncthreads_or(any))
        return;
    each(batch, [&](int i) {
        const int4 m = matches[i];
        unsigned others = 0;
        for (int j = 0; j < batch; j++)
            others += j != i && matches[j].x == m.x && matches[j].w >= m.w;
        const unsigned steps = m.w ? (m.w - m.z) / RAPT_PREFIX_STEP : 0, saved = min(steps, 1u << 21) * others;
        if (saved)
            atomicMax(&best[m.x], (unsigned long long)saved << 32 | (unsigned)m.w);
    });
    each(batch, [&](int i) {
        int index = 0;
        for (int j = 0; best[i] && j < i; j++)
            index += best[j] != 0;
        if (best[i]) {
            group_of[i] = (short)index, groups[index] = {{0, (int)(unsigned)best[i]}};
            atomicMax(&count, index + 1);
        }
    });
    // From here on a sequence's leader is replaced by its group, or by -1.
    each(batch, [&](int i) {
        int4 &m = matches[i];
        m.x = group_of[m.x] >= 0 && m.w >= groups[group_of[m.x]].keys.end ? group_of[m.x] : -1;
        if (m.x >= 0) {
            prefix_group &g = groups[m.x];
            atomicMax(&g.keys.begin, m.z), atomicMax(&g.q_len, m.y), atomicAdd(&g.members, 1);
        }
    });
    each(count, [&](int i) {
        int64_t tokens = 0;
        for (int j = 0; j < i; j++)
            groups[i].first_member += groups[j].members, tokens += (int64_t)groups[j].members * groups[j].q_len;
        groups[i].first_token = (int)(tokens < memory.tokens ? tokens : memory.tokens);
    });
    each(count, [&](int i) {
        prefix_group &g = groups[i];
        g.members =
            g.keys.begin < g.keys.end ? rapt_min(g.members, (memory.tokens - g.first_token) / g.q_len) : 0;
        plan.group[i] = g, plan.groups = count;
    });
    each(batch, [&](int i) {
        const int index = matches[i].x;
        int rank = 0;
        for (int j = 0; index >= 0 && j < i; j++)
            rank += matches[j].x == index;
        if (index >= 0 && rank < groups[index].members) {
            const prefix_group &g = groups[index];
            plan.members[g.first_member + rank] = i;
            plan.of_sequence[i] = {g.keys, g.first_token + rank * g.q_len};
        }
    });
}

// A block for each sequence, and the last to finish forms the groups.
static __global__ void __launch_bounds__(THREADS)
    rapt_prefix_search_kernel(const __grid_constant__ attention_params a, prefix_memory memory, int probed) {
    pdl_wait_and_launch_dependents();
    const prefix_match match = match_sequence(a, (int)blockIdx.x, (int)gridDim.x, probed);
    bool is_last = false;
    if (threadIdx.x == 0) {
        memory.plan->matches[blockIdx.x] = match;
        is_last = arrive_last(&a.scratch->counters.prefix, 1, (int)gridDim.x);
    }
    if (__syncthreads_or(is_last))
        form_groups(memory, (int)gridDim.x);
}

cudaError_t launch_prefix_search(const attention_params &a, const launch_site &site) {
    return launch<rapt_prefix_search_kernel>(site, rapt_min(a.p.batch, MOST), THREADS, 0, a,
                                             prefix_memory_of(a, site.route),
                                             a.p.cache.page_size ? rapt_probed_column(&a.p) : 0);
}

// The plan is several kernels old, so it is read before the wait.
static __global__ void __launch_bounds__(THREADS)
    rapt_prefix_merge_kernel(const __grid_constant__ attention_params a, prefix_memory memory,
                             int sequence_blocks) {
    const rapt_attention &p = a.p;
    const int b = (int)blockIdx.x / sequence_blocks, octets = p.cache.dim_v / 8;
    see_finished_kernels();
    const prefix_member member = memory.plan->of_sequence[b];
    rapt_sequence s;
    rapt_fault unused;
    rapt_resolve(&p, b, &s, &unused);
    const int items = member.keys.end ? s.q_len * p.heads * octets : 0;
    pdl_wait_and_launch_dependents();
    for (int i = (int)blockIdx.x % sequence_blocks * THREADS + (int)threadIdx.x; i < items;
         i += sequence_blocks * THREADS) {
        const int index = i % octets, head = i / octets % p.heads, query = i / octets / p.heads;
        const partial x = combine<2>(0, 1, 2, RAPT_LOG2_E, [&](int is_own) {
            const row_target from = memory.target(p, member.first_token + query, head, is_own);
            return partial{widen_octet(__ldcg((const uint4 *)from.out + index), p.out.dtype == RAPT_BFLOAT16),
                           __ldcg(from.lse), 1};
        });
        write_octet(a, target_of(p, b, s.q_start + query, head), index, x, RAPT_LOG2_E);
    }
}

cudaError_t launch_prefix_merge(const attention_params &a, const launch_site &site) {
    const int batch = rapt_min(a.p.batch, MOST), blocks = rapt_ceil_div(2 * site.gpu.multiprocessors, batch);
    return launch<rapt_prefix_merge_kernel>(site, (int64_t)batch * blocks, THREADS, 0, a,
                                            prefix_memory_of(a, site.route), blocks);
}
