#include "cuda/attention/prefix.cuh"

#include "cuda/cache/pages.cuh"

constexpr int THREADS = 256, MOST = RAPT_MAX_PREFIX_BATCH;

struct candidate {
    int64_t page;
    rapt_range keys;
    int row, q_len;
};

struct listing {
    candidate candidates[MOST];
    unsigned pages[2 * MOST]; // a hash table of their lower words, plus 1

    // Whether another candidate may have that page.
    METHOD bool add_page(unsigned page) {
        unsigned held;
#pragma unroll 1
        for (unsigned at = page * 0x9e3779b1u >> 16;
             held = atomicCAS(&pages[at % (2 * MOST)], 0, page + 1), held && held != page + 1;)
            at++;
        return held;
    }
};

// By block b. False if no two sequences have the same page.
DEVICE bool list_candidates(const attention_params &a, int b, int batch, int probed, listing &list,
                            rapt_prefix_plan &plan) {
    const rapt_attention &p = a.p;
    candidate *candidates = list.candidates;
    bool has_twin = false;
    prefetch_table(p, b, (int)threadIdx.x);
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < batch; i += THREADS) {
        // Without cache_batch_idx, the page need not wait for the length.
        const bool is_direct = !p.row_of.width && p.capacity > RAPT_LEAST_PREFIX;
        int low = i, high = 0;
        load_words(low, high, table_entry(p.table, i, probed), is_direct ? p.table.width : 0);
        rapt_sequence s;
        rapt_fault unused;
        rapt_resolve(&p, i, &s, &unused);
        const rapt_range keys = rapt_shareable(&p, &s, a.short_len);
        candidates[i] = {!is_direct && keys.end ? rapt_page_of(&p, s.row, probed)
                                                : join_words(low, high, p.table.width),
                         keys, s.row, s.q_len};
        has_twin |= keys.end && list.add_page((unsigned)candidates[i].page);
        if (i == b)
            plan.queries[b] = {b, s.q_start, s.q_len, s.k_len};
    }
    return __syncthreads_or(has_twin); // all also wait for the candidates
}

// By a block: the first sequence with the same page in the probed column, and how far this one follows it.
DEVICE rapt_prefix_match match_sequence(const attention_params &a, int b, const candidate *candidates) {
    __shared__ int leader, end;
    const rapt_attention &p = a.p;
    if (threadIdx.x == 0)
        leader = b, end = RAPT_MAX_SIZE;
    __syncthreads(); // all wait for the minima's first values
    const candidate own = candidates[b];
    for (int i = (int)threadIdx.x; i < b && own.keys.end; i += THREADS)
        if (candidates[i].keys.end && candidates[i].page == own.page)
            atomicMin(&leader, i);
    __syncthreads(); // all wait for the leader
    if (leader == b)
        return {b, own.q_len, own.keys};
    const candidate other = candidates[leader];
    const rapt_range keys = {rapt_max(own.keys.begin, other.keys.begin),
                             rapt_min(own.keys.end, other.keys.end)};
    int differs = keys.end;
#pragma unroll 4
    for (int column = rapt_divide(keys.begin, a.page_size) + (int)threadIdx.x;
         column <= rapt_divide(keys.end - 1, a.page_size); column += THREADS)
        if (rapt_page_of(&p, own.row, column) != rapt_page_of(&p, other.row, column))
            differs = rapt_min(differs, rapt_match_end(&p, column));
    differs = __reduce_min_sync(FULL_WARP, differs);
    if (lane_id() == 0)
        atomicMin(&end, differs);
    __syncthreads(); // all wait for the first difference
    return {leader, own.q_len, {keys.begin, end - keys.begin >= RAPT_LEAST_PREFIX ? end : 0}};
}

struct grouping {
    int4 matches[MOST]; // leader, q_len, begin, end
    unsigned long long best[MOST];
    rapt_prefix_group groups[MOST / 2];
    short group_of[MOST];
    int count;
};

