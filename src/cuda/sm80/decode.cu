// Attention for sequences with few queries, where the time is that of reading K and V, and a chain of latencies
// in front. docs/decode.md has the reasons, and plan/decode_schedule.h the words.
//
// A block takes its splits one after another. In each step all its warps copy some tiles of keys into a ring of
// stages, and share out an earlier step's: by rows if the unit has more than 16, and otherwise by tiles.
#include "cuda/common/empty_rows.cuh"
#include "cuda/common/mask.cuh"
#include "cuda/common/pages.cuh"
#include "cuda/sm80/decode_fp8.cuh"
#include "cuda/sm80/prefix.cuh"

// ---- Constants and shared memory ----

constexpr int MAX_WARPS = 8, MAX_STAGES = 3;

// T is the type of the products' operands, which for a cache in FP8 is always half.
template <typename T, int D, bool FP8, bool LEAN>
struct form {
    using operand = T;
    static constexpr bool IS_FP8 = FP8, IS_LEAN = LEAN, LATENT = D == RAPT_LATENT_DIM;
    static constexpr int DIM = D;

    // A row of a tile is a key and then its value, in chunks of 16 bytes. A latent key holds its value.
    static constexpr int ELEMENT_BYTES = FP8 ? 1 : 2, K_CHUNKS = D * ELEMENT_BYTES / 16;
    static constexpr int FIRST_V_CHUNK = LATENT ? 0 : K_CHUNKS, CHUNKS = FIRST_V_CHUNK + K_CHUNKS;
    static constexpr int KEYS = RAPT_DECODE_TILE_KEYS(D, FP8), WARP_KEYS = RAPT_DECODE_WARP_KEYS(D, FP8);
    static constexpr int KEY_BYTES = RAPT_DECODE_KEY_BYTES(D, FP8), Q_BYTES = TILE_BYTES<16, D>;
    static_assert(KEYS * KEY_BYTES == TILE_BYTES<KEYS, 8 * CHUNKS> && RAPT_PREFIX_STEP % KEYS == 0);

    // A latent output is too wide for one warp. Each of two computes all the scores, and half of the columns.
    static constexpr int HALVES = LATENT ? 2 : 1, COLUMNS = LATENT ? RAPT_LATENT_DIM_V / 2 : D;
    static constexpr bool Q_IN_REGISTERS = D <= 128;
    // What is left lets the combining kernel wait beside this one.
    static constexpr int REGISTERS = D <= 128 ? 208 : 255;
    static_assert(16 * COLUMNS * sizeof(float) <= 2 * WARP_KEYS * KEY_BYTES,
                  "the output is staged in the ring");
};

struct decode_params {
    attention_params a;
    rapt_decode_schedule schedule;
    rapt_divisor by_team_size, by_head_groups, by_splits, by_sequence_teams;
    prefix_memory prefix;
    int stages, side_by_side_percent;
    bool follows_append; // which has waited for all earlier kernels, so the indices can be read at once
};

// The arguments, with what the form fixes made constant. The copy costs nothing as long as no pointer to it
// leaves the kernel.
template <typename F>
DEVICE decode_params params_in(const decode_params &given) {
    decode_params d = given;
    rapt_attention &p = d.a.p;
    if constexpr (!F::IS_FP8)
        p.out.dtype = is_half<typename F::operand> ? RAPT_FLOAT16 : RAPT_BFLOAT16;
    if constexpr (F::IS_LEAN) {
        p.tree.width = p.key_offsets.width = p.row_of.width = p.leftpad.width = p.mask.chunk = 0;
        d.a.score_mod = false, d.schedule.segment_step = 0, d.prefix.plan = nullptr;
    }
    return d;
}

struct unit_row {
    row_target target;
    score_row scores;
    float q_scale; // with FP8
};
static_assert(sizeof(unit_row) == RAPT_DECODE_ROW_BYTES);

// ---- The schedule ----

// An entry of the line: a sequence, or after the last of those a group with a shared prefix.
struct entry {
    rapt_decode_work work;
    rapt_sequence s; // of a group, its first member
    rapt_range keys;
    rapt_range hole;    // of a member, the keys that it leaves to its group
    int first_token;    // of the results to be merged; negative if they go to the output
    prefix_group group; // without members for a sequence
};

