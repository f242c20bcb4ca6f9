/* The decode kernel's blocks and schedule, by the cost model of costs.h. */
#include "plan/append.h"
#include "plan/new_rows.h"
#include "plan/records.h"
#include "plan/route/softmax.h"
#include "plan/schedule/append.h"

#include <math.h>

enum {
    MAX_WORKER_BLOCKS = 8,
    MIN_WORKERS = 4,
    LEAST_SHARE_BYTES = 16 * RAPT_KIB,
    /* With this many heads for each multiprocessor, stream-K pays more for changing work tiles than for smaller
       blocks. */
    PAIRED_DEPTH = 2,
    MOST_RESIDENT = 4,       /* blocks on a multiprocessor */
    LEAST_BUSY_PERCENT = 75, /* of the multiprocessors, or the work tiles get fewer rows */
    /* Prompts get a block for each work tile if that makes so many waves, and their padded batch is at most so
       many times their tokens. */
    LEAST_PROMPT_WAVES = 2,
    MOST_PADDING = 4,
    LEAST_ALIGNED_PERCENT = 96,
    LIGHT_WARPS = 8,
    LINE_BYTES = 128,
    MOST_MMA_ROWS = 32, /* of a KV head, past which mma.sync is the limit */
    LEAST_TALL_KEYS = 3072,
    LEAST_FLYING_BYTES = 32 * RAPT_KIB /* on their way to a multiprocessor; more only makes memory less fair */
};

static bool is_tall(const rapt_launch *l) {
    return l->kernel == RAPT_SM90_DECODE;
}

static const rapt_decode_costs *const costs = &rapt_costs_of_decode;

/* In order of preference; `blocks` are those on a multiprocessor. */
static const struct {
    int blocks, warps, stages;
} block_shapes[] = {
    {.blocks = 4, .warps = 2, .stages = 3}, {.blocks = 2, .warps = 4, .stages = 3},
    {.blocks = 2, .warps = 4, .stages = 2}, {.blocks = 1, .warps = 8, .stages = 3},
    {.blocks = 1, .warps = 8, .stages = 2}, {.blocks = 1, .warps = 4, .stages = 3},
    {.blocks = 1, .warps = 4, .stages = 2}, {.blocks = 1, .warps = 2, .stages = 3},
    {.blocks = 1, .warps = 2, .stages = 2},
};

bool rapt_fit_decode_block(int blocks, rapt_launch *l, const rapt_attention *p, const rapt_gpu *gpu) {
    if (l->appends) {
        const int slots_log2 = rapt_new_slots_log2(p);
        l->new_rows_at = l->shared_bytes, l->shared_bytes += rapt_new_rows_bytes(p, l->dim);
        l->new_slots_at = slots_log2 ? l->shared_bytes : 0;
        l->shared_bytes += slots_log2 ? RAPT_NEW_SLOT_BYTES << slots_log2 : 0;
    }
    return blocks *
               (l->shared_bytes + (is_tall(l) ? RAPT_KIB : RAPT_DECODE_STATIC_BYTES) + RAPT_BLOCK_RESERVE) <=
           rapt_shared_bytes(gpu) + RAPT_BLOCK_RESERVE;
}

