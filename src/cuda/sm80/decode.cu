// Attention for sequences with few queries, where the time is that of reading K and V, and a chain of latencies
// in front. docs/decode.md has the reasons, and plan/decode_schedule.h the words.
//
// A block takes its splits one after another. In each step all its warps copy some tiles of keys into a ring of
// stages, and share out an earlier step's: by rows if the unit has more than 16, and otherwise by tiles.
#include "cuda/common/empty_rows.cuh"
#include "cuda/common/mask.cuh"
#include "cuda/common/pages.cuh"
#include "cuda/sm80/decode_fp8.cuh"
#include "cuda/sm80/decode_scheduler.cuh"

// ---- Constants and shared memory ----

constexpr int MAX_STAGES = 3;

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
    // A crew of several warps is bound by a tile's chain of latencies, so it takes two at once.
    static constexpr bool TAKES_PAIRS = D <= 128 && !FP8 && LEAN;
    // What is left lets the combining kernel wait beside this one.
    static constexpr int REGISTERS = D <= 128 ? 208 : 255;
    static_assert(16 * COLUMNS * sizeof(float) <= 2 * WARP_KEYS * KEY_BYTES,
                  "the output is staged in the ring");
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
        d.a.score_mod = false, d.schedule.segment_step = 0;
    }
    return d;
}

struct unit_row {
    row_target target;
    score_row scores;
    float q_scale; // with FP8
};
static_assert(sizeof(unit_row) == RAPT_DECODE_ROW_BYTES);

// ---- One split ----

// A lane's page ids for the steps ahead, and the last bad one that it has met.
struct slots_ahead {
    cache_slot steps[MAX_STAGES], bad;
};

// How far from a split's first key the one at `offset` in it lies.
template <typename F>
DEVICE int key_distance(const decode_params &d, unsigned offset) {
    return (int)(offset / F::KEYS * F::KEYS * d.tile_step + offset % F::KEYS);
}

// The key of a step that this lane finds, as an offset in the split.
template <typename F>
DEVICE int offset_of_lane(int step) {
    return (int)((step * (blockDim.x / 32) + threadIdx.x / 32) * F::WARP_KEYS + threadIdx.x % F::WARP_KEYS);
}

template <typename F>
DEVICE void prefetch_keys(const attention_params &a, cache_slot slot, int kv_head) {
    const rapt_cache &cache = a.p.cache;
    if (slot.offset < 0 || is_bad(a, slot) || lane_id() >= F::WARP_KEYS)
        return;
    prefetch_row(slot_address(cache.k, slot, kv_head), cache.dim * F::ELEMENT_BYTES);
    prefetch_row(slot_address(cache.v, slot, kv_head), F::LATENT ? 0 : cache.dim_v * F::ELEMENT_BYTES);
}

// Most sequences' keys start at the head of their own row, so a static split's first page ids need not wait for
// the length. While the scheduler works, the other warps ask L2 for those keys.
template <typename F>
DEVICE void guess_slots(const decode_params &d, static_place place, slots_ahead &slots) {
    const rapt_attention &p = d.a.p;
    const auto key_of = [&](int step) {
        return place.split * F::KEYS + key_distance<F>(d, offset_of_lane<F>(step));
    };
    int length = p.length, unused = 0;
    load_words(length, unused, p.lengths.data + place.sequence * p.lengths.row, rapt_min(p.lengths.width, 4));
#pragma unroll
    for (int step = 0; step < MAX_STAGES; step++)
        slots.steps[step] =
            find_slot(d.a, place.sequence, key_of(step), key_of(step) < p.capacity && place.sequence < p.rows);
    if (threadIdx.x + 32 >= blockDim.x)
        return;
    if (key_of(0) < length && length <= p.mask.left && place.unit < p.cache.kv_heads)
        prefetch_keys<F>(d.a, slots.steps[0], place.unit);
}

template <typename F>
struct split {
    static constexpr int KEYS = F::KEYS, WARP_KEYS = F::WARP_KEYS, TILE = KEYS * F::KEY_BYTES;