template <typename F>
DEVICE entry entry_at(const decode_params &d, int index) {
    const rapt_attention &p = d.a.p;
    const prefix_plan *plan = d.prefix.plan;
    const bool is_group = plan && index >= p.batch;
    entry e = {};
    rapt_fault unused;
    e.first_token = -1;
    if (is_group) {
        e.group = plan->group[index - p.batch];
        e.first_token = e.group.first_token;
        index = e.group.members ? plan->members[e.group.first_member] : 0;
    } else if (plan && index < RAPT_MAX_PREFIX_BATCH) {
        e.hole = plan->of_sequence[index].keys;
        e.first_token = e.hole.end ? plan->of_sequence[index].first_token : -1;
    }
    rapt_resolve(&p, index, &e.s, &unused);
    e.keys = is_group ? e.group.keys : rapt_visible(&p, &e.s, 0, e.s.q_len - 1);
    const int tokens = is_group                                  ? e.group.members * e.group.q_len
                       : e.s.k_len && e.s.q_len <= d.a.short_len ? e.s.q_len
                                                                 : 0;
    e.work = rapt_decode_work_of(tokens * p.group, {e.keys.begin, e.keys.end - (e.hole.end - e.hole.begin)},
                                 F::KEYS);
    return e;
}

// A split, as the scheduler hands it out.
struct job {
    entry e;
    rapt_range common; // keys that all its rows see
    int kv_head, first_row, rows;
    int first_key, keys; // as if the hole were closed; whole tiles. No keys: there is no job
    int partial_at;      // the row of its partial result, or -1
    bool ends_run, ends_segments;
};

// One thread's, in shared memory so that the main loop has the registers.
struct scheduler {
    rapt_run run;
    int64_t before, origin; // the places at which the entry and the unit's tiles begin
    int index, unit;
    rapt_range tiles; // of the unit, that are in the run
    int next_tile, shared_units;
    split_note note;
};

struct control {
    scheduler at;
    job jobs[2];
};
static_assert(sizeof(control) <= RAPT_DECODE_STATIC_BYTES);

DEVICE int team_of(const decode_params &d) {
    return rapt_divide((int)blockIdx.x, d.by_team_size);
}
DEVICE int member_of(const decode_params &d) {
    return (int)blockIdx.x - team_of(d) * d.schedule.team_size;
}
DEVICE bool is_scheduler() {
    return threadIdx.x == blockDim.x - 1; // its warp is the first to be done with a split
}
DEVICE split_note *notes_of_block(const decode_params &d) {
    return (split_note *)d.a.scratch->notes + 2 * blockIdx.x;
}

// By the block, for stream-K. Each thread adds up a stretch of the entries, and the one in whose stretch the
// run begins finds the place.
template <typename F>
DEVICE void find_run(const decode_params &d, scheduler &at, char *memory) {
    int64_t *warp_places = (int64_t *)memory;
    const int entries = d.a.p.batch + (d.prefix.plan ? d.prefix.plan->groups : 0), warps = (int)blockDim.x / 32;
    const int stretch = (entries + (int)blockDim.x - 1) >> (31 - __clz((int)blockDim.x)),
              first = (int)threadIdx.x * stretch;
    const int end = rapt_min(first + stretch, entries);
    int64_t mine = 0;
    bool has_long = false;
#pragma unroll 1
    for (int i = first; i < end; i++) {
        const entry e = entry_at<F>(d, i);
        mine += rapt_places_of(&d.schedule, &e.work);
        has_long |= e.s.k_len && !e.work.rows;
    }
    int64_t before = warp_scan(mine), total = 0;
    if (lane_id() == 31)
        warp_places[threadIdx.x / 32] = before;
    has_long = __syncthreads_or(has_long); // all wait for every warp's sum
    before -= mine;
#pragma unroll
    for (int w = 0; w < MAX_WARPS; w++) {
        const int64_t places = w < warps ? warp_places[w] : 0;
        total += places;
        before += w < (int)threadIdx.x / 32 ? places : 0;
    }
    const int teams = has_long && d.side_by_side_percent ? d.schedule.teams * d.side_by_side_percent / 100 + 1
                                                         : d.schedule.teams;
    // Every run starts with a change of unit, so the first unit's is not counted.
    const rapt_run run = rapt_run_of(&d.schedule, d.schedule.unit_cost, total, teams, team_of(d));
    if (run.begin < run.end ? before <= run.begin && run.begin < before + mine : threadIdx.x == 0)
        at = {run, run.begin < run.end ? before : run.end, 0, first, -1};
    __syncthreads(); // the scheduler waits for its stretch
}

