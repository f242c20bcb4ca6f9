// The kernels that write into the cache: the append before attention, and the write by slot number.
#include "cuda/cache/append.cuh"

constexpr int THREADS = 32 * RAPT_APPEND_WARPS, RESIDENT = 5;

// The keys, the values, and the queries that are changed. Those go to the same rows of `out`.
struct moves {
    enum { KEYS, VALUES, QUERIES, KINDS };
    rapt_rows_move of[KINDS];

    // The warp's kind, or KINDS; and its number among those of that kind.
    METHOD int kind_of(int &warp) const {
        int kind = 0;
#pragma unroll
        for (int i = 0; i < KINDS; i++)
            if (kind == i && warp >= of[i].grid.warps)
                warp -= of[i].grid.warps, kind++;
        return kind;
    }

    bool has_scales() const { return of[KEYS].to.scales.width || of[VALUES].to.scales.width; }
    int64_t blocks() const {
        return ((int64_t)of[KEYS].grid.warps + of[VALUES].grid.warps + of[QUERIES].grid.warps +
                RAPT_APPEND_WARPS - 1) /
               RAPT_APPEND_WARPS;
    }
};

// `p` says how the keys change, unless it is null.
static moves moves_to(const rapt_cache &c, const rapt_view &k, const rapt_view &v, int64_t tokens,
                      const rapt_attention *p, const rapt_gpu &gpu) {
    return {{rapt_rows_move_of(&k, &c.k, tokens, c.kv_heads, c.dim, p, p ? &p->k_norm : nullptr, &gpu),
             rapt_rows_move_of(&v, &c.v, tokens, c.kv_heads, c.latent ? 0 : c.dim_v, nullptr, nullptr, &gpu)}};
}

// Otherwise the blocks of the attention behind it would crowd onto the other multiprocessors.
static launch_site leaving_shared_memory(launch_site site) {
    site.leaves_shared_memory = true;
    return site;
}

template <bool SCALES>
static __global__ void __launch_bounds__(THREADS, RESIDENT - SCALES)
    rapt_append_kernel(const __grid_constant__ attention_params a, const __grid_constant__ moves all) {
    const rapt_attention &p = a.p;
    int warp = (int)blockIdx.x * RAPT_APPEND_WARPS + warp_id();
    const int kind = all.kind_of(warp);
    const bool is_query = kind == moves::QUERIES;
    pdl_wait_and_launch_dependents();
    if (kind == moves::KINDS)
        return;
    const rapt_thread_rows at = rapt_rows_of_thread(&all.of[kind].grid, warp, lane_id());
    const rapt_token_owner owner = rapt_find_owner(is_query ? &p.queries : &p.appended, p.batch, at.token);
    const auto locate = [&](token_move &t) {
        rapt_sequence s;
        rapt_fault fault; // attention reports the sequence's
        rapt_resolve(&p, owner.sequence, &s, &fault);
        const int i = owner.token - (is_query ? s.q_start : s.new_start);
        if (__any_sync(FULL_WARP, i < 0 || i >= (!is_query ? s.new_len : s.k_len ? s.q_len : 0)))
            return false;
        t.slot = is_query ? cache_slot{s.index, 0, owner.token} : find_slot(a, s.row, s.new_position + i, true);
        t.position =
            is_query ? rapt_query_rope_position(&p, &s, i, &fault) : rapt_key_rope_position(&p, &s, i, &fault);
        if (kind == moves::KEYS && t.position < 0)
            report(a.faults, fault);
        return true;
    };
    row_mover<SCALES, true>{all.of[kind], at, {owner.sequence, owner.token, owner.sequence}}.run(
        locate, [&](token_move &t) {
            return __all_sync(FULL_WARP, is_query || check_slot(a, owner.sequence, t.slot));
        });
}

cudaError_t launch_append(const attention_params &a, bool changes_queries, const launch_site &site) {
    const rapt_attention &p = a.p;
    moves all = moves_to(p.cache, p.new_k, p.new_v, rapt_total_tokens(&p.appended, p.batch), &p, site.gpu);
    rapt_view out = p.out;
    out.dtype = p.q.dtype;
    const rapt_kv to = rapt_kv_of(out);
    all.of[moves::QUERIES] =
        rapt_rows_move_of(&p.q, &to, changes_queries * rapt_total_tokens(&p.queries, p.batch), p.heads,
                          p.cache.dim, &p, &p.q_norm, &site.gpu);
    const launch_site own = leaving_shared_memory(site);
    return !all.blocks()      ? cudaSuccess
           : all.has_scales() ? launch<rapt_append_kernel<true>>(own, all.blocks(), THREADS, 0, a, all)
                              : launch<rapt_append_kernel<false>>(own, all.blocks(), THREADS, 0, a, all);
}

template <bool SCALES>
static __global__ void __launch_bounds__(THREADS, RESIDENT + 1)
    rapt_write_kernel(const __grid_constant__ rapt_writing p, const __grid_constant__ moves all,
                      fault_sink faults) {
    int warp = (int)blockIdx.x * RAPT_APPEND_WARPS + warp_id();
    const int kind = all.kind_of(warp);
    pdl_wait_and_launch_dependents();
    if (kind >= moves::QUERIES)
        return;
    const rapt_rows_move &m = all.of[kind];
    const rapt_thread_rows at = rapt_rows_of_thread(&m.grid, warp, lane_id());
    const auto locate = [&](token_move &t) {
        const int64_t slot = rapt_index(&p.slots, at.token, 0), size = p.cache.page_size;
        rapt_fault fault = {0, at.token};
        if (!rapt_slot_exists(&p.cache, slot, &fault))
            report(faults, fault);
        if (__any_sync(FULL_WARP, fault.kind || slot < 0))
            return false;
        t.slot = {(int)(slot / size), 0, (int)(slot % size)};
        return true;
    };
    row_mover<SCALES, false>{m, at, {0, at.token, at.token}}.run(locate, [](token_move &) { return true; });
}

cudaError_t rapt_cuda_write_cache(const rapt_problem &problem, workspace *, const launch_site &site) {
    const rapt_writing &p = problem.writing;
    const moves all = moves_to(p.cache, p.k, p.v, p.tokens, nullptr, site.gpu);
    const launch_site own = leaving_shared_memory(site);
    const fault_sink &faults = site.device->faults;
    return !all.blocks()      ? cudaSuccess
           : all.has_scales() ? launch<rapt_write_kernel<true>>(own, all.blocks(), THREADS, 0, p, all, faults)
                              : launch<rapt_write_kernel<false>>(own, all.blocks(), THREADS, 0, p, all, faults);
}