    const decode_params &d;
    const job &j;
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
    // Starting copies holds a warp up for about as long as they take. So half of a block's warps do it after
    // their products, which is a step later, while the others do it before.
    METHOD bool loads_late() const { return F::IS_LEAN && warp < d.late_warps; }
    METHOD int steps_ahead() const { return d.stages - 1 - loads_late(); }
    METHOD int tree_start() const { return e.group.members ? e.keys.end : rapt_tree_start(&d.a.p, &e.s); }

    METHOD int key_at(int offset) const {
        const int key = j.first_key + key_distance<F>(d, offset);
        return key + (key >= e.hole.begin ? e.hole.end - e.hole.begin : 0);
    }

    // Starts the load of this lane's page id for a step.
    METHOD cache_slot find(int step) const {
        const int offset = offset_of_lane<F>(step), key = key_at(offset);
        return find_slot(d.a, e.s.row, e.s.k_start + key,
                         offset < j.keys && key >= e.keys.begin && key < e.keys.end &&
                             (!d.a.p.tree.width || rapt_tree_shows(tree_start(), tree, key)));
    }

    // Starts this warp's copies of a step. What is not read becomes zeros.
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
    }

    // The rows of a group are its members', each with room for the longest one's queries.
    METHOD rapt_sequence owner_of_row(query_row &row) const {
        rapt_sequence s = e.s;
        if (e.group.members) {
            const int member = (int)((unsigned)row.query / (unsigned)e.group.q_len);
            const member_queries m = d.prefix.plan->members[e.group.first_member + member];
            s.index = m.index, s.q_start = m.q_start, s.q_len = m.q_len, s.k_len = m.k_len;
            row.query -= member * e.group.q_len;
        }
        return s;
    }

    // Eight lanes for each row. Those past the unit's last get queries of zeros.
    METHOD void load_queries() const {
        const int chunk = lane_id() % 8;
#pragma unroll 1
        for (int r = (int)(threadIdx.x / 8); r < ((j.rows + 15) & ~15); r += (int)(blockDim.x / 8)) {
            query_row row = query_of_row(d.a, j.kv_head, j.first_row + rapt_min(r, j.rows - 1));
            const rapt_sequence s = owner_of_row(row);
            const char *from = rapt_at(&d.a.p.q, s.index, s.q_start + row.query, row.head) + 16 * chunk;
            const uint32_t to =
                shared_address(q_tiles()) + (r >> 4) * F::Q_BYTES + chunk_offset<16>(r & 15, chunk);
#pragma unroll
            for (int panel = 0; panel < PANELS<F::DIM>; panel++)
                cp_async(to + panel * 16 * PANEL_ROW_BYTES, from + panel * PANEL_ROW_BYTES,
                         r < j.rows && row.query < s.q_len &&
                             panel * PANEL_COLUMNS + 8 * chunk < d.a.p.cache.dim);
        }
    }

    METHOD void describe_row(int r) const {
        const rapt_attention &p = d.a.p;
        query_row row = query_of_row(d.a, j.kv_head, j.first_row + rapt_min(r, j.rows - 1));
        const int token = e.first_token + row.query;
        const rapt_sequence s = owner_of_row(row);
        unit_row mine = {e.group.members || e.hole.end ? d.prefix.target(p, token, row.head, !e.group.members)
                                                       : target_of(p, s.index, s.q_start + row.query, row.head),
                         score_row_of(s, row.query, row.head), 1};
        if constexpr (F::IS_FP8) {
            mine.q_scale = rapt_descale(&p.cache.k_descale, s.index, j.kv_head);
            mine.target.v_descale = rapt_descale(&p.cache.v_descale, s.index, j.kv_head);
        }
        unit_rows()[r] = mine;
    }

    METHOD void prepare_fp8_queries() const {
        __syncthreads(); // all wait for the queries and the rows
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

    // The tiles from `tile` on, which are at `offset` in the split.
    template <int TILES>
    METHOD void compute(outputs &o, softmax_state &state, const queries &held, role me, uint32_t tile,
                        int offset) const {
        // With one small tile, two sums halve the chain of dependent products.
        constexpr int N = KEYS / 8, SUMS = TILES * KEYS == 16 ? 2 : 1;
        const unit_row *own = unit_rows() + 16 * me.row_tile;
        float sums[SUMS][TILES][1][N][4] = {};
#pragma unroll
        for (int i = 0; i < F::DIM / 16; i += 2) {
            uint32_t q[2][1][4];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                if constexpr (F::Q_IN_REGISTERS)
                    memcpy(q[h], held[i + h], sizeof q[h]);
                else
                    ldmatrix(q[h][0], q_cursor(me).at(0, 2 * (i + h)));
#pragma unroll
                for (int t = 0; t < TILES && !F::IS_FP8; t++)
                    add_scores<typename F::operand>(sums[h % SUMS][t], q[h], tile + t * TILE, i + h);
            }
            if constexpr (F::IS_FP8)
                add_fp8_scores(sums[0][0][0], q[0][0], q[1][0], tile, i / 2);
        }
        auto &s = sums[0];
#pragma unroll
        for (int i = 0; SUMS == 2 && i < 8; i++)
            s[0][0][i / 4][i % 4] += sums[SUMS - 1][0][0][i / 4][i % 4];
        if constexpr (F::IS_FP8) {
            scale_rows(s[0][0], 0, own[lane_row(0)].q_scale);
            scale_rows(s[0][0], 1, own[lane_row(1)].q_scale);
        }
        const int keys[2] = {key_at(offset), key_at(offset + (TILES - 1) * KEYS)};
        if (d.a.score_mod || __any_sync(FULL_WARP, keys[0] < j.common.begin || keys[1] + KEYS > j.common.end)) {
#pragma unroll
            for (int t = 0; t < TILES; t++)
                mask_scores(s[t][0], d.a, d.a.score_mod, j.common, e.keys.end, keys[t],
                            [&](int half) { return own[lane_row(half)].scores; });
        }
        softmax_step<true>((float (&)[TILES * N][4]) s, o[0], state, d.a.factor);
        tile += me.half * (F::COLUMNS * F::ELEMENT_BYTES * KEYS);
        if constexpr (F::IS_FP8)
            add_fp8_values<F::FIRST_V_CHUNK>(o[0], s[0][0], tile);
#pragma unroll
        for (int t = 0; t < TILES && !F::IS_FP8; t++)
            add_values<typename F::operand>(o, s[t], tile + t * TILE + F::FIRST_V_CHUNK * 16 * KEYS);
    }

    // Where a column of a warp's output lies in the ring, spread over the banks; and a row's maximum and sum.
    METHOD int staged(unsigned of_warp, unsigned row, unsigned column) const {
        return 4 * ((16 * of_warp + row) * F::COLUMNS + (column ^ ((row & 7) * 8)));
    }
    METHOD int staged_sums(int of_warp, int row) const {
        return d.stages * stage_bytes() + 8 * (16 * of_warp + row);
    }

    METHOD void stage_output(const outputs &o, const softmax_state &state, role me, bool is_poisoned) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = lane_row(half);
            const float sum = quad_sum(state.row_sum[half]);
            if (16 * me.row_tile + row >= j.rows)
                continue;
            if (lane_column() == 0)
                *(float2 *)(memory + staged_sums(warp, row)) = {state.row_max[half], is_poisoned ? NAN : sum};
            const int first = staged(warp, row, (F::IS_FP8 ? 2 : 1) * lane_column());
            const auto column = [&](int n) { return memory + (first ^ n % 8 * 32) + n / 8 * 256; };