// Moves on to the next unit that has tiles in the run, and describes its entry. False if there is none.
template <typename F>
DEVICE bool next_unit(const decode_params &d, scheduler &at, entry &e) {
    const rapt_decode_schedule &schedule = d.schedule;
    rapt_run &run = at.run;
#pragma unroll 1
    for (; at.before < run.end; at.index++, at.unit = -1) {
        e = entry_at<F>(d, at.index);
        const int size = e.work.tiles + schedule.unit_cost, units = rapt_units_of(&schedule, &e.work);
        if (schedule.splits) {
            const int within = team_of(d) - at.index * schedule.sequence_teams,
                      unit = rapt_divide(within, d.by_splits);
            const int64_t end = (int64_t)(unit + 1) * size;
            run = rapt_run_of(&schedule, end - e.work.tiles, end, schedule.splits,
                              within - unit * schedule.splits);
            at.unit = unit - 1;
        } else if (at.unit < 0 && run.begin - at.before >= size) {
            const int64_t passed = (run.begin - at.before) / size;
            at.unit = (passed < units ? (int)passed : units) - 1;
        }
#pragma unroll 1
        while (++at.unit < units &&
               (at.origin = at.before + (int64_t)at.unit * size + schedule.unit_cost) < run.end) {
            at.tiles = rapt_tiles_in_run(&schedule, &e.work, &run, at.origin);
            at.next_tile = at.tiles.begin;
            if (at.tiles.begin < at.tiles.end)
                return true;
        }
        at.before = schedule.splits ? run.end : at.before + rapt_places_of(&schedule, &e.work);
    }
    return false;
}

template <typename F>
DEVICE void next_job(const decode_params &d, scheduler &kept, const job &last, job &j) {
    const rapt_decode_schedule &schedule = d.schedule;
    scheduler at = kept;
    entry e;
    j.keys = 0;
    if (schedule.segment_step && at.next_tile < at.tiles.end)
        e = last.e;
    else if (!next_unit<F>(d, at, e))
        return;
    const int row_tile = rapt_divide(at.unit, d.by_head_groups), first_row = row_tile << schedule.rows_log2,
              first = at.next_tile;
    at.next_tile = schedule.segment_step ? rapt_min(first + rapt_segment_of(&schedule, &e.work), at.tiles.end)
                                         : at.tiles.end;
    const bool ends_unit = at.next_tile == at.tiles.end;
    kept = at;
    j = {e,
         e.group.members ? e.keys : rapt_common_keys(&d.a.p, &e.s, 0, e.s.q_len - 1),
         (at.unit - row_tile * schedule.head_groups) * schedule.team_size + member_of(d),
         first_row,
         rapt_min(e.work.rows - first_row, 1 << schedule.rows_log2),
         (e.work.first_tile + first) * F::KEYS,
         (at.next_tile - first) * F::KEYS,
         -1,
         ends_unit && at.origin + e.work.tiles + schedule.unit_cost >= at.run.end,
         ends_unit && first > 0 && at.tiles.end - at.tiles.begin == e.work.tiles};
}