int rapt_size_small_block(rapt_launch *l, const rapt_attention *p, int rows, int most, const rapt_gpu *gpu) {
    const rapt_records records = rapt_records_of(p);
    const bool is_lean = l->kernel == RAPT_SMALL_DECODE_LEAN;
    const int tile_bytes = RAPT_SMALL_TILE_KEYS * records.pitch,
              staged_bytes = RAPT_STAGED_ROW_BYTES(rapt_min(l->dim, RAPT_LATENT_DIM_V));
    l->rows = rapt_least_rows_log2(l) == RAPT_MMA_ROWS_LOG2 ? 16 : rapt_min(rows, is_lean ? 16 : 8);
    const int team = rapt_max(rows / l->rows, 1) * RAPT_SMALL_PARTS(l->dim),
              score_bytes =
                  RAPT_SMALL_PARTS(l->dim) > 1 ? RAPT_SMALL_TILE_KEYS * l->rows * (int)sizeof(float) : 0;
    /* Integers leave a warp little to do, and fewer warps leave the kernels before and behind room to wait. */
    const bool is_light =
        is_lean && l->rows == 8 && team == 1 && p->cache.v.format.rotation && rapt_has_runs(p);
    for (int teams = rapt_min(is_light ? LIGHT_WARPS : INT32_MAX,
                              RAPT_SMALL_WARPS(l->dim, l->rows, is_lean && p->q.dtype == RAPT_BFLOAT16)) /
                     team;
         teams; teams--) {
        for (int blocks = rapt_min(most, teams); blocks; blocks--) {
            l->warps = teams / blocks * team;
            /* Each of a multiprocessor's four schedulers gets as many warps as any other. */
            for (l->stages = teams * tile_bytes < LEAST_FLYING_BYTES ? 3 : 2;
                 l->stages >= 2 && teams % blocks == 0 && (teams * team % 4 == 0 || teams * team < 4);
                 l->stages--) {
                l->ring_bytes = teams / blocks * rapt_max(l->stages * tile_bytes, rows * staged_bytes);
                l->shared_bytes =
                    l->ring_bytes + rows * (records.q_pitch + RAPT_RECORD_ROW_BYTES) + l->warps * score_bytes;
                if (rapt_fit_decode_block(blocks, l, p, gpu))
                    return blocks;
            }
        }
    }
    return 0;
}

int rapt_least_rows_log2(const rapt_launch *l) {
    return RAPT_MMA_ROWS_LOG2 -
           (rapt_is_small_decode(l) && l->dim > RAPT_PANEL_COLUMNS && l->dim < RAPT_LATENT_DIM);
}

static int tile_keys_of(const rapt_launch *l, int bits) {
    return is_tall(l) ? RAPT_TALL_TILE_KEYS(l->dim) : RAPT_DECODE_TILE_KEYS(l->dim, bits);
}

/* Sizes a decode block for work tiles of `rows`, and returns how many fit on a multiprocessor: `most`, or
 * fewer. Of several small blocks, one reads while another changes work tiles. */
static int size_decode_block(rapt_launch *l, const rapt_attention *p, int rows, int most, const rapt_gpu *gpu) {
    if (rapt_is_small_decode(l))
        return rapt_size_small_block(l, p, rows, most, gpu);
    const int bits = p->cache.v.format.bits;
    const int warp_bytes = RAPT_DECODE_WARP_KEYS(l->dim, bits) * RAPT_DECODE_KEY_BYTES(l->dim, bits, l->scaled),
              row_bytes = RAPT_HALF_BYTES * l->dim + RAPT_DECODE_ROW_BYTES;
    const int least_warps =
        is_tall(l) ? 4 : (rows >> RAPT_MMA_ROWS_LOG2) * (l->dim > RAPT_MAX_PREFILL_DIM ? 2 : 1);
    for (size_t i = 0; i < sizeof block_shapes / sizeof *block_shapes; i++) {
        l->warps = block_shapes[i].warps, l->stages = block_shapes[i].stages;
        const int stage_bytes = l->warps * warp_bytes;
        /* A tall work tile has two stages, whatever the others have. */
        l->shared_bytes = is_tall(l) ? rapt_max(l->stages * stage_bytes + (row_bytes << RAPT_MMA_ROWS_LOG2),
                                                2 * stage_bytes + (row_bytes << RAPT_WGMMA_ROWS_LOG2))
                                     : l->stages * stage_bytes + rows * row_bytes;
        if (block_shapes[i].blocks <= most && l->warps >= least_warps &&
            rapt_fit_decode_block(block_shapes[i].blocks, l, p, gpu))
            return block_shapes[i].blocks;
    }
    return 0;
}