// By one block. A group's prefix ends where it saves the most reading, and those who leave it sooner are left
// out.
DEVICE void form_groups(const prefix_memory &memory, int batch, grouping &shared) {
    int4 *matches = shared.matches;
    unsigned long long *best = shared.best;
    rapt_prefix_group *groups = shared.groups;
    short *group_of = shared.group_of;
    int &count = shared.count;
    rapt_prefix_plan &plan = *memory.plan;
    const auto each = [&](int end, auto visit) {
        for (int i = (int)threadIdx.x; i < end; i += THREADS)
            visit(i);
        __syncthreads(); // each pass waits for the one before
    };
    const auto queries_of = [&](int i) { return __ldcg((const int4 *)&plan.queries[rapt_min(i, batch - 1)]); };
    const int4 first_queries = queries_of((int)threadIdx.x); // a round trip that the last pass is spared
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
#pragma unroll 8
        for (int j = 0; j < batch; j++)
            others += (j != i) & (matches[j].x == m.x) & (matches[j].w >= m.w);
        const unsigned steps = m.w ? (m.w - m.z) / RAPT_PREFIX_STEP : 0, saved = min(steps, 1u << 21) * others;
        if (saved)
            atomicMax(&best[m.x], (unsigned long long)saved << 32 | (unsigned)m.w);
    });
    each(batch, [&](int i) {
        int index = 0;
#pragma unroll 8
        for (int j = best[i] ? 0 : i; j < i; j++)
            index += best[j] != 0;
        if (best[i]) {
            group_of[i] = (short)index, groups[index] = {{0, (int)(unsigned)best[i]}, 0, 0, 0, 0, i};
            atomicMax(&count, index + 1);
        }
    });
    // From here on a sequence's leader is replaced by its group, or by -1.
    each(batch, [&](int i) {
        int4 &m = matches[i];
        m.x = group_of[m.x] >= 0 && m.w >= groups[group_of[m.x]].keys.end ? group_of[m.x] : -1;
        if (m.x >= 0) {
            rapt_prefix_group &g = groups[m.x];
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
        rapt_prefix_group &g = groups[i];
        g.members =
            g.keys.begin < g.keys.end ? rapt_min(g.members, (memory.tokens - g.first_token) / g.q_len) : 0;
        plan.group[i] = g, plan.groups = count;
    });
    each(batch, [&](int i) {
        const int index = matches[i].x;
        const int4 queries = i < THREADS ? first_queries : queries_of(i);
        int rank = 0;
#pragma unroll 8
        for (int j = index >= 0 ? 0 : i; j < i; j++)
            rank += matches[j].x == index;
        if (index >= 0 && rank < groups[index].members) {
            const rapt_prefix_group &g = groups[index];
            *(int4 *)&plan.members[g.first_member + rank] = queries;
            plan.of_sequence[i] = {g.keys, g.first_token + rank * g.q_len};
        }
    });
}

// A block for each sequence, and the last to finish forms the groups.
static __global__ void __launch_bounds__(THREADS)
    rapt_prefix_search_kernel(const __grid_constant__ attention_params a, prefix_memory memory, int probed) {
    __shared__ union {
        listing list;
        grouping groups;
    } shared;
    for (int i = (int)threadIdx.x; i < 2 * MOST; i += THREADS)
        shared.list.pages[i] = 0;
    __syncthreads(); // the table's writers wait for that
    pdl_wait_and_launch_dependents();
    if (!list_candidates(a, (int)blockIdx.x, (int)gridDim.x, probed, shared.list, *memory.plan)) {
        if (threadIdx.x == 0)
            memory.plan->of_sequence[blockIdx.x] = {}, memory.plan->groups = 0;
        return;
    }
    const rapt_prefix_match match = match_sequence(a, (int)blockIdx.x, shared.list.candidates);
    bool is_last = false;
    if (threadIdx.x == 0) {
        memory.plan->matches[blockIdx.x] = match;
        is_last = arrive_last(&a.scratch->counters.prefix, 1, (int)gridDim.x);
    }
    if (__syncthreads_or(is_last))
        form_groups(memory, (int)gridDim.x, shared.groups);
}

cudaError_t launch_prefix_search(const attention_params &given, const launch_site &site) {
    attention_params a = given;
    a.short_len = site.route.sharing_len;
    launch_site own = site;
    own.leaves_shared_memory = true;
    return launch<rapt_prefix_search_kernel>(own, rapt_min(a.p.batch, MOST), THREADS, 0, a,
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
    const rapt_prefix_member member = memory.plan->of_sequence[b];
    rapt_sequence s;
    rapt_fault unused;
    rapt_resolve(&p, b, &s, &unused);
    const int items = member.keys.end ? s.q_len * p.heads * octets : 0;
    if (!items && blockIdx.x) // one block keeps the stream's order
        return;
    pdl_wait_and_launch_dependents();
    for (int i = (int)blockIdx.x % sequence_blocks * THREADS + (int)threadIdx.x; i < items;
         i += sequence_blocks * THREADS) {
        const int row = rapt_divide(i, a.octets), index = i - row * octets, query = row / p.heads,
                  head = row - query * p.heads;
        const int token = member.first_token + query;
        merge_finished(a, {memory.target(p, token, head, false), memory.target(p, token, head, true)},
                       target_of(p, b, s.q_start + query, head), index);
    }
}

cudaError_t launch_prefix_merge(const attention_params &a, const launch_site &site) {
    const int batch = rapt_min(a.p.batch, MOST), blocks = rapt_ceil_div(2 * site.gpu.multiprocessors, batch);
    return launch<rapt_prefix_merge_kernel>(site, (int64_t)batch * blocks, THREADS, 0, a,
                                            prefix_memory_of(a, site.route), blocks);
}