// The rest of a job, which can wait until its first copies are under way.
template <typename F>
DEVICE void place_result(const decode_params &d, scheduler &at, job &j) {
    const rapt_decode_work &w = j.e.work;
    if (j.keys == w.tiles * F::KEYS)
        return;
    at.note = {rapt_splits_in_run(&d.schedule, &w, &at.run, at.origin, at.tiles, team_of(d), member_of(d)),
               j.rows};
    const int index =
        d.schedule.segment_step ? (at.next_tile - 1) / rapt_segment_of(&d.schedule, &w) : at.note.splits.begin;
    j.partial_at = rapt_split_row(&at.note.splits, index);
    if (at.tiles.end - at.tiles.begin < w.tiles && at.next_tile == at.tiles.end)
        notes_of_block(d)[at.shared_units++] = at.note;
}

// The start of each row of the table, so that the page ids need not wait for the lengths.
DEVICE void prefetch_table(const rapt_attention &p, int row, int line) {
    const int column = line * (p.table.width == 8 ? 16 : 32);
    if (p.table.width && !p.row_of.width && row < p.batch && (int64_t)column * p.cache.page_size < p.capacity)
        prefetch_row(table_entry(p.table, row, column), 1);
}

// ---- One split ----

template <typename F>
struct split {
    static constexpr int KEYS = F::KEYS, WARP_KEYS = F::WARP_KEYS, TILE = KEYS * F::KEY_BYTES;

    const decode_params &d;
    job &j;
    const entry &e; // the job's
    char *memory;   // the ring, the tiles of 16 queries, and the rows
    uint64_t tree;  // of all the sequence's queries
    int warp;

    METHOD int step_keys() const { return (int)blockDim.x / 32 * WARP_KEYS; }
    METHOD int stage_bytes() const { return step_keys() * F::KEY_BYTES; }
    METHOD char *q_tiles() const { return memory + d.stages * stage_bytes(); }
    METHOD unit_row *unit_rows() const {
        return (unit_row *)(q_tiles() + (F::Q_BYTES << d.schedule.rows_log2 >> 4));
    }
    METHOD int tree_start() const { return e.group.members ? e.keys.end : rapt_tree_start(&d.a.p, &e.s); }

    METHOD int key_at(int offset) const {
        const int key = j.first_key + offset;
        return key + (key >= e.hole.begin ? e.hole.end - e.hole.begin : 0);
    }

    // Starts the load of this lane's page id for a step.
    METHOD cache_slot find(int step) const {
        const int offset = step * step_keys() + warp * WARP_KEYS + lane_id() % WARP_KEYS, key = key_at(offset);
        return find_slot(d.a, e.s.row, e.s.k_start + key,
                         offset < j.keys && key >= e.keys.begin && key < e.keys.end &&
                             (!d.a.p.tree.width || rapt_tree_shows(tree_start(), tree, key)));
    }

    METHOD void prefetch(cache_slot slot) const {
        const rapt_cache &cache = d.a.p.cache;
        if (slot.offset < 0 || is_bad(d.a, slot) || lane_id() >= WARP_KEYS)
            return;
        prefetch_row(slot_address(cache.k, slot, j.kv_head), cache.dim * F::ELEMENT_BYTES);
        prefetch_row(slot_address(cache.v, slot, j.kv_head), F::LATENT ? 0 : cache.dim_v * F::ELEMENT_BYTES);
    }

    // Starts this warp's copies of a step, as one group even if there are none. What is not read becomes zeros.
    METHOD void load(int step, int stage, cache_slot slot, cache_slot &bad) const {
        const rapt_cache &cache = d.a.p.cache;
        const int first = warp * WARP_KEYS, lane = lane_id();
        if (step * step_keys() + first < j.keys) {
            if (is_bad(d.a, slot))
                bad = slot, slot.offset = -1;
            const char *my_k = slot_address(cache.k, slot, j.kv_head),
                       *my_v = slot_address(cache.v, slot, j.kv_head);
            const uint32_t tile = shared_address(memory) + stage * stage_bytes() + first / KEYS * TILE +
                                  first % KEYS * PANEL_ROW_BYTES;
#pragma unroll
            for (int i = 0; i < WARP_KEYS; i += 4) {
                const int r = i + lane / 8;
                const char *k = pointer_of_lane(my_k, r), *v = F::LATENT ? nullptr : pointer_of_lane(my_v, r);
#pragma unroll
                for (int chunk = 0; chunk < F::CHUNKS; chunk += 8) {
                    const bool is_v = !F::LATENT && chunk + 8 > F::K_CHUNKS && chunk + lane % 8 >= F::K_CHUNKS;
                    const int at = 16 * (chunk - (is_v ? F::K_CHUNKS : 0));
                    cp_async(tile + chunk_offset<KEYS>(r, lane % 8) + chunk / 8 * KEYS * PANEL_ROW_BYTES,
                             (is_v ? v : k) + 16 * (lane % 8) + at,
                             k && at + 16 * (lane % 8) < (is_v ? cache.dim_v : cache.dim) * F::ELEMENT_BYTES);
                }
            }
        }
        cp_async_commit();
    }

