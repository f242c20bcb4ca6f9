// Attention for sequences with few queries, where the time is that of reading K and V. docs/decode.md has the
// reasons.
//
// A team of blocks takes an equal run of the batch (plan/runs.h). Its members walk the same keys for
// neighbouring KV heads, so that together they read whole tokens. Every crew of math warps takes its own tiles
// through its own ring of copies, so the warps meet only at the ends of a piece.
#include "cuda/decode/layout.cuh"

#include "cuda/decode/fp8.cuh"
#include "cuda/decode/loader.cuh"
#include "cuda/decode/queries.cuh"
#include "cuda/decode/results.cuh"
#include "cuda/sweep.cuh"

#include <stdlib.h>

constexpr int MAX_TEAM_LOG2 = 3, MIN_TEAMS = 4;
constexpr int UNIT_COST = 4;                       // what a change of unit costs, in tiles
constexpr int NEW_ROWS_PER_PIECE = 2;              // that the helper appends, until the last piece
constexpr int SEGMENT_KEYS = 400;                  // roughly the least of a batch-invariant piece
constexpr int FEW_UNITS = 32, FEW_UNITS_WARPS = 5; // then the next call's blocks have room beside this one's

template <typename F>
struct decode_block {
    const decode_params &d;
    control &c;
    char *q_tiles, *rings; // [2][Q_BYTES], and [crew][STAGES][STAGE_BYTES]
    const int warp;

    METHOD bool is_helper() const { return warp == math_warps(); }
    METHOD uint32_t q_tile(int piece) const { return shared_address(q_tiles) + piece % 2 * F::Q_BYTES; }

    METHOD rapt_decode_work *spare_works() const { return (rapt_decode_work *)rings; }

    METHOD void prefetch() const {
        rapt_piece piece = c.start;
        if (is_helper()) {
            if (next_piece(d, c, piece))
                prefetch_queries(d, c.works[piece.work].s, rows_of(d, c.works[piece.work], piece.unit));
            return;
        }
        key_loader<F> loader(d, c, warp, piece);
#pragma unroll 1
        for (int i = 0; i < (d.knob >> 4 & 15) && loader.advance(); i++)
            loader.prefetch();
    }

    // While the kernel ahead still runs, a small batch is planned from whatever the indices then hold, and its
    // first rows are asked of L2. The plan stands only if the lengths are the same afterwards.
    METHOD void plan() const {
#pragma unroll 1
        for (bool is_early = d.speculates;; is_early = false) {
            if (!is_early)
                take_turn();
            if (!fits_window(d) || take_batch<F::KEYS>(d, c) || is_early || !d.speculates)
                plan_run<F::KEYS>(d, c, spare_works());
            if (!is_early)
                return;
            prefetch();
            __syncthreads(); // the window's next writers wait for its readers
        }
    }

    METHOD void take_tile(float (&o)[1][F::COLUMNS / 8][4], softmax_state &state, const rapt_piece &piece,
                          int count, int first_key, bool is_masked, uint32_t stage) const {
        using T = typename F::operand;
        const tile_cursor<ROWS> queries(q_tile(count), lane_id() % 16, lane_id() / 16);
        float s[1][F::KEYS / 8][4];
        clear(s[0]);
        if constexpr (F::IS_FP8) {
            add_fp8_scores<F>(s[0], queries, stage);
            scale_rows(s[0], 0, c.q_scales[count % 2][lane_row(0)]);
            scale_rows(s[0], 1, c.q_scales[count % 2][lane_row(1)]);
        } else {
#pragma unroll
            for (int i = 0; i < F::DIM / 16; i++) {
                uint32_t q[1][4];
                load_matrices(q[0], queries.at(0, 2 * i));
                add_scores<T>(s, q, stage, i);
            }
        }
        if (is_masked) {
            const unit_rows rows = rows_of(d, c.works[piece.work], piece.unit);
            finish_scores(s[0], d.a, c.works[piece.work].s, rows.kv_head, rows.first, first_key);
        }
        softmax_step<true>(s[0], o[0], state, d.a.factor);
        constexpr int PANEL_BYTES = F::KEYS * PANEL_ROW_BYTES;
        const uint32_t columns =
            stage + warp % F::CREW * (F::COLUMNS * F::ELEMENT_BYTES / PANEL_ROW_BYTES * PANEL_BYTES);
        if constexpr (F::IS_FP8)
            add_fp8_values<F>(o[0], s[0], columns);
        else
            add_values<T>(o, s, columns + F::FIRST_V_CHUNK / 8 * PANEL_BYTES);
    }

