// Decode for a few requests, where the time is a chain of latencies. docs/decode.md has the reasons.
//
// A cluster takes one KV head of one sequence, so there is nothing to plan. Its math warps take the key tiles
// in turn, and its blocks join their results through shared memory.
#include "cuda/decode/layout.cuh"

#include "cuda/decode/append.cuh"
#include "cuda/decode/bodies.cuh"
#include "cuda/decode/queries.cuh"
#include "cuda/decode/results.cuh"
#include "cuda/decode/tiles.cuh"
#include "cuda/sweep.cuh"

constexpr int MAX_CLUSTER = 8, MAX_CLUSTER_DIM = 128, MAX_NEW_TOKENS = 4;
constexpr int SHORT_STEPS = 4; // of a call that lets the next one start early
constexpr int HELPERS = 2;     // the last warps: one makes the queries, and one the new rows

// Math warps. Only the steady ones go on after the first two steps: with more, a long call's clusters share
// memory unevenly, and the slowest ends later.
constexpr int MAX_CLUSTER_WARPS = 9, STEADY_WARPS = 8;

// One sequence may have all the keys. Its blocks must then be enough to keep memory busy, or have few keys
// each.
constexpr int BUSY_PERCENT = 45, FEW_KEYS = 256;

template <typename F>
struct cluster_control {
    uint64_t inbox_barrier;
    row_targets targets;
    float2 top_and_sum[MAX_CLUSTER_WARPS][ROWS];
    new_token new_tokens[MAX_NEW_TOKENS];
    uint4 new_rows[MAX_NEW_TOKENS][F::CHUNKS];
};

template <typename F>
constexpr int CLUSTER_CONTROL_BYTES = (sizeof(cluster_control<F>) + 127) / 128 * 128;

template <typename F>
struct cluster_block {
    static constexpr int KEYS = F::KEYS, QUADS = F::DIM_V / 4;

    const decode_params &d;
    cluster_control<F> &c;
    char *q_tile, *rings; // [Q_BYTES], and [warp][STAGES][STAGE_BYTES]
    const int warp, warps, sequence, kv_head;

    // Where the other blocks leave their results for this one's rows: [row][block][ROW_QUADS].
    METHOD float4 *inbox() const { return (float4 *)(rings + warps * STAGES * F::STAGE_BYTES); }

    METHOD int steady_warps() const { return rapt_min(warps, STEADY_WARPS); }

    // From the first visible key. Lanes without a row of their own mirror another's.
    METHOD int tile_start(int step) const {
        const int earlier = rapt_min(step, STAGES) * warps + rapt_max(step - STAGES, 0) * steady_warps();
        return (((earlier + warp) << d.team_log2) + member_of(d)) * KEYS;
    }
    METHOD int own_key(int step) const { return tile_start(step) + lane_id() % KEYS; }

    METHOD cache_slot guess_slot(int step) const {
        return find_slot(d.a, sequence, own_key(step),
                         d.speculates && warp < warps && own_key(step) < d.a.p.capacity);
    }

    METHOD unit_rows rows_in(const rapt_sequence &s) const {
        return {kv_head, 0, s.k_len ? s.q_len * d.a.p.group : 0};
    }

    // While the kernel ahead still runs. It only asks L2 for rows, and so is harmless if the indices then
    // change.
    METHOD void prefetch() const {
        const rapt_attention &p = d.a.p;
        int length = p.length, upper = 0;
        load_words(length, upper, p.lengths.data + sequence * p.lengths.row, rapt_min(p.lengths.width, 4));
        const cache_slot slots[STAGES] = {guess_slot(0), guess_slot(1)};
#pragma unroll
        for (int step = 0; step < STAGES; step++) {
            if (slots[step].offset < 0 || is_bad(d.a, slots[step]) || own_key(step) >= length ||
                length > p.mask.left || lane_id() >= KEYS)
                continue;
            prefetch_row(slot_address(p.cache.k, slots[step], kv_head), 2 * p.cache.dim);
            prefetch_row(slot_address(p.cache.v, slots[step], kv_head), 2 * p.cache.dim_v);
        }
    }