    // By a warp, for its 16 rows. Those past the unit's last get queries of zeros.
    METHOD void load_queries() const {
        const rapt_attention &p = d.a.p;
        const int r = 16 * warp + lane_id() % 16;
        query_row row = query_of_row(d.a, j.kv_head, j.first_row + rapt_min(r, j.rows - 1));
        const int token = e.first_token + row.query;
        rapt_sequence s = e.s;
        if (e.group.members) {
            rapt_fault unused;
            rapt_resolve(&p, d.prefix.plan->members[e.group.first_member + row.query / e.group.q_len], &s,
                         &unused);
            row.query %= e.group.q_len;
        }
        const bool exists = r < j.rows && row.query < s.q_len;
        gather_rows<16, F::DIM, 16, 1>(
            shared_address(q_tiles()) + warp * F::Q_BYTES, 0,
            exists ? rapt_at(&p.q, s.index, s.q_start + row.query, row.head) : nullptr, p.cache.dim);
        unit_row mine = {e.first_token < 0 ? target_of(p, s.index, s.q_start + row.query, row.head)
                                           : d.prefix.target(p, token, row.head, !e.group.members),
                         score_row_of(s, row.query, row.head), 1};
        if constexpr (F::IS_FP8) {
            mine.q_scale = rapt_descale(&p.cache.k_descale, s.index, j.kv_head);
            mine.target.v_descale = rapt_descale(&p.cache.v_descale, s.index, j.kv_head);
        }
        if (lane_id() < 16)
            unit_rows()[r] = mine;
    }

    METHOD void prepare_fp8_queries() const {
        __syncwarp(); // each lane waits for the others' copies
#pragma unroll 1
        for (int first = 0; first < rapt_min(j.rows - 16 * warp, 16); first += 4) {
            const int r = first + lane_id() / 8;
            const float scale = prepare_fp8_query<F::DIM>(shared_address(q_tiles()) + warp * F::Q_BYTES, r,
                                                          d.a.p.q.dtype == RAPT_BFLOAT16);
            if (lane_id() % 8 == 0)
                unit_rows()[16 * warp + r].q_scale *= scale;
        }
    }

    // A crew of warps has all the unit's rows and columns. The crews take a step's tiles in turn.
    struct role {
        int crew_log2, crews, crew, row_tile, half;
    };

    METHOD role role_of_warp() const {
        const int row_tiles_log2 = (j.rows > 16) + (j.rows > 32), crew_log2 = row_tiles_log2 + F::HALVES / 2;
        return {crew_log2, (int)blockDim.x / 32 >> crew_log2, warp >> crew_log2,
                warp / F::HALVES & ((1 << row_tiles_log2) - 1), warp % F::HALVES};
    }

    using queries = uint32_t[F::Q_IN_REGISTERS ? F::DIM / 16 : 1][1][4];
    using outputs = float[1][F::COLUMNS / 8][4];

    METHOD tile_cursor<16> q_cursor(role me) const {
        return {shared_address(q_tiles()) + me.row_tile * F::Q_BYTES, lane_id() % 16, lane_id() / 16};
    }