static int rows_log2_for(const rapt_launch *l, int rows) {
    return rapt_min(rapt_max(rapt_ceil_log2(rows), rapt_least_rows_log2(l)), RAPT_WGMMA_ROWS_LOG2);
}

/* A way to run a batch, and the terms of its time in microseconds. */
typedef struct choice {
    rapt_launch launch;
    int resident, rows_log2, work_tiles, splits; /* `work_tiles` are a sequence's; stream-K has no `splits` */
    double rate, start, combining;               /* of a block */
    double shared_rate;                          /* of all the blocks on a multiprocessor */
    double time;
    rapt_merger merger;
} choice;

static void price_block(choice *c, const rapt_attention *p, int rows) {
    const int warps = c->launch.warps, elements = rapt_min(rows, 1 << c->rows_log2) * p->cache.dim_v;
    if (rapt_is_small_decode(&c->launch)) {
        const rapt_records records = rapt_records_of(p);
        const double element_bytes =
            (double)(records.k.room + records.v.room) / (p->cache.dim + p->cache.dim_v);
        const int row_groups = (1 << c->rows_log2) / c->launch.rows;
        c->shared_rate = costs->unpacking_rate * element_bytes / row_groups;
        c->rate = fmin(warps * costs->team_rate / row_groups, c->shared_rate);
    } else {
        /* A multiprocessor asks for a line at a time, however little of it a row of codes is. */
        const bool has_codes = p->cache.v.format.is_quantised && c->launch.dim <= RAPT_MAX_PREFILL_DIM;
        const double filled = has_codes ? fmin(rapt_key_bytes(p) / (2 * LINE_BYTES), 1) : 1;
        const int groups = is_tall(&c->launch) ? warps : warps << RAPT_MMA_ROWS_LOG2 >> c->rows_log2;
        c->shared_rate = has_codes ? filled * costs->line_rate : INFINITY;
        c->rate = fmin(fmin(warps * filled * costs->warp_rate, c->shared_rate),
                       groups * (has_codes ? costs->widening_rate : costs->warp_group_rate));
    }
    /* A team starts by itself, while the other kernel's warps wait for each other. */
    const double together = warps * costs->per_warp + costs->per_row * (1 << c->rows_log2) / warps;
    c->start = costs->start + !rapt_is_small_decode(&c->launch) * together + elements * costs->per_element;
    c->combining = costs->per_split + (int)sizeof(float) * elements * costs->per_partial_byte;
}

static double merging_factor(const choice *c) {
    return rapt_is_small_decode(&c->launch) || c->launch.appends ? 1 : costs->plain_merging;
}

static double combining_time(const choice *c, const rapt_gpu *gpu, int blocks) {
    return rapt_architecture_of(gpu)->launch_ns / 1e3 +
           (rapt_is_small_decode(&c->launch) ? costs->small_combining : 0) + blocks * c->combining;
}

/* The same for the last block of a work tile, whose threads each load some splits of eight columns at a time.
 */
static double merging_time(const choice *c, const rapt_attention *p, int rows, int splits) {
    const int items = rapt_min(rows, 1 << c->rows_log2) * (p->cache.dim_v >> 3);
    const int rounds = rapt_ceil_div(items * rapt_ceil_div(splits, RAPT_MERGE_BATCH), 32 * c->launch.warps);
    return (costs->merging + costs->per_merge * rounds) * merging_factor(c);
}