    // Lane l has the l-th new token, and its sequence.
    METHOD void make_new_rows(const rapt_sequence &s, int token) const {
        const rapt_attention &p = d.a.p;
        if (lane_id() < d.fused_tokens) {
            const int t = token - s.new_start;
            cache_slot slot = find_slot(d.a, s.row, s.new_position + t, t >= 0 && t < s.new_len);
            check_slot(d.a, s.index, slot);
            c.new_tokens[lane_id()] = {slot.offset < 0 ? NOWHERE : s.index, s.new_position + t,
                                       slot_number(d.a, slot)};
        }
        __syncwarp(); // all lanes wait for the tokens
#pragma unroll 1
        for (int i = 0; i < d.fused_tokens; i++) {
            const new_token t = c.new_tokens[i], other = c.new_tokens[rapt_min(lane_id(), d.fused_tokens - 1)];
            // Of two tokens for one slot the later wins.
            const bool is_rival = lane_id() < d.fused_tokens && other.sequence >= 0 && other.slot == t.slot;
            const bool wins = __ballot_sync(FULL_WARP, is_rival) >> i == 1;
            if (t.sequence >= 0)
                make_new_row<F>(p, c.new_tokens, i, kv_head, [&](bool is_value, int at, uint4 bits) {
                    c.new_rows[i][at + is_value * F::K_CHUNKS] = bits;
                    if (wins && t.sequence == sequence && member_of(d) == 0)
                        store_new_octet(d.a, t.slot, kv_head, is_value, at, bits);
                });
        }
    }

    // The cache may or may not hold the new rows yet, so a tile gets them from the helper.
    METHOD void put_new_rows(uint32_t stage, unsigned own_slot) const {
#pragma unroll 1
        for (int i = 0; i < d.fused_tokens; i++) {
            const new_token t = c.new_tokens[i];
#pragma unroll 1
            for (unsigned rows = __ballot_sync(FULL_WARP, t.sequence >= 0 && t.slot == own_slot); rows;
                 rows &= rows - 1)
                if (lane_id() < F::CHUNKS)
                    store_shared(stage + chunk_offset<KEYS>(__ffs((int)rows) - 1, lane_id()),
                                 c.new_rows[i][lane_id()]);
        }
        __syncwarp(); // the tile's readers wait for its writers
    }

    // Starts a tile's copies. Returns the number of this lane's slot, if it has one.
    METHOD unsigned load(uint32_t stage, cache_slot slot, bool &is_legal) const {
        const rapt_cache &cache = d.a.p.cache;
        is_legal &= check_slot(d.a, sequence, slot);
        const char *k = slot_address(cache.k, slot, kv_head), *v = slot_address(cache.v, slot, kv_head);
        if (__all_sync(FULL_WARP, slot.offset >= 0) && d.fills_rows)
            copy_rows<F, true>(cache, stage, 0, k, v);
        else
            copy_rows<F, false>(cache, stage, 0, k, v);
        return slot.offset >= 0 && lane_id() < KEYS ? slot_number(d.a, slot) : UINT32_MAX;
    }