    METHOD void compute(outputs &o, softmax_state &state, const queries &held, role me, uint32_t tile,
                        int key) const {
        const unit_row *own = unit_rows() + 16 * me.row_tile;
        float s[2][1][KEYS / 8][4]; // two sums halve the chain of dependent products
        clear(s[0][0]), clear(s[1][0]);
#pragma unroll
        for (int i = 0; i < F::DIM / 16; i += 2) {
            uint32_t q[2][1][4];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                if constexpr (F::Q_IN_REGISTERS)
                    memcpy(q[h], held[i + h], sizeof q[h]);
                else
                    ldmatrix(q[h][0], q_cursor(me).at(0, 2 * (i + h)));
                if constexpr (!F::IS_FP8)
                    add_scores<typename F::operand>(s[KEYS == 16 ? h : 0], q[h], tile, i + h);
            }
            if constexpr (F::IS_FP8)
                add_fp8_scores(s[0][0], q[0][0], q[1][0], tile, i / 2);
        }
        auto &scores = s[0][0];
#pragma unroll
        for (int i = 0; KEYS == 16 && i < 8; i++)
            scores[i / 4][i % 4] += s[1][0][i / 4][i % 4];
        if constexpr (F::IS_FP8) {
            scale_rows(scores, 0, own[lane_row(0)].q_scale);
            scale_rows(scores, 1, own[lane_row(1)].q_scale);
        }
        mask_scores(scores, d.a, d.a.score_mod, j.common, e.keys.end, key,
                    [&](int half) { return own[lane_row(half)].scores; });
        softmax_step<true>(scores, o[0], state, d.a.factor);
        tile += me.half * (F::COLUMNS * F::ELEMENT_BYTES * KEYS);
        if constexpr (F::IS_FP8)
            add_fp8_values<F::FIRST_V_CHUNK>(o[0], scores, tile);
        else
            add_values<typename F::operand>(o, s[0], tile + F::FIRST_V_CHUNK * 16 * KEYS);
    }

    // Where a column of a warp's output lies in the ring, spread over the banks.
    METHOD float *staged(int of_warp, int row, int column) const {
        return (float *)memory + (16 * of_warp + row) * F::COLUMNS + (column ^ (row % 8 * 8));
    }
    METHOD float2 *staged_sums(int of_warp, int row) const { return (float2 *)q_tiles() + 16 * of_warp + row; }

    METHOD void stage_output(const outputs &o, const softmax_state &state, role me, bool is_poisoned) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = lane_row(half);
            const float sum = quad_sum(state.row_sum[half]);
            if (16 * me.row_tile + row >= j.rows)
                continue;
            if (lane_column() == 0)
                *staged_sums(warp, row) = {state.row_max[half], is_poisoned ? NAN : sum};