/* For a static schedule, and gives its time. A step that appends is one kernel unless that costs too much. */
static double choose_merger(choice *c, const rapt_attention *p, const rapt_gpu *gpu, int rows,
                            bool is_cluster) {
    const int blocks = c->work_tiles * p->batch * c->splits;
    const double merging = merging_time(c, p, rows, c->splits), combining = combining_time(c, gpu, blocks),
                 limit = combining + c->launch.appends * costs->one_launch;
    c->merger = RAPT_COMBINING_KERNEL;
    if (c->splits == 1)
        return 0;
    if (is_cluster) {
        c->merger = RAPT_OWN_CLUSTER;
        return costs->cluster_merge * merging_factor(c) + blocks * c->combining;
    }
    if (merging > limit)
        return limit;
    c->merger = RAPT_LAST_BLOCK;
    return fmin(merging, (merging + combining) / 2); /* a step would rather pay that than have fewer blocks */
}

/* The static schedule that is fastest, or stream-K. The host knows only a bound on the lengths, which in a
 * captured graph is loose. So a static schedule counts only if even one sequence at that bound, with all the
 * others empty, loses little by it. */
static choice choose_schedule(const rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu, int rows) {
    const int sms = gpu->multiprocessors,
              area_rows = r->decode_bytes / rapt_partial_row_bytes(&r->decode, p->cache.dim_v);
    const double bytes = rapt_head_bytes(p), heads = (double)p->batch * p->cache.kv_heads;
    const double expected = costs->mean_length * bytes * heads, memory_rate = rapt_memory_rate(gpu);
    choice c = {r->decode, .rows_log2 = rows_log2_for(&r->decode, rows)};
    while (!size_decode_block(&c.launch, p, 1 << c.rows_log2, 1, gpu) &&
           c.rows_log2 > rapt_least_rows_log2(&c.launch))
        c.rows_log2--;
    price_block(&c, p, rows);
    choice best = c;
    /* Stream-K evens out sequences, so a single one has nothing to gain from it. */
    best.time = p->batch == 1 ? INFINITY
                              : c.start + costs->planning + costs->per_work_tile * heads / sms +
                                    expected / fmin(memory_rate, sms * c.rate) + combining_time(&c, gpu, sms);
    for (; c.rows_log2 >= rapt_least_rows_log2(&c.launch) && heads * rows < RAPT_MAX_SIZE; c.rows_log2--) {
        c.work_tiles = rapt_ceil_div(rows, 1 << c.rows_log2) * p->cache.kv_heads;
        const int work_tiles = c.work_tiles * p->batch,
                  room = rapt_min(area_rows >> c.rows_log2, RAPT_MAX_DECODE_BLOCKS);
        for (int most = MOST_RESIDENT; most && work_tiles; most = rapt_min(c.resident, most) / 2) {
            c.resident = size_decode_block(&c.launch, p, 1 << c.rows_log2, most, gpu);
            if (!c.resident)
                break;
            price_block(&c, p, rows);
            /* No splits, as many as give each multiprocessor one block or two, or as many as a cluster holds.
             */
            for (int depth = -rapt_has_wgmma(gpu); depth <= (work_tiles > sms ? 0 : rapt_min(c.resident, 2));
                 depth++) {
                const int clustered = rapt_min(rapt_most_clustered(gpu), room) / work_tiles;
                c.splits = rapt_max(depth < 0 ? rapt_min(clustered, RAPT_MOST_CLUSTER_BLOCKS)
                                              : rapt_min(depth * sms, room) / work_tiles,
                                    1);
                const int blocks = work_tiles * c.splits, later_waves = (blocks - 1) / (c.resident * sms);
                const int neighbours = rapt_min(rapt_ceil_div(blocks, sms), c.resident);
                const double alone = bytes / (c.splits * c.rate),
                             split = fmax(alone, bytes * neighbours / (c.splits * c.shared_rate));
                const double merge = choose_merger(&c, p, gpu, rows, depth < 0);
                c.time = merge + fmax((c.start + split) * (1 + later_waves * costs->mean_length),
                                      c.start + expected / memory_rate + costs->straggling * split);
                if (c.time < best.time && alone - bytes * p->cache.kv_heads / memory_rate < costs->regret)
                    best = c;
            }
        }
    }
    return best;
}