    // Leaves the warp's result in its first stage. The copies run two steps ahead, and the page ids three.
    METHOD void do_math(const rapt_sequence &s, cache_slot next, cache_slot after_next) const {
        const rapt_range keys = rapt_visible(&d.a.p, &s, 0, s.q_len - 1);
        const int start = s.k_start + keys.begin, total = rows_in(s).count ? keys.end - keys.begin : 0;
        const int count = warp < steady_warps() ? total : rapt_min(total, STAGES * d.step_keys);
        const auto find = [&](int step) {
            return find_slot(d.a, s.row, start + own_key(step), own_key(step) < count);
        };
        if (!d.speculates || start)
            next = find(0), after_next = find(1);
        next.offset = own_key(0) < count ? next.offset : -1;
        after_next.offset = own_key(1) < count ? after_next.offset : -1;

        const rapt_range common = common_keys(d.a, s, 0, s.q_len - 1);
        const uint32_t ring = shared_address(rings) + warp * STAGES * F::STAGE_BYTES;
        float o[1][F::COLUMNS / 8][4];
        softmax_state state = new_softmax();
        clear(o[0]);
        unsigned older_slot = 0, newer_slot = 0;
        bool is_legal = true;
#pragma unroll 1
        for (int step = -STAGES;; step++) {
            const uint32_t stage = ring + (step & 1) * F::STAGE_BYTES;
            if (step == 0)
                sync_named(START_BARRIER, (int)blockDim.x); // the math warps wait for the helpers
            if (step >= 0) {
                if (tile_start(step) >= count)
                    break;
                wait_for_copies<STAGES - 1>();
                __syncwarp(); // each lane waits for the others' copies
                put_new_rows(stage, older_slot);
                const int first_key = keys.begin + tile_start(step);
                const auto finish = [&](auto &scores) {
                    if (first_key < common.begin || first_key + KEYS > common.end)
                        finish_scores(scores, d.a, s, kv_head, 0, first_key);
                };
                take_tile<F>(o, state, d.a.factor, shared_address(q_tile), nullptr, stage, warp, finish);
                __syncwarp(); // the stage's next writers wait for its readers
            }
            const cache_slot slot = next;
            next = step == -STAGES ? after_next : find(step + STAGES + 1);
            older_slot = newer_slot;
            if (tile_start(step + STAGES) < count)
                newer_slot = load(stage, slot, is_legal);
            commit_copies();
        }
        // The next call's clusters would be placed around this one's, and then share their paths to memory
        // unevenly. Only a short call gains more by its head start.
        if (total <= SHORT_STEPS * d.step_keys)
            let_next_kernel_start();
        if (!__all_sync(FULL_WARP, is_legal))
            state.sum[0] = state.sum[1] = NAN;
        stage_output<F>(c.top_and_sum, rings, warp, 0, rows_in(s).count, o[0], state);
    }

    METHOD void help(const rapt_sequence &s, int token) const {
        if (warp == warps) {
            make_queries<F>(d, s, rows_in(s), shared_address(q_tile), nullptr);
            find_targets<F>(d.a, s, rows_in(s), c.targets);
        } else {
            make_new_rows(s, token);
        }
        arrive_named(START_BARRIER, (int)blockDim.x);
    }

    // By the math warps. Block i joins the rows i, i + blocks, and so on. All the rows that the call allows
    // are sent, so that no value in a tensor decides how long a block waits.
    METHOD void join_cluster() const {
        const int blocks = 1 << d.team_log2, rows = d.a.p.max_q_len * d.a.p.group;
#pragma unroll 1
        for (int i = (int)threadIdx.x; i < rows * QUADS; i += 32 * warps) {
            const int r = i / QUADS, quad = i % QUADS;
            const quad_result x =
                join_crews<F, MAX_CLUSTER_WARPS>(c.top_and_sum, rings, warps, r, quad, d.a.factor);
            float4 *row = inbox() + ((r & -blocks) + member_of(d)) * F::ROW_QUADS;
            send_to_block(r & (blocks - 1), row + quad, x.o, &c.inbox_barrier);
            if (quad == 0)
                send_to_block(r & (blocks - 1), row + QUADS, {x.top, x.sum}, &c.inbox_barrier);
        }
        // All wait for every block's results for this one's rows.
        receive(&c.inbox_barrier,
                ((rows + blocks - 1 - member_of(d)) & -blocks) * F::ROW_QUADS * (int)sizeof(float4));
#pragma unroll 1
        for (int first = (int)threadIdx.x / QUADS * blocks; first + member_of(d) < c.targets.count;
             first += 32 * warps / QUADS * blocks) {
            const int quad = (int)threadIdx.x % QUADS;
            quad_result x = no_keys();
            quad_result parts[MAX_CLUSTER];
#pragma unroll
            for (int block = 0; block < MAX_CLUSTER; block++) {
                const float4 *row = inbox() + (first + block) * F::ROW_QUADS;
                parts[block] = block < blocks ? quad_result{row[quad], row[QUADS].x, row[QUADS].y} : no_keys();
            }
            join_all(x, parts, d.a.factor);
            write_quad<F>(d.a, c.targets, first + member_of(d), quad, x);
        }
    }

