// Attention for sequences with few queries, where the time is that of reading K and V. docs/decode.md has the
// reasons.
//
// A team of blocks takes an equal run of the batch (plan/runs.h). Its members walk the same keys for
// neighbouring KV heads, so that together they read whole tokens. Every crew of math warps takes its own tiles
// through its own ring of copies, so the warps meet only at the ends of a piece.
#include "cuda/decode/layout.cuh"

#include "cuda/decode/bodies.cuh"
#include "cuda/decode/loader.cuh"
#include "cuda/decode/queries.cuh"
#include "cuda/decode/results.cuh"
#include "cuda/sweep.cuh"

constexpr int MAX_TEAM_LOG2 = 3, MIN_TEAMS = 4;
constexpr int MAX_PLAIN_DIM = 128;    // for larger heads, not even a plain body would be small enough
constexpr int UNIT_COST = 8;          // what a change of unit costs, in tiles
constexpr int NEW_ROWS_PER_PIECE = 2; // that the helper appends, until the last piece
constexpr int SEGMENT_KEYS = 400;     // roughly the least of a batch-invariant piece

template <typename F>
struct decode_block {
    const decode_params &d;
    control &c;
    char *q_tiles, *rings; // [2][Q_BYTES], and [crew][STAGES][STAGE_BYTES]
    const int warp;

    METHOD bool is_helper() const { return warp == math_warps(); }
    METHOD uint32_t q_tile(int piece) const { return shared_address(q_tiles) + piece % 2 * F::Q_BYTES; }

    METHOD rapt_decode_work *spare_works() const { return (rapt_decode_work *)rings; }

    METHOD uint32_t ring() const { return shared_address(rings) + warp / F::CREW * STAGES * F::STAGE_BYTES; }
    METHOD char *steps() const { return rings + math_warps() / F::CREW * STAGES * F::STAGE_BYTES; }

    // By the whole block.
    METHOD void plan(bool is_early) const {
        if (fits_window(d))
            watch_indices(d, c, warp, math_warps() + 1);
        if (d.fused_tokens)
            clear_new_slots(c);
        __syncthreads(); // all wait for the values
        if (fits_window(d))
            take_batch<F::KEYS>(d, c);
        plan_run<F::KEYS>(d, c, spare_works());
        if (d.fused_tokens)
            list_new_slots<F::KEYS>(d, c, spare_works(), is_early);
    }

    // All wait for the table of new slots, and the copies for those who used the rings to make it.
    METHOD void wait_for_new_slots() const {
        if (d.fused_tokens)
            sync_named(PIECE_BARRIER, (int)blockDim.x);
    }

    // Finds the first two steps. Returns whether this thread has seen that an early plan does not stand.
    METHOD bool start(key_loader<F> &loader, bool is_early) const {
        sighting seen[STAGES] = {};
        loader.begin(c.start, seen, is_early);
        wait_for_new_slots();
        if (!is_early)
            return false;
#pragma unroll 1
        for (int stage = 0; stage < STAGES; stage++)
            loader.prefetch(stage);
        take_turn();
        // Before the copies, or these loads would queue behind them.
        const cache_slot now[] = {seen[0].look_again(d.a), seen[1].look_again(d.a)};
        const listed_slot new_slot(d, c);
        return have_indices_changed(d, c, warp, math_warps()) | seen[0].is_outdated(d.a, now[0]) |
               seen[1].is_outdated(d.a, now[1]) | new_slot.is_outdated(d.a);
    }

    METHOD void take_keys(float (&o)[1][F::COLUMNS / 8][4], softmax_state &state, int count, int first_key,
                          uint32_t stage) const {
        const piece_brief &brief = c.briefs[count % 2];
        take_tile<F>(o, state, d.a.factor, q_tile(count), brief.q_scales, stage, warp, [&](auto &scores) {
            if (first_key < brief.common.begin || first_key + F::KEYS > brief.common.end)
                finish_scores(scores, d.a, c.works[brief.work].s, brief.rows.kv_head, brief.rows.first,
                              first_key);
        });
    }