    // The pieces of the sequences at hand.
    METHOD void do_math(rapt_piece &piece, key_loader<F> &loader) const {
        const int crew = warp / F::CREW, crews = math_warps() / F::CREW;
        const uint32_t ring = shared_address(rings) + crew * STAGES * F::STAGE_BYTES;
        bool is_legal = true, is_first = true;
#pragma unroll 1
        for (int count = 0, stage = 0; next_piece(d, c, piece); count++) {
            const rapt_decode_work &w = c.works[piece.work];
            const rapt_range common = common_keys(d.a, w.s, 0, w.s.q_len - 1);
            float o[1][F::COLUMNS / 8][4];
            clear(o[0]);
            softmax_state state;
            bool is_poisoned = false;
#pragma unroll 1
            for (int tile = piece.begin + crew; tile - crew < piece.end; tile += crews, stage ^= 1) {
                // The first step fills both stages, and then waits for the helper's first queries.
#pragma unroll 1
                for (int ahead = !is_first; ahead < STAGES; ahead++) {
                    is_poisoned |= !is_legal;
                    is_legal = loader.load(ring + (stage ^ ahead) * F::STAGE_BYTES);
                }
                if (is_first)
                    sync_named(PIECE_BARRIER, (int)blockDim.x);
                is_first = false;
                wait_for_copies<STAGES - 1>();
                sync_crew<F>(crew); // each lane waits for the others' copies
                const int key = w.keys.begin + tile * F::KEYS;
                if (tile < piece.end)
                    take_tile(o, state, piece, count, key, key < common.begin || key + F::KEYS > common.end,
                              ring + stage * F::STAGE_BYTES);
                sync_crew<F>(crew); // the stage's next writers wait for its readers
            }
            if (is_poisoned)
                state.sum[0] = state.sum[1] = NAN;
            finish_piece<F>(d, c, piece, o[0], state, rings + (stage ^ 1) * F::STAGE_BYTES,
                            (quad_result *)(rings + crews * STAGES * F::STAGE_BYTES));
        }
    }

    // Between its tiles of queries the helper does what no piece does. `new_row` is the next that it appends.
    METHOD void help(rapt_piece &piece, int &new_row, bool sweeps) const {
#pragma unroll 1
        for (int count = 0, exists = true; exists; count++) {
            exists = next_piece(d, c, piece);
            if (exists)
                make_queries<F>(d, c.works[piece.work].s, rows_of(d, c.works[piece.work], piece.unit),
                                q_tile(count), c.q_scales[count % 2]);
            if (count || !exists)
                store_new_rows<F>(d, c, new_row, exists ? NEW_ROWS_PER_PIECE : INT32_MAX);
            if (sweeps && (count || !exists)) {
                sweep(d.a, (int)blockIdx.x, (int)gridDim.x);
                sweeps = false;
            }
            if (count ||
                exists) // the math warps wait for the queries, and the helper for the end of their piece
                sync_named(PIECE_BARRIER, (int)blockDim.x);
        }
    }

    METHOD void run() const {
        if (threadIdx.x < 2)
            c.shared[threadIdx.x] = {};
        if (d.fused_tokens)
            clear_new_slots(c);
        plan();
        rapt_piece piece = c.start;
        int first = fits_window(d) ? 0 : piece.work, new_row = (int)blockIdx.x;
        piece.work -= first;
#pragma unroll 1
        for (bool is_first_window = true;; is_first_window = false, first += WINDOW, piece.work = 0) {
            if (!fits_window(d))
                take_window<F::KEYS>(d, c, first);
            key_loader<F> loader(d, c, warp, piece);
            if (!is_helper())
                loader.advance();
            if (d.fused_tokens && is_first_window) {
                list_new_slots<F::KEYS>(d, c, spare_works());
                __syncthreads(); // all wait for the table
            }
            if (is_helper())
                help(piece, new_row, is_first_window);
            else
                do_math(piece, loader);
            if (piece.origin + piece.begin >= c.run.end || first + WINDOW >= d.a.p.batch)
                break;
            __syncthreads(); // the window's next writers wait for its readers
        }
        join_shared_units<F>(d, c);
    }
};