#pragma unroll
            for (int n = 0; n < F::COLUMNS / 8; n += 2) {
                const float *even = o[0][n] + 2 * half, *odd = o[0][n + 1] + 2 * half;
                if constexpr (F::IS_FP8) {
                    *(float4 *)column(n) = {even[0], odd[0], even[1], odd[1]};
                } else {
                    *(float2 *)column(n) = {even[0], even[1]};
                    *(float2 *)column(n + 1) = {odd[0], odd[1]};
                }
            }
        }
    }

    // Combines the crews' results, into the output or into a partial result. Eight lanes take a row.
    METHOD void finish(role me, int partial_at) const {
        constexpr int WARP_QUADS = F::COLUMNS / 32, QUADS = F::HALVES * WARP_QUADS;
        const int crews = rapt_min(me.crews, (int)((unsigned)rapt_min(j.keys, step_keys()) / KEYS)),
                  lane = lane_id() % 8;
#pragma unroll 1
        for (int first = 4 * warp; first < j.rows; first += (int)(blockDim.x / 8)) {
            const unsigned wanted = first + lane_id() / 8, r = rapt_min(wanted, j.rows - 1),
                           from = r / 16 * F::HALVES;
            const float2 own = lane < crews
                                   ? *(float2 *)(memory + staged_sums((lane << me.crew_log2) + from, r % 16))
                                   : float2{-INFINITY, 0};
            const row_target target = unit_rows()[r].target;
            partial<QUADS> x = {{}, max_of_lanes(own.x, 1, 8)};
            const float weight = rapt_split_weight(own.x, x.row_max, d.a.factor),
                        sum = __fmul_rn(weight, own.y);
            int at = staged(from, r % 16, 4 * lane);
#pragma unroll 1
            for (int crew = 0; crew < crews; crew++, at += 64 * F::COLUMNS << me.crew_log2) {
                const float by = __shfl_sync(FULL_WARP, weight, crew, 8);
                x.row_sum = __fadd_rn(x.row_sum, __shfl_sync(FULL_WARP, sum, crew, 8));
#pragma unroll
                for (int i = 0; i < QUADS; i++)
                    add_weighted(x.o[i], by,
                                 *(float4 *)(memory + (at ^ i % 2 * 128) + i % WARP_QUADS / 2 * 256 +
                                             i / WARP_QUADS * 64 * F::COLUMNS));
            }
            if (wanted != r)
                continue;
            if (partial_at < 0) {
                write_quads(d.a, target, lane, 8, x, d.a.factor);
                continue;
            }
            partial_head *row = partial_row(d.a, partial_at + r);
#pragma unroll
            for (int i = 0; i < QUADS; i++)
                if (32 * i < d.a.p.cache.dim_v - 4 * lane)
                    __stwb((float4 *)(row + 1) + lane + 8 * i, x.o[i]);
            if (lane == 0)
                *row = {{x.row_max, x.row_sum}, target};
        }
    }

    // Fills the ring. Loads return in order, so a step's page ids are asked for before the copies of the step
    // before it.
    METHOD void start(slots_ahead &slots, bool &has_waited) const {
        cache_slot(&steps)[MAX_STAGES] = slots.steps;
        if (d.schedule.splits && !e.keys.begin && !e.s.k_start && e.s.row == e.s.index && !d.a.p.tree.width) {
#pragma unroll
            for (int step = 0; step < MAX_STAGES; step++)
                if (j.first_key + key_distance<F>(d, offset_of_lane<F>(step)) >= e.keys.end)
                    steps[step].offset = -1;
        } else {
#pragma unroll
            for (int step = 0; step < MAX_STAGES; step++)
                steps[step] = find(step);
        }
        if (!has_waited) {
#pragma unroll 1
            for (int step = 0; step < 2; step++)
                prefetch_keys<F>(d.a, step ? steps[1] : steps[0], j.kv_head);
            pdl_wait_and_launch_dependents();
            has_waited = true;
        }
        slots.bad.offset = -1;
#pragma unroll 1
        for (int step = 0; step < steps_ahead(); step++) {
            if (step == 0)
                load_queries();
            load(step, step, steps[0], slots.bad);
            cp_async_commit();
            steps[0] = steps[1], steps[1] = steps[2];
        }
        if ((int)threadIdx.x < ((j.rows + 15) & ~15))
            describe_row((int)threadIdx.x);
    }

    METHOD void run(slots_ahead &slots, const destination &to) const {
        const role me = role_of_warp();
        const bool has_rows = 16 * me.row_tile < j.rows;
        softmax_state state = new_softmax();
        queries q;
        outputs o;
        clear(o[0]);
#pragma unroll 1
        for (int step = 0, stage = 0, refilled = steps_ahead(); step * step_keys() < j.keys; step++) {
#pragma unroll 1
            for (int phase = 0; phase < 2; phase++) {
                if (phase == loads_late()) {
                    d.stages == MAX_STAGES ? cp_async_wait<MAX_STAGES - 2>() : cp_async_wait<0>();
                    if (F::IS_FP8 && step == 0)
                        prepare_fp8_queries();
                    __syncthreads(); // all wait for this step's copies and the last step's readers
                } else {
                    const cache_slot slot = slots.steps[0];
                    slots.steps[0] = find(step + steps_ahead() + 1);
                    load(step + steps_ahead(), refilled, slot, slots.bad);
                    cp_async_commit();
                }
            }
            if constexpr (F::Q_IN_REGISTERS) {
                if (step == 0 && has_rows) {
#pragma unroll
                    for (int i = 0; i < F::DIM / 16; i++)
                        ldmatrix(q[i][0], q_cursor(me).at(0, 2 * i));
                }
            }
            const int first = step * step_keys(), end = has_rows ? rapt_min(step_keys(), j.keys - first) : 0;
            const int span = F::TAKES_PAIRS && me.crew_log2 ? 2 * KEYS : KEYS;
#pragma unroll 1
            for (int offset = me.crew * span; offset < end; offset += me.crews * span) {
                const uint32_t tile = shared_address(memory) + stage * stage_bytes() + offset * F::KEY_BYTES;
                if (span > KEYS && offset + KEYS < end)
                    compute<F::TAKES_PAIRS ? 2 : 1>(o, state, q, me, tile, first + offset);
                else
                    compute<1>(o, state, q, me, tile, first + offset);
            }
            stage = stage + 1 == d.stages ? 0 : stage + 1;
            refilled = refilled + 1 == d.stages ? 0 : refilled + 1;
        }
        // The output waits for the ring's readers, and all learn of any warp's bad page.
        const bool is_poisoned = __syncthreads_or(slots.bad.offset >= 0);
        stage_output(o, state, me, is_poisoned);
        __syncthreads(); // all wait for every crew's output
        finish(me, to.partial_at);
        if (is_poisoned)
            check_slot(d.a, e.s.index, slots.bad);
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
    const int warp = warp_id();
    const static_place place = static_place_of(d);
    bool has_waited = !d.follows_append, has_padding = false;
    slots_ahead slots = {};
    if (has_waited)
        pdl_wait_and_launch_dependents();
    else
        see_finished_kernels();
    if (!d.schedule.splits) {
        prefetch_table(p, (int)blockIdx.x, (int)threadIdx.x);
        if (threadIdx.x == 0) // an empty job, in which the scheduler finds the first
            c.jobs[0].keys = 0, c.jobs[0].ends_run = false;
        find_run<F>(d, c.at, memory);
    } else {
        guess_slots<F>(d, place, slots);
        if (is_scheduler()) {
            c.at.shared_units = 0, c.jobs[0] = static_job<F>(d, place);
        } else if (warp == 0) {
            const rapt_range owned = rapt_owned_tokens(&p.queries, p.batch);
            has_padding = owned.end - owned.begin < p.queries.count;
        }
    }

#pragma unroll 1
    for (int parity = 0;; parity ^= 1) {
        __syncthreads(); // all wait for the job, and the writers of shared memory for the last job's readers
        const job &j = c.jobs[parity];
        const split<F> s = {d, j, j.e, memory, p.tree.width && j.keys ? tree_of_sequence(p, j.e.s) : 0, warp};
        if (j.keys)
            s.start(slots, has_waited);
        if (is_scheduler()) { // while the first keys are on their way
            if (j.keys)
                c.to = place_result<F>(d, c.at, j);
            if (!j.ends_run)
                next_job<F>(d, c.at, j, c.jobs[parity ^ 1]);
        }
        if (j.keys)
            s.run(slots, c.to);
        if (d.schedule.segment_step && j.keys && j.ends_segments) {
            __syncthreads(); // all wait for the last segment's partial result
            combine_unit(d.a, c.to.note);
        }
        if (j.ends_run)
            break;
    }

    if (!has_waited)
        pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int i = is_scheduler() ? c.at.shared_units : 2; i < d.block_notes; i++)
        notes_of_block(d)[i].items.end = 0;
    // Without a combining kernel, this falls to each sequence's first block.
    if (warp == 0 && !place.unit && (has_padding || !c.jobs[0].keys))
        fill_empty_rows(d.a, place.sequence, p.batch);
}