    // The pieces of the sequences at hand. Each step uses up a stage and refills it, but the first two only
    // fill. Returns false if an early plan does not stand.
    METHOD bool do_math(bool is_early) const {
        key_loader<F> loader(d, c, steps(), warp);
        const bool is_outdated = start(loader, is_early);
        const int own_keys = warp / F::CREW * F::KEYS;
        float o[1][F::COLUMNS / 8][4];
        softmax_state state = new_softmax();
        clear(o[0]);
        unsigned bad_stages = 0;
        int count = -STAGES, key = 0, end_key = 0; // `key` is crew 0's
        const auto enter_piece = [&] {
            key = c.briefs[count % 2].first_key, end_key = c.briefs[count % 2].end_key;
            return key < end_key;
        };
#pragma unroll 1
        for (int stage = 0;; stage ^= 1) {
            if (count >= 0) {
                wait_for_copies<STAGES - 1>();
                sync_crew<F>(warp / F::CREW); // each lane waits for the others' copies
                if (key + own_keys < end_key)
                    take_keys(o, state, count, key + own_keys, ring() + stage * F::STAGE_BYTES);
                if (bad_stages >> stage & 1)
                    state.sum[0] = state.sum[1] = NAN;
                sync_crew<F>(warp / F::CREW); // the stage's next writers wait for its readers
                key += d.step_keys;
            }
            if (count >= 0 && key >= end_key) {
                finish_piece<F>(d, c, warp, c.briefs[count % 2].rows.count, c.endings[count % 2], o[0], state,
                                rings + stage * F::STAGE_BYTES,
                                (quad_result *)(steps() + math_warps() * F::STEP_BYTES));
                count++;
                if (!enter_piece())
                    return true;
                clear(o[0]);
                state = new_softmax();
            }
            bad_stages = (bad_stages & ~(1u << stage)) | (unsigned)!loader.load(ring(), stage) << stage;
            if (count >= 0)
                continue;
            if (++count == 0) {
                // All wait for the helper's first queries, and for each other's word on the plan.
                if (sync_named_or(START_BARRIER, (int)blockDim.x, is_outdated))
                    return false;
                if (!enter_piece())
                    return true;
            }
        }
    }

    METHOD bool brief_next(rapt_piece &piece, int count, bool is_early) const {
        piece_brief &brief = c.briefs[count % 2];
        const bool exists = next_piece(d, c, piece);
        const rapt_decode_work &w = c.works[exists ? piece.work : 0];
        const unit_rows rows = exists ? rows_of(d, w, piece.unit) : unit_rows{};
        if (lane_id() == 0)
            brief.first_key = brief.end_key = 0;
        if (lane_id() == 0 && exists) {
            brief.work = piece.work, brief.rows = rows;
            brief.first_key = w.keys.begin + piece.begin * F::KEYS;
            brief.end_key = rapt_min(w.keys.begin + piece.end * F::KEYS, w.keys.end);
            brief.common = common_keys(d.a, w.s, 0, w.s.q_len - 1);
        }
        if (is_early && exists)
            prefetch_queries(d, w.s, rows);
        if (is_early)
            take_turn();
        if (exists)
            make_queries<F>(d, w.s, rows, q_tile(count), brief.q_scales);
        return exists;
    }

    // While the math warps are on piece `count` - 1, the helper plans its ending, briefs the next, and appends
    // some rows. Returns false if an early plan does not stand.
    METHOD bool help(bool is_early) const {
        rapt_piece piece = c.start;
        int new_row = c.has_appended ? INT32_MAX : (int)blockIdx.x;
        wait_for_new_slots();
#pragma unroll 1
        for (int count = 0, exists = true; exists; count++) {
            if (count)
                plan_ending<F>(d, c, piece, c.endings[(count - 1) % 2]);
            exists = brief_next(piece, count, is_early && !count);
            if (!count && sync_named_or(START_BARRIER, (int)blockDim.x, false))
                return false;
            // With nothing more to brief, the helper need not wait for the last piece.
            if (count && !exists)
                arrive_named(PIECE_BARRIER, (int)blockDim.x);
            if (count || !exists)
                store_new_rows<F>(d, c, new_row, exists ? NEW_ROWS_PER_PIECE : INT32_MAX);
            if (count && exists)
                sync_named(PIECE_BARRIER,
                           (int)blockDim.x); // each side waits for the other to be done with a piece
        }
        piece.work += c.first_sequence;
        __syncwarp(); // lane 0 waits for the readers of what it writes
        if (lane_id() == 0 && !fits_window(d))
            c.next = piece, c.has_appended = true;
        return true;
    }

    // A small batch is planned while the kernel ahead still runs, from whatever its indices then hold. The plan
    // stands if every value that it used is the same afterwards. Until that is known, the block only reads.
    METHOD void run() const {
        if (threadIdx.x < 2)
            c.shared[threadIdx.x].pieces_done = c.shared[threadIdx.x].is_last = false;
        if (threadIdx.x == 0)
            c.has_appended = false;
        if (is_helper())
            prefetch_table(d);
        if (!d.speculates)
            take_turn();
        enum { EARLY, IN_TURN, NEXT_WINDOW };
#pragma unroll 1
        for (int pass = d.speculates ? EARLY : IN_TURN;;) {
            if (pass != NEXT_WINDOW)
                plan(pass == EARLY);
            if (!fits_window(d))
                take_window<F::KEYS>(d, c);
            if (!(is_helper() ? help(pass == EARLY) : do_math(pass == EARLY))) {
                wait_for_copies<0>();
                pass = IN_TURN;
                continue;
            }
            if (fits_window(d))
                break;
            wait_for_copies<0>();
            __syncthreads(); // all wait for the helper's word on the next window, and its writers for their
                             // readers
            if (c.next.origin + c.next.begin >= c.run.end || c.next.work >= d.a.p.batch)
                break;
            pass = NEXT_WINDOW;
        }
        if (is_helper())
            sweep(d.a, (int)(gridDim.x - 1 - blockIdx.x), (int)gridDim.x);
        else
            join_shared_units<F>(d, c);
    }
};