/* Slightly fewer workers, if the shares then end with the work tiles where those are about equally long. Over a
 * small cache a block that changes work tiles loses time that it cannot make up. */
static int aligned_workers(int workers, int64_t work_tiles) {
    const int64_t each = (work_tiles + workers - 1) / workers;
    const int64_t aligned = !work_tiles         ? 0
                            : each == 1         ? workers / work_tiles * work_tiles
                            : work_tiles % each ? 0
                                                : work_tiles / each;
    return 100 * aligned >= (int64_t)LEAST_ALIGNED_PERCENT * workers ? (int)aligned : workers;
}

/* A work tile has few splits if the batch is even, and as many as there are workers if one sequence is all. */
static rapt_merger merger_of_stream_k(const rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu,
                                      int rows) {
    const rapt_decode_schedule *d = &r->schedule;
    choice c = {r->decode, .rows_log2 = d->rows_log2};
    price_block(&c, p, rows);
    const int most = rapt_ceil_div(d->workers, d->head_groups) + 1;
    const double combining =
        combining_time(&c, gpu, d->workers * d->worker_blocks) + c.launch.appends * costs->one_launch;
    return !r->prefix_bytes && merging_time(&c, p, rows, most / rapt_max(p->batch, 1) + 1) <= combining &&
                   merging_time(&c, p, rows, most) <= combining + costs->merging_regret
               ? RAPT_LAST_BLOCK
               : RAPT_COMBINING_KERNEL;
}

void rapt_form_workers(rapt_decode_schedule *d, const rapt_attention *p, int blocks, int tile_bytes,
                       const rapt_gpu *gpu) {
    d->overhead = rapt_ceil_div(rapt_architecture_of(gpu)->overhead_bytes, tile_bytes);
    d->least_share = rapt_ceil_div(LEAST_SHARE_BYTES, tile_bytes);
    blocks = gpu->usable < gpu->multiprocessors ? rapt_min(blocks, gpu->usable) : blocks;
    d->worker_blocks = MAX_WORKER_BLOCKS;
    while (d->worker_blocks > 1 &&
           (p->cache.kv_heads % d->worker_blocks || blocks / d->worker_blocks < MIN_WORKERS))
        d->worker_blocks--;
    d->head_groups = p->cache.kv_heads / d->worker_blocks;
    d->workers = blocks / d->worker_blocks;
}

/* Under batch invariance no work tile is split, and a block's shape depends on the cache and the heads alone.
 */