// A block for each note that a decode block may leave, unless the multiprocessors are limited. The first
// `fillers` start beside the decode kernel, and fill what no other kernel writes before the wait.
static __global__ void __maxnreg__(88)
    rapt_combine_kernel(const __grid_constant__ attention_params a, int notes, int fillers) {
    pdl_launch_dependents();
    if (threadIdx.x < 32 && (int)blockIdx.x < fillers) {
        see_finished_kernels();
        fill_empty_rows(a, (int)blockIdx.x, fillers);
    }
    pdl_wait();
#pragma unroll 1
    for (int i = (int)blockIdx.x; i < notes; i += (int)gridDim.x) {
        const split_note note = ((const split_note *)a.scratch->notes)[i];
        if (note.items.end)
            combine_unit(a, note);
    }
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

// A static schedule's blocks have one unit.
static int block_notes(const rapt_decode_schedule &s) {
    return s.splits ? s.splits > 1 : 2;
}

cudaError_t launch_decode(const attention_params &a, const launch_site &site) {
    const rapt_route &r = site.route;
    const rapt_decode_schedule &s = r.schedule;
    const decode_params d = {a,
                             s,
                             rapt_divisor_of(s.team_size),
                             rapt_divisor_of(rapt_max(s.splits, 1)),
                             rapt_divisor_of(rapt_max(s.sequence_teams, 1)),
                             prefix_memory_of(a, r),
                             r.decode.stages,
                             r.side_by_side_percent,
                             block_notes(s),
                             r.decode.stages == MAX_STAGES && r.decode.warps >= 4 ? r.decode.warps / 2 : 0,
                             rapt_max(s.splits, 1),
                             a.p.append && a.p.batch && a.p.appended.count};
    return specialise<decode_launcher, 64, 128, 192, 256, RAPT_LATENT_DIM>(a.p.q.dtype, r.decode.dim, d, site);
}

cudaError_t launch_combine(const attention_params &a, const launch_site &site) {
    const rapt_decode_schedule &s = site.route.schedule;
    const int notes = block_notes(s) * s.teams * s.team_size, fillers = rapt_min(notes, site.gpu.usable);
    const int rows =
        rapt_min(site.route.prefix_bytes ? INT32_MAX : rapt_min(a.p.max_q_len, s.short_len) * a.p.group,
                 1 << s.rows_log2);
    // Enough for one pass over a block's items, with two splits for each thread.
    const int threads = rapt_min(rapt_round_up(rows * a.p.cache.dim_v / 16 + 1, 32), 384);
    launch_site own = site;
    // With a limit it would wait on the multiprocessors that are to stay free.
    own.starts_early = site.gpu.usable == site.gpu.multiprocessors;
    return launch<rapt_combine_kernel>(own, own.starts_early ? notes : fillers, threads, 0, a, notes, fillers);
}