#pragma unroll
            for (int n = 0; n < F::COLUMNS / 8; n += 2) {
                const float *even = o[0][n] + 2 * half, *odd = o[0][n + 1] + 2 * half;
                if constexpr (F::IS_FP8) {
                    *(float4 *)staged(warp, row, 8 * n + 2 * lane_column()) = {even[0], odd[0], even[1],
                                                                               odd[1]};
                } else {
                    *(float2 *)staged(warp, row, 8 * n + lane_column()) = {even[0], even[1]};
                    *(float2 *)staged(warp, row, 8 * n + 8 + lane_column()) = {odd[0], odd[1]};
                }
            }
        }
    }

    // Combines the crews' results, into the output or into the partial result .
    METHOD void finish(role me) const {
        const int partial_at = j.partial_at;
        constexpr int WARP_OCTETS = F::COLUMNS / 8, OCTETS = F::HALVES * WARP_OCTETS;
        const int crews = rapt_min(me.crews, rapt_min(j.keys, step_keys()) / KEYS);
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < (unsigned)j.rows * OCTETS; i += blockDim.x) {
            const int r = (int)(i / OCTETS), index = (int)(i % OCTETS);
            if (8 * index >= d.a.p.cache.dim_v)
                continue;
            const partial x = combine<2>(0, 1, crews, d.a.factor, [&](int crew) {
                const int from = (crew << me.crew_log2) + r / 16 * F::HALVES + index / WARP_OCTETS;
                const float4 *columns = (const float4 *)staged(from, r % 16, index % WARP_OCTETS * 8);
                return partial_of(columns[0], columns[1], *staged_sums(from, r % 16));
            });
            if (partial_at < 0) {
                write_octet(d.a, unit_rows()[r].target, index, x, d.a.factor);
                continue;
            }
            partial_head *row = partial_row(d.a, partial_at + r);
            ((float4 *)(row + 1))[2 * index] = {x.o.x[0], x.o.x[1], x.o.x[2], x.o.x[3]};
            ((float4 *)(row + 1))[2 * index + 1] = {x.o.x[4], x.o.x[5], x.o.x[6], x.o.x[7]};
            if (index == 0)
                *row = {{x.row_max, x.row_sum}, unit_rows()[r].target};
        }
    }

    // Loads return in order, so a step's page ids are asked for before the copies of the step before it.
    METHOD void run(scheduler &at, bool &has_waited) const {
        cache_slot slots[MAX_STAGES] = {find(0), find(1), find(2)}, bad = {0, 0, -1};
        if (!has_waited) {
            prefetch(slots[0]), prefetch(slots[1]);
            pdl_wait_and_launch_dependents();
            has_waited = true;
        }
        if (16 * warp < j.rows)
            load_queries();
#pragma unroll 1
        for (int step = 0; step < d.stages - 1; step++) {
            load(step, step, slots[0], bad);
            slots[0] = slots[1], slots[1] = slots[2];
        }
        if (is_scheduler())
            place_result<F>(d, at, j);
        const role me = role_of_warp();
        const bool has_rows = 16 * me.row_tile < j.rows;
        softmax_state state = new_softmax();
        queries q;
        outputs o;
        clear(o[0]);
#pragma unroll 1
        for (int step = 0, stage = 0, refilled = d.stages - 1; step * step_keys() < j.keys; step++) {
            d.stages == MAX_STAGES ? cp_async_wait<MAX_STAGES - 2>() : cp_async_wait<0>();
            if (F::IS_FP8 && step == 0)
                prepare_fp8_queries();
            __syncthreads(); // all wait for this step's copies, and the next copies for the last step's readers
            const cache_slot slot = slots[0];
            slots[0] = find(step + d.stages);
            load(step + d.stages - 1, refilled, slot, bad);
            if constexpr (F::Q_IN_REGISTERS) {
                if (step == 0 && has_rows) {
#pragma unroll
                    for (int i = 0; i < F::DIM / 16; i++)
                        ldmatrix(q[i][0], q_cursor(me).at(0, 2 * i));
                }
            }
            const int first = step * step_keys(), end = has_rows ? rapt_min(step_keys(), j.keys - first) : 0;
#pragma unroll 1
            for (int offset = me.crew * KEYS; offset < end; offset += me.crews * KEYS)
                compute(o, state, q, me, shared_address(memory) + stage * stage_bytes() + offset * F::KEY_BYTES,
                        key_at(first + offset));
            refilled = stage, stage = stage + 1 == d.stages ? 0 : stage + 1;
        }
        // The output waits for the ring's readers, and all learn of any warp's bad page.
        const bool is_poisoned = __syncthreads_or(bad.offset >= 0);
        stage_output(o, state, me, is_poisoned);
        __syncthreads(); // all wait for every crew's output
        finish(me);
        if (is_poisoned)
            check_slot(d.a, e.s.index, bad);
    }
};

// ---- The kernels ----