    METHOD void run() const {
        if (threadIdx.x == 0)
            init_barrier(&c.inbox_barrier, 1);
        arrive_in_cluster();
        if (warp < warps)
            prefetch();
        if (warp == warps && !d.a.p.queries.offsets.width) {
            rapt_sequence s = {};
            s.index = sequence;
            prefetch_queries(d, s, {kv_head, 0, d.a.p.queries.count * d.a.p.group});
        }
        wait_for_previous_kernel();
        // Most sequences' keys start at the head of their own row, so the first page ids need not wait for the
        // length.
        const cache_slot first = guess_slot(0), second = guess_slot(1);
        token_owner owner = {sequence, 0}; // but the last helper's lanes have the new tokens' sequences
        if (warp > warps && lane_id() < d.fused_tokens)
            owner = owner_of(d.a.p.appended, d.a.p.batch, lane_id());
        rapt_sequence s;
        rapt_fault unused;
        rapt_resolve(&d.a.p, owner.sequence, &s, &unused);
        if (warp < warps)
            do_math(s, first, second);
        else
            help(s, owner.token);
        wait_for_cluster(); // all wait for every block to have started, before writing to its memory
        if (warp < warps) {
            sync_named(MATH_BARRIER, 32 * warps); // all wait for every warp's result
            join_cluster();
        }
        if (warp_id() > warps) // not `warp`, or the compiler would put this code before the join's
            sweep(d.a, (int)blockIdx.x, (int)gridDim.x);
    }
};

template <typename F>
static __global__ void __maxnreg__(F::REGISTERS)
    rapt_cluster_kernel(const __grid_constant__ decode_params given) {
    extern __shared__ __align__(128) char memory[];
    const decode_params d = params_in<F>(given);
    char *q_tile = memory + CLUSTER_CONTROL_BYTES<F>;
    const int kv_heads = d.a.p.cache.kv_heads;
    cluster_block<F>{d,
                     *(cluster_control<F> *)memory,
                     q_tile,
                     q_tile + F::Q_BYTES,
                     warp_id(),
                     (int)blockDim.x / 32 - HELPERS,
                     team_of(d) / kv_heads,
                     team_of(d) % kv_heads}
        .run();
}

template <typename T, int D>
struct cluster_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        const decode_params d = decode_params_of(a);
        return is_plain(d) ? run_form<form<T, D, false, true>>(d, site)
                           : run_form<form<T, D, false, false>>(d, site);
    }

    template <typename F>
    static cudaError_t run_form(decode_params d, const launch_site &site) {
        const rapt_attention &p = d.a.p;
        const int inbox_bytes =
            rapt_round_up(p.max_q_len * p.group, site.cluster) * F::ROW_QUADS * (int)sizeof(float4);
        const int fixed_bytes = CLUSTER_CONTROL_BYTES<F> + F::Q_BYTES + inbox_bytes;
        const int warps =
            rapt_min((site.shared_bytes - fixed_bytes) / (STAGES * F::STAGE_BYTES), MAX_CLUSTER_WARPS);
        d.team_log2 = __builtin_ctz((unsigned)site.cluster);
        d.step_keys = site.cluster * warps * F::KEYS;
        d.fills_rows = p.cache.dim == D && p.cache.dim_v == D;
        d.speculates = !p.row_of.width && !p.key_offsets.width;
        return launch<rapt_cluster_kernel<F>>(site, p.batch * p.cache.kv_heads * site.cluster,
                                              32 * (warps + HELPERS),
                                              fixed_bytes + warps * STAGES * F::STAGE_BYTES, d);
    }
};

int cluster_size_for(const rapt_attention &p, int multiprocessors) {
    if (!p.batch || p.batch_invariant || p.tree.width || p.cache.dtype != p.dtype ||
        widest(p.cache) > MAX_CLUSTER_DIM || (int64_t)p.max_q_len * p.group > ROWS ||
        (p.append && total_tokens(p.appended, p.batch) > MAX_NEW_TOKENS))
        return 0;
    for (int size = MAX_CLUSTER; size > 1; size /= 2) {
        const int64_t blocks = (int64_t)size * p.cache.kv_heads; // of a sequence
        // Clusters do not pack tightly, and one that had to wait for another would double the time.
        if (2 * blocks * p.batch <= multiprocessors)
            return 100 * blocks >= BUSY_PERCENT * multiprocessors || p.capacity <= size * FEW_KEYS ? size : 0;
    }
    return 0;
}

cudaError_t launch_cluster(const attention_params &a, const launch_site &site) {
    return specialise<cluster_launcher, 64, MAX_CLUSTER_DIM>(a.p.dtype, widest(a.p.cache), a, site);
}