static void schedule_stream_k(rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu, int rows) {
    rapt_decode_schedule *d = &r->schedule;
    const int bits = p->cache.v.format.bits;
    const bool is_small = rapt_is_small_decode(&r->decode), is_limited = gpu->usable < gpu->multiprocessors;
    const int area_rows = p->batch_invariant
                              ? RAPT_MAX_SIZE
                              : r->decode_bytes / rapt_partial_row_bytes(&r->decode, p->cache.dim_v) / 2;
    const int64_t depth = (int64_t)p->batch * p->cache.kv_heads / gpu->multiprocessors;
    const bool pairs = !p->batch_invariant && !r->side_by_side_percent && !is_limited &&
                       (r->prefix_bytes || depth >= PAIRED_DEPTH - is_small);
    int blocks = 0;
    d->rows_log2 = p->batch_invariant
                       ? RAPT_MMA_ROWS_LOG2
                       : rapt_max(rows_log2_for(&r->decode, rows),
                                  r->prefix_bytes ? RAPT_WGMMA_ROWS_LOG2 - (pairs && !is_tall(&r->decode)) : 0);
    /* Tall work tiles read the keys less often, as long as their partial results leave room for enough blocks.
     */
    for (;; d->rows_log2--) {
        const int room = rapt_min(area_rows >> d->rows_log2, RAPT_MAX_DECODE_BLOCKS);
        const int most = !pairs || room < 2 * gpu->multiprocessors                            ? 1
                         : is_small && depth > PAIRED_DEPTH && room == RAPT_MAX_DECODE_BLOCKS ? MOST_RESIDENT
                                                                                              : 2;
        blocks = rapt_min(size_decode_block(&r->decode, p, 1 << d->rows_log2, most, gpu) * gpu->multiprocessors,
                          room);
        if (d->rows_log2 == rapt_least_rows_log2(&r->decode) ||
            100 * blocks >= LEAST_BUSY_PERCENT * gpu->multiprocessors)
            break;
    }
    const int tile_bytes = is_small
                               ? RAPT_SMALL_TILE_KEYS * rapt_records_of(p).pitch
                               : tile_keys_of(&r->decode, bits) * RAPT_DECODE_DATA_BYTES(r->decode.dim, bits);
    d->area_rows = 1 << d->rows_log2;
    d->whole_teams = !p->batch_invariant ? 0
                     : is_small
                         ? r->decode.warps * r->decode.rows / RAPT_SMALL_PARTS(r->decode.dim) >> d->rows_log2
                         : r->decode.warps * RAPT_DECODE_WARP_KEYS(r->decode.dim, bits) /
                               RAPT_DECODE_TILE_KEYS(r->decode.dim, bits);
    d->short_len = r->short_len;
    rapt_form_workers(d, p, blocks, tile_bytes, gpu);
    d->tall_overhead = r->prefix_bytes ? d->overhead + is_tall(&r->decode) * d->overhead / 2 : 0;
    if (is_small)
        d->workers = aligned_workers(d->workers, (int64_t)p->batch * d->head_groups);
    d->merger = p->batch_invariant ? RAPT_LAST_BLOCK : merger_of_stream_k(r, p, gpu, rows);
}

/* Prompts that no prefill kernel takes. With a block for each work tile, each skips the keys that its rows do
 * not see. */
static choice choose_for_prompts(const rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu, int rows) {
    choice c = {r->decode, .rows_log2 = RAPT_WGMMA_ROWS_LOG2};
    while (!size_decode_block(&c.launch, p, 1 << c.rows_log2, 1, gpu) &&
           c.rows_log2 > rapt_least_rows_log2(&c.launch))
        c.rows_log2--;
    c.work_tiles = rapt_ceil_div(rows, 1 << c.rows_log2) * p->cache.kv_heads;
    const int64_t tokens = rapt_total_tokens(&p->queries, p->batch), padded = (int64_t)p->batch * p->max_q_len;
    c.splits = (int64_t)c.work_tiles * p->batch >= LEAST_PROMPT_WAVES * (int64_t)gpu->multiprocessors &&
               padded <= MOST_PADDING * tokens && padded * p->heads <= RAPT_MAX_SIZE;
    return c;
}

/* Every query then comes with its own key, or none does, so that some block reads each new key. */
static bool has_own_keys(const rapt_attention *p) {
    const rapt_indices *queries = &p->queries.offsets, *keys = &p->appended.offsets;
    return !p->append || (p->appended.count == p->queries.count && keys->data == queries->data &&
                          keys->width == queries->width && keys->row == queries->row);
}

static bool is_plain_step(const rapt_attention *p) {
    const bool lists_slots =
        !rapt_new_slots_log2(p) || ((int64_t)p->batch * p->max_q_len <= RAPT_MAX_NEW_SLOTS &&
                                    (int64_t)p->cache.pages * p->cache.page_size < INT32_MAX);
    return lists_slots && !p->cache.latent && !rapt_is_quantised(&p->q) && p->max_q_len <= RAPT_DRAFT_TOKENS &&
           has_own_keys(p) && rapt_changes_vectors(p) && rapt_is_aligned(&p->new_k, RAPT_VECTOR_BYTES) &&
           rapt_is_aligned(&p->new_v, RAPT_VECTOR_BYTES);
}

/* A block stops reading while it changes a work tile's queries and stores its new key and value. Where it does
 * that again and again, one more launch costs less. */