template <typename F>
static __global__ void __maxnreg__(F::REGISTERS)
    rapt_decode_kernel(const __grid_constant__ decode_params given) {
    extern __shared__ __align__(128) char memory[];
    const decode_params d = params_in<F>(given);
    char *q_tiles = memory + CONTROL_BYTES;
    decode_block<F>{d, *(control *)memory, q_tiles, q_tiles + 2 * F::Q_BYTES, warp_id()}.run();
}

template <typename F>
static cudaError_t launch_form(decode_params d, const launch_site &site) {
    constexpr int FIXED_BYTES = CONTROL_BYTES + 2 * F::Q_BYTES,
                  RING_BYTES = STAGES * F::STAGE_BYTES + F::CREW * F::STEP_BYTES;
    constexpr int RUNNING_BYTES = ROWS * F::DIM_V / 4 * sizeof(quad_result),
                  ROW_BYTES = F::ROW_QUADS * sizeof(float4);
    const rapt_attention &p = d.a.p;
    // Under batch invariance, nothing that shapes a sum may depend on the batch, or on the limit on
    // multiprocessors.
    const bool has_segments =
        p.batch_invariant && FIXED_BYTES + RUNNING_BYTES + RING_BYTES <= site.shared_bytes;
    const int other_bytes = FIXED_BYTES + (has_segments ? RUNNING_BYTES : 0);
    const int crews = rapt_min((site.shared_bytes - other_bytes) / RING_BYTES, F::MAX_CREWS);
    const int rows = (p.batch_invariant || F::LATENT ? PARTIAL_BYTES : DECODE_PARTIAL_BYTES) / ROW_BYTES;
    const int most_blocks =
        rapt_min(rapt_min(site.device->multiprocessors, MAX_BLOCKS), rows / RAPT_TEAM_AREA_ROWS);
    const int blocks = rapt_min(site.multiprocessors, most_blocks);

    d.team_log2 = MAX_TEAM_LOG2;
    while (d.team_log2 && (p.cache.kv_heads % (1 << d.team_log2) || blocks >> d.team_log2 < MIN_TEAMS))
        d.team_log2--;
    d.dealing.short_len = d.a.short_len;
    d.dealing.team_heads = p.cache.kv_heads >> d.team_log2;
    d.dealing.unit_cost = UNIT_COST;
    d.dealing.least_run = crews;
    d.dealing.area_rows = p.batch_invariant ? rows / most_blocks : RAPT_TEAM_AREA_ROWS;
    if (p.batch_invariant)
        d.dealing.segment_step =
            has_segments ? rapt_round_up(SEGMENT_KEYS / F::KEYS, crews) : RAPT_MAX_SIZE / 2;
    for (int i = 0; i < WATCHED; i++)
        d.watched[i] = watched_in(p, i);
    d.step_keys = crews * F::KEYS;
    d.fills_rows = p.cache.dim == F::DIM && (F::LATENT || p.cache.dim_v == F::DIM);
    d.speculates =
        site.device->early_launch && p.batch <= WINDOW && d.fused_tokens <= 32 * crews && !p.tree.width;
    return launch<rapt_decode_kernel<F>>(site, blocks >> d.team_log2 << d.team_log2, 32 * (crews * F::CREW + 1),
                                         other_bytes + crews * RING_BYTES, d);
}

template <typename T, int D>
struct decode_launcher {
    template <bool PLAIN>
    static cudaError_t run_body(const decode_params &d, const launch_site &site) {
        return d.a.p.cache.dtype == RAPT_FLOAT8_E4M3 ? launch_form<form<__half, D, true, PLAIN>>(d, site)
                                                     : launch_form<form<T, D, false, PLAIN>>(d, site);
    }

    static cudaError_t run(const attention_params &a, const launch_site &site) {
        const decode_params d = decode_params_of(a);
        return is_plain(d) ? run_body<D <= MAX_PLAIN_DIM>(d, site) : run_body<false>(d, site);
    }
};

cudaError_t launch_decode(const attention_params &a, const launch_site &site) {
    return specialise<decode_launcher, 64, 128, 192, 256, LATENT_DIM>(a.p.dtype, widest(a.p.cache), a, site);
}