template <typename F>
static __global__ void __maxnreg__(F::REGISTERS)
    rapt_decode_kernel(const __grid_constant__ decode_params given) {
    extern __shared__ __align__(128) char memory[];
    __shared__ control c;
    const decode_params d = params_in<F>(given);
    const rapt_attention &p = d.a.p;
    const int warp = warp_id(), own_sequence = rapt_divide(team_of(d), d.by_sequence_teams);
    bool has_waited = !d.follows_append;
    if (has_waited)
        pdl_wait_and_launch_dependents();
    else
        see_finished_kernels();
    if (warp == 0 || !d.schedule.splits)
        prefetch_table(p, d.schedule.splits ? own_sequence : (int)blockIdx.x, (int)threadIdx.x);
    if (!d.schedule.splits)
        find_run<F>(d, c.at, memory);
    else if (is_scheduler())
        c.at = {{0, 0, 1}, 0, 0, own_sequence, -1};

#pragma unroll 1
    for (int parity = 0;; parity ^= 1) {
        job &j = c.jobs[parity];
        if (is_scheduler())
            next_job<F>(d, c.at, c.jobs[parity ^ 1], j);
        __syncthreads(); // all wait for the job, and the writers of shared memory for the last job's readers
        if (!j.keys)
            break;
        split<F>{d, j, j.e, memory, p.tree.width ? tree_of_sequence(p, j.e.s) : 0, warp}.run(c.at, has_waited);
        if (d.schedule.segment_step && j.ends_segments) {
            __syncthreads(); // all wait for the last segment's partial result
            combine_unit(d.a, c.at.note);
            __syncthreads(); // the scheduler waits for the readers of its note
        }
        if (j.ends_run)
            break;
    }

    if (!has_waited)
        pdl_wait_and_launch_dependents();
    for (int i = is_scheduler() && d.schedule.splits != 1 ? c.at.shared_units : 2; i < 2; i++)
        notes_of_block(d)[i].rows = 0;
    if (warp == 0)
        fill_empty_rows(d.a, (int)blockIdx.x, (int)gridDim.x);
}

// A block for each note that a decode block may leave. What no other kernel writes is filled before the wait.
static __global__ void __maxnreg__(80)
    rapt_combine_kernel(const __grid_constant__ attention_params a, int note_step) {
    pdl_launch_dependents();
    if (threadIdx.x < 32) {
        see_finished_kernels();
        fill_empty_rows(a, (int)blockIdx.x, (int)gridDim.x);
    }
    pdl_wait();
    const split_note note = ((const split_note *)a.scratch->notes)[blockIdx.x * note_step];
    if (note.rows)
        combine_unit(a, note);
}

template <typename T, int D>
struct decode_launcher {
    template <typename F>
    static cudaError_t run_form(const decode_params &d, const launch_site &site) {
        const rapt_launch &l = site.route.decode;
        return launch<rapt_decode_kernel<F>>(site, (int64_t)d.schedule.teams * d.schedule.team_size,
                                             32 * l.warps, l.shared_bytes, d);
    }

    template <bool LEAN>
    static cudaError_t run_body(const decode_params &d, const launch_site &site) {
        return d.a.p.cache.k.dtype == RAPT_FLOAT8_E4M3 ? run_form<form<__half, D, true, LEAN>>(d, site)
                                                       : run_form<form<T, D, false, LEAN>>(d, site);
    }

    static cudaError_t run(const decode_params &d, const launch_site &site) {
        return site.route.decode.kernel == RAPT_DECODE_LEAN ? run_body<D != RAPT_LATENT_DIM>(d, site)
                                                            : run_body<false>(d, site);
    }
};

cudaError_t launch_decode(const attention_params &a, const launch_site &site) {
    const rapt_route &r = site.route;
    const rapt_decode_schedule &s = r.schedule;
    const decode_params d = {a,
                             s,
                             rapt_divisor_of(s.team_size),
                             rapt_divisor_of(s.head_groups),
                             rapt_divisor_of(rapt_max(s.splits, 1)),
                             rapt_divisor_of(rapt_max(s.sequence_teams, 1)),
                             prefix_memory_of(a, r),
                             r.decode.stages,
                             r.side_by_side_percent,
                             a.p.append && a.p.batch && a.p.appended.count};
    return specialise<decode_launcher, 64, 128, 192, 256, RAPT_LATENT_DIM>(a.p.q.dtype, r.decode.dim, d, site);
}

cudaError_t launch_combine(const attention_params &a, const launch_site &site) {
    const rapt_decode_schedule &s = site.route.schedule;
    const int step = s.splits ? 2 : 1; // a static schedule's blocks have one unit
    launch_site own = site;
    own.starts_early =
        site.gpu.usable == site.gpu.multiprocessors; // or it would wait on those that are to stay free
    return launch<rapt_combine_kernel>(own, 2 * s.teams * s.team_size / step,
                                       s.rows_log2 > 4 || a.p.cache.dim_v > 256 ? 256 : 128, 0, a, step);
}