bool rapt_pays_to_append(const rapt_attention *p, const rapt_gpu *gpu, int rows) {
    const double depth = (double)p->batch * p->cache.kv_heads / gpu->multiprocessors;
    return (p->append || rapt_changes_queries(p) || p->gate.dtype) && is_plain_step(p) &&
           (depth <= PAIRED_DEPTH || depth * (rows + 2) <= costs->changed_rows);
}

/* Whether the kernel has a form that does the append kernel's work too. */
static bool can_append(const rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu, int rows) {
    rapt_launch l = r->decode;
    l.appends = true;
    const bool has_form =
        l.kernel == RAPT_DECODE_LEAN
            ? l.dim == 1 << rapt_ceil_log2(l.dim) && l.dim <= RAPT_MAX_PREFILL_DIM
            : l.kernel == RAPT_SMALL_DECODE_LEAN && p->q.dtype == RAPT_BFLOAT16 &&
                  l.dim <
                      (rows_log2_for(&l, rows) < RAPT_MMA_ROWS_LOG2 ? RAPT_LATENT_DIM : RAPT_MAX_PREFILL_DIM);
    return has_form && !r->prefill.kernel && !r->prefix_bytes &&
           size_decode_block(&l, p, 1 << rapt_least_rows_log2(&l), 1, gpu);
}

/* A tall work tile takes longer to start, which a prefix makes up for only if it can be long. */
static bool prefers_tall(const rapt_route *r, const rapt_attention *p, int rows) {
    return p->q.dtype == RAPT_BFLOAT16 && !r->decode.appends && r->decode.dim > RAPT_PANEL_COLUMNS &&
           (r->prefix_bytes ? p->capacity >= LEAST_TALL_KEYS : rows > MOST_MMA_ROWS);
}

void rapt_schedule_decode(rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu) {
    const int rows = rapt_min(p->max_q_len, r->short_len) * p->group;
    const bool is_free =
        !p->batch_invariant && !r->prefix_bytes && !r->prefill.kernel && gpu->usable == gpu->multiprocessors;
    r->decode.appends = rapt_pays_to_append(p, gpu, rows) && can_append(r, p, gpu, rows);
    const rapt_launch usual = r->decode,
                      tall = rapt_choose_kernel(RAPT_ROLE_TALL_DECODE, r->features, usual.dim, gpu);
    if (tall.kernel && prefers_tall(r, p, rows))
        r->decode = tall;
    if (p->gate.dtype && r->decode.kernel == RAPT_DECODE_LEAN &&
        !r->decode.appends) /* only that form of it has the gate */
        r->decode.kernel = RAPT_DECODE;
    choice c = is_free && r->short_len == RAPT_MAX_SIZE && p->max_q_len > RAPT_DRAFT_TOKENS
                   ? choose_for_prompts(r, p, gpu, rows)
                   : (choice){.splits = 0};
    if (is_free && !c.splits)
        c = choose_schedule(r, p, gpu, rows);
    if (c.splits && c.rows_log2 < RAPT_WGMMA_ROWS_LOG2 && is_tall(&r->decode) && !p->gate.dtype) {
        r->decode = usual; /* which starts sooner */
        c = choose_schedule(r, p, gpu, rows);
    }
    if (!c.splits) {
        schedule_stream_k(r, p, gpu, rows);
        return;
    }
    r->decode = c.launch;
    r->schedule = (rapt_decode_schedule){.short_len = r->short_len,
                                         .rows_log2 = c.rows_log2,
                                         .worker_blocks = 1,
                                         .head_groups = p->cache.kv_heads,
                                         .workers = c.work_tiles * c.splits * p->batch,
                                         .splits = c.splits,
                                         .sequence_workers = c.work_tiles * c.splits,
                                         .area_rows = 1 << c.rows_log2,
                                         .by_splits = rapt_divisor_of(c.splits),
                                         .merger = c.merger};
}