// With 168 registers, two blocks of six warps fit a multiprocessor.
template <typename F>
static __global__ void __maxnreg__(F::DIM <= 128 ? 168 : 255)
    rapt_decode_kernel(const __grid_constant__ decode_params d) {
    extern __shared__ __align__(128) char memory[];
    char *q_tiles = memory + CONTROL_BYTES;
    decode_block<F>{d, *(control *)memory, q_tiles, q_tiles + 2 * F::Q_BYTES, warp_id()}.run();
}

static int knob(const char *name, int otherwise) {
    const char *value = getenv(name);
    return value && *value ? atoi(value) : otherwise;
}

template <typename F>
static cudaError_t launch_form(const attention_params &a, const launch_site &site) {
    constexpr int FIXED_BYTES = CONTROL_BYTES + 2 * F::Q_BYTES, RING_BYTES = STAGES * F::STAGE_BYTES;
    constexpr int RUNNING_BYTES = ROWS * F::DIM_V / 4 * sizeof(quad_result),
                  ROW_BYTES = F::ROW_QUADS * sizeof(float4);
    const rapt_attention &p = a.p;
    // Under batch invariance, nothing that shapes a sum may depend on the batch, or on the limit on
    // multiprocessors.
    const bool has_segments =
        p.batch_invariant && FIXED_BYTES + RUNNING_BYTES + RING_BYTES <= site.shared_bytes;
    const int other_bytes = FIXED_BYTES + (has_segments ? RUNNING_BYTES : 0);
    const bool has_few_units =
        !p.batch_invariant && F::DIM <= 128 && (int64_t)p.batch * p.cache.kv_heads <= knob("K_FEW", FEW_UNITS);
    const int crews =
        rapt_min((site.shared_bytes - other_bytes) / RING_BYTES,
                 (has_few_units ? knob("K_FW", FEW_UNITS_WARPS) : knob("K_W", MAX_WARPS - 1)) / F::CREW);
    const int rows = (p.batch_invariant || F::LATENT ? PARTIAL_BYTES : DECODE_PARTIAL_BYTES) / ROW_BYTES;
    const int most_blocks = rapt_min(rapt_min(site.device->multiprocessors, MAX_BLOCKS), rows / (2 * ROWS));
    const int blocks = rapt_min(site.multiprocessors, most_blocks);

    decode_params d = {};
    d.a = a;
    d.team_log2 = knob("K_TEAM", MAX_TEAM_LOG2);
    while (d.team_log2 && (p.cache.kv_heads % (1 << d.team_log2) || blocks >> d.team_log2 < MIN_TEAMS))
        d.team_log2--;
    d.dealing.short_len = a.short_len;
    d.dealing.team_heads = p.cache.kv_heads >> d.team_log2;
    d.dealing.unit_cost = knob("K_COST", UNIT_COST);
    d.dealing.least_run = crews;
    d.dealing.area_rows = rows / most_blocks;
    if (p.batch_invariant)
        d.dealing.segment_step =
            has_segments ? rapt_round_up(knob("K_SEG", SEGMENT_KEYS) / F::KEYS, crews) : RAPT_MAX_SIZE / 2;
    d.fused_tokens = a.appends ? total_tokens(p.appended, p.batch) : 0;
    d.turns_queries = a.appends && p.rotary.pairs;
    d.speculates = site.device->early_launch && p.batch <= WINDOW && knob("K_SPEC", 1);
    d.knob = knob("K_PF", 0) | knob("K_PFN", 2) << 4 | knob("K_SIDE", SIDE_BY_SIDE_PERCENT) << 8;
    return launch<rapt_decode_kernel<F>>(site, blocks >> d.team_log2 << d.team_log2, 32 * (crews * F::CREW + 1),
                                         other_bytes + crews * RING_BYTES, d);
}

template <typename T, int D>
struct decode_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        return a.p.cache.dtype == RAPT_FLOAT8_E4M3 ? launch_form<form<__half, D, true>>(a, site)
                                                   : launch_form<form<T, D, false>>(a, site);
    }
};

cudaError_t launch_decode(const attention_params &a, const launch_site &site) {
    return specialise<decode_launcher, 64, 128, 192, 256, LATENT_DIM>(a.p.dtype, widest(a.p.cache), a, site);
}
