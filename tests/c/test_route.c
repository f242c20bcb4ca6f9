/* On five GPUs, every legal problem gets kernels that declare all of its features and fit. */
#include "check.h"
#include "plan/arguments.h"
#include "plan/features.h"
#include "plan/recent.h"
#include "plan/route.h"
#include "plan/schedule/key_chunks.h"

#include <string.h>

static const rapt_gpu gpus[] = {
    {80, 108, 163 << 10, true}, /* A100 */
    {89, 142, 99 << 10, true},  /* L40S */
    {90, 132, 227 << 10, true}, /* H100 */
    {90, 78, 227 << 10, true},  /* H20 */
    {120, 170, 99 << 10, true}, /* RTX 5090 */
};

static _Alignas(16) char memory[32];
static int reached[RAPT_KERNEL_IDS];

static bool rarely(void) {
    return random_int(0, 7) == 0;
}

static rapt_view view(int dtype) {
    return (rapt_view){memory + (random_int(0, 39) ? 0 : 2), random_int(0, 39) ? 1 << 20 : INT64_C(1) << 41,
                       4096, 1024, dtype};
}

static rapt_indices maybe_indices(bool exist) {
    return (rapt_indices){.width = exist ? 4 : 0};
}

static rapt_kv small_side(int dtype, int dim, bool is_usual) {
    rapt_kv kv = rapt_kv_of(view(dtype));
    const bool is_integer = rapt_format_has(dtype, RAPT_ROTATED);
    kv.format.rotation = is_integer ? 16 : 0;
    kv.scales.rows = view(is_integer              ? RAPT_FLOAT32
                          : is_usual || !rarely() ? RAPT_FLOAT8_E4M3
                                                  : RAPT_FLOAT8_E8M0);
    kv.scales.step = rapt_dtype_bytes(kv.scales.rows.dtype);
    kv.scales.width = !is_usual                ? ONE_OF(16, 32, dim)
                      : !is_integer            ? 16
                      : dim == RAPT_LATENT_DIM ? RAPT_LATENT_GROUP
                                               : dim;
    return kv;
}

static void make_small(rapt_cache *c) {
    const int k = ONE_OF(RAPT_INT8, RAPT_UINT8, RAPT_FLOAT4_E2M1X2);
    c->dim = rapt_round_up(c->dim, 32), c->dim_v = rapt_round_up(c->dim_v, 32);
    c->k = small_side(k, c->dim, !rarely());
    c->v = c->latent ? c->k : rarely() ? c->v : small_side(rarely() ? RAPT_UINT8 : k, c->dim_v, !rarely());
}

static rapt_attention random_attention(void) {
    const int dtype = ONE_OF(RAPT_FLOAT16, RAPT_BFLOAT16, RAPT_BFLOAT16, RAPT_FLOAT32);
    const int cached = dtype != RAPT_FLOAT32 && rarely() ? RAPT_FLOAT8_E4M3 : dtype;
    const int dim = ONE_OF(64, 96, 128, 192, 256, 576, 8 * random_int(1, 72), random_int(1, 576));
    const int dim_v = ONE_OF(dim, dim, rapt_min(dim, 512), 8 * random_int(1, 72));
    rapt_attention p = {.batch = ONE_OF(0, 1, 2, random_int(1, 400), 100000),
                        .group = ONE_OF(1, 4, 7, 16, 128),
                        .q = view(dtype),
                        .out = view(dtype),
                        .max_q_len = ONE_OF(0, 1, 1, 4, 7, 64, 3000),
                        .cache = {rapt_kv_of(view(cached)), rapt_kv_of(view(cached)), 1000, ONE_OF(1, 16, 528),
                                  ONE_OF(1, 2, 8, 11, 40), dim, dim_v, dim_v < dim && !rarely()},
                        .capacity = ONE_OF(0, 100, 2048, 1 << 17, RAPT_MAX_SIZE),
                        .append = rarely(),
                        .rotary.pairs = rarely(),
                        .table = maybe_indices(!rarely()),
                        .row_of = maybe_indices(rarely()),
                        .leftpad = maybe_indices(rarely()),
                        .key_offsets = maybe_indices(rarely()),
                        .tree = maybe_indices(rarely()),
                        .queries.offsets = maybe_indices(ONE_OF(0, 1)),
                        .mask = {ONE_OF(RAPT_MAX_SIZE, 100), ONE_OF(RAPT_MAX_SIZE, 0), rarely() * 500},
                        .scale = rarely() ? -1 : 1,
                        .softcap = rarely(),
                        .slopes.data = rarely() ? memory : NULL,
                        .batch_invariant = rarely()};
    if (cached == RAPT_FLOAT8_E4M3 && rarely())
        p.q.dtype = cached;
    if (cached == RAPT_FLOAT8_E4M3 && rarely())
        p.cache.v.scales.width = p.cache.k.scales.width = ONE_OF(32, 128, 24, dim);
    if (p.q.dtype == dtype && rarely())
        make_small(&p.cache);
    else if (rarely()) {
        p.qv = p.q, p.cache.latent = false, p.cache.dim = ONE_OF(64, 64, 32, dim);
        const int k_dtype = ONE_OF(cached, dtype);
        p.cache.k.rows.dtype = k_dtype, p.cache.k.format = rapt_kv_of(p.cache.k.rows).format;
    }
    p.heads = p.group * p.cache.kv_heads;
    p.queries.count = p.max_q_len + (p.queries.offsets.width ? p.batch : 0);
    if (!p.qv.dtype && p.q.dtype == dtype && rarely())
        p.append = true, p.appended = p.queries, p.new_k = p.new_v = p.q;
    p.shared_prefix = !p.batch_invariant && rarely();
    p.places_trees = p.tree.width && (p.max_q_len > RAPT_MAX_TREE_SIZE || p.mask.left < RAPT_MAX_SIZE ||
                                      p.mask.chunk || p.slopes.data);
    if (!p.queries.offsets.width && rarely())
        p.bias.rows = view(ONE_OF(RAPT_BOOL, RAPT_FLOAT32));
    if (rarely())
        p.chosen = (rapt_chosen){.count = ONE_OF(0, 16, 2048), .block = ONE_OF(1, 128)},
        p.batch = rapt_min(p.batch, 40);
    return p;
}

static void check_launch(const rapt_route *r, const rapt_launch *l, const rapt_gpu *gpu, int dim) {
    if (!l->kernel)
        return;
    reached[l->kernel]++;
    const rapt_features features =
        l == &r->prefill && r->decode.kernel ? rapt_prefill_features(r) : r->features;
    CHECK(!(features & ~l->features) && l->dim >= dim);
    CHECK(l->shared_bytes <= (gpu->family == RAPT_FAMILY_MMA ? 99 << 10 : gpu->shared_bytes));
    if ((l->kernel >= RAPT_SM90_DECODE && l->kernel <= RAPT_SM90_COMPRESSED) || l->kernel == RAPT_SM90_SELECT ||
        l->kernel == RAPT_SM90_FP8_SELECT || l->kernel == RAPT_SM90_DELTA_CHUNKED)
        CHECK(gpu->capability == 90 && gpu->family == RAPT_FAMILY_BEST);
}

static void check_schedule(const rapt_attention *p, const rapt_route *r, const rapt_gpu *gpu) {
    const rapt_decode_schedule *d = &r->schedule;
    const int64_t blocks = (int64_t)d->workers * d->worker_blocks;
    CHECK(d->workers > 0 && blocks <= INT32_MAX && d->worker_blocks * d->head_groups == p->cache.kv_heads);
    if (rapt_is_small_decode(&r->decode)) {
        const int team = (1 << d->rows_log2) / r->decode.rows * RAPT_SMALL_PARTS(r->decode.dim);
        CHECK(team && r->decode.warps && r->decode.warps % team == 0 && r->decode.stages >= 2);
        CHECK(team == 1 || r->decode.warps / team < 16); /* each team has a named barrier */
    } else {
        CHECK(16 * r->decode.warps >= (r->decode.dim > RAPT_MAX_PREFILL_DIM ? 2 : 1) << d->rows_log2);
    }
    CHECK(r->decode_bytes + r->prefix_bytes <= RAPT_PARTIAL_BYTES);
    CHECK(d->is_ordered == (r->decode.kernel == RAPT_DECODE_ORDERED));
    if (d->is_ordered) {
        const int64_t areas = d->splits ? (d->splits > 1) * blocks / d->splits : blocks;
        const rapt_range chunks =
            rapt_chunks_of((rapt_range){0, p->capacity}, RAPT_SM90_TILE_KEYS(r->decode.dim));
        CHECK(d->chunk_rows >= p->max_q_len * p->group && d->area_rows >= chunks.end * d->chunk_rows);
        CHECK(areas <= RAPT_MAX_DECODE_BLOCKS &&
              areas * d->area_rows * RAPT_PARTIAL_ROW_BYTES(p->cache.dim_v) <= r->decode_bytes);
    } else {
        CHECK(d->area_rows >= 1 << d->rows_log2);
    }
    CHECK(d->splits == 1 || d->whole_teams ||
          (blocks <= RAPT_MAX_DECODE_BLOCKS &&
           (d->splits ? 1 : 2) * blocks * d->area_rows * rapt_partial_row_bytes(&r->decode, p->cache.dim_v) <=
               r->decode_bytes));
    CHECK(gpu->usable == gpu->multiprocessors || blocks <= gpu->usable);
    CHECK(!r->prefix_bytes || (!d->splits && d->merger == RAPT_COMBINING_KERNEL)); /* only it writes floats */
    CHECK(!r->decode.appends || (!r->prefill.kernel && !r->prefix_bytes && p->max_q_len <= 8));
    CHECK(d->merger != RAPT_OWN_CLUSTER ||
          (rapt_has_wgmma(gpu) && d->splits >= 2 && d->splits <= 8 && blocks % d->splits == 0));
}

static void check_wide_schedule(const rapt_attention *p, const rapt_route *r, const rapt_gpu *gpu) {
    const rapt_decode_schedule *d = &r->wide_schedule;
    CHECK(r->wide_blocks > 0 && r->wide_blocks <= gpu->usable && r->wide_blocks % d->worker_blocks == 0);
    CHECK(d->workers > 0 && d->workers * d->worker_blocks <= r->wide_blocks);
    CHECK(2 * d->workers * d->worker_blocks * d->area_rows * RAPT_NARROW_ROW_BYTES(p->cache.dim_v) <=
          r->decode_bytes);
    CHECK(d->area_rows == RAPT_WIDE_ROWS || d->area_rows >= p->max_q_len * p->group);
}

/* Every record has a block, and the blocks fit on the multiprocessors at once. */
static void check_combining(const rapt_attention *p, const rapt_route *r, const rapt_gpu *gpu) {
    const rapt_gpu_attention a = rapt_gpu_attention_of(p, r);
    const rapt_combining c = rapt_combining_of(&a, r, gpu);
    const int resident = rapt_ceil_div(c.blocks, gpu->usable);
    CHECK(c.records > 0 && c.blocks == rapt_ceil_div(c.records, c.each) << c.parts_log2 && c.threads % 32 == 0);
    CHECK(resident * c.threads * RAPT_COMBINING_REGISTERS(a.narrow_quads) <= 65536);
    CHECK(gpu->usable == gpu->multiprocessors || resident == 1);
}

static rapt_attention random_compressed(void) {
    const int heads = ONE_OF(1, 16, 64, 128, 200), tokens = ONE_OF(0, 1, 1, 4, 3000);
    const rapt_kv rows = rarely() ? rapt_kv_of(view(RAPT_BFLOAT16)) : small_side(RAPT_FLOAT4_E2M1X2, 512, true);
    return (rapt_attention){.batch = ONE_OF(0, 1, random_int(1, 200)),
                            .heads = heads,
                            .group = heads,
                            .q = view(RAPT_BFLOAT16),
                            .out = view(RAPT_BFLOAT16),
                            .max_q_len = tokens,
                            .queries.count = tokens,
                            .cache = {rows, rows, 1000, 64, 1, 512, 512, true},
                            .capacity = ONE_OF(0, 100, 1 << 17),
                            .key_ratio = ONE_OF(4, 128),
                            .mask = {RAPT_MAX_SIZE, 0},
                            .scale = 1,
                            .batch_invariant = rarely()};
}

/* With splits, a block has one job. */
static void check_two_caches(const rapt_gpu *gpu) {
    const rapt_attention p = random_compressed();
    rapt_attention window = p;
    window.key_ratio = 0, window.mask.left = ONE_OF(0, 127, 4000), window.softcap = rarely();
    const rapt_route r = rapt_route_with_window(&p, &window, gpu);
    const rapt_decode_schedule *d = &r.schedule;
    CHECK(r.name && (!r.takes_window || (r.decode.kernel == RAPT_SM90_COMPRESSED && !window.softcap)));
    if (r.decode.kernel != RAPT_SM90_COMPRESSED)
        return;
    check_launch(&r, &r.decode, gpu, p.cache.dim);
    CHECK(r.wide_blocks > 0 && r.wide_blocks <= gpu->usable);
    if (d->splits == 1)
        return;
    CHECK(!p.batch_invariant && d->workers == r.wide_blocks &&
          d->workers * d->area_rows * RAPT_NARROW_ROW_BYTES(p.cache.dim_v) <= r.decode_bytes);
    check_combining(&p, &r, gpu);
}

static void check_softmax(const rapt_gpu *gpu) {
    rapt_attention p = random_attention();
    const rapt_route r = rapt_route_softmax(&p, gpu);
    const int dim = rapt_max(p.cache.dim, p.cache.dim_v);
    CHECK(r.name && (r.features & (RAPT_TRAIT(0) - 1)) == rapt_features_of(&p));
    CHECK(!(r.features & RAPT_TRAIT_PLACED_TREE) || !r.decode.kernel || r.short_len >= RAPT_MAX_TREE_SIZE);
    CHECK(r.prefill.kernel || (r.decode.kernel && (r.short_len >= p.max_q_len || !p.batch)));
    check_launch(&r, &r.decode, gpu, dim);
    check_launch(&r, &r.prefill, gpu, r.prefill.kernel == RAPT_FALLBACK ? p.cache.dim_v : dim);
    CHECK(r.prefill.kernel != RAPT_FALLBACK || r.untuned);
    if (rapt_combines(&r))
        check_combining(&p, &r, gpu);
    if (r.decode.kernel == RAPT_SM90_COMPRESSED)
        return;
    if (r.decode.kernel == RAPT_SM90_BLOCKS) {
        const int cluster = r.schedule.splits;
        CHECK(cluster <= 8 && !(cluster & (cluster - 1)) && r.schedule.workers % cluster == 0);
        return;
    }
    if (p.chosen.block && r.decode.kernel) {
        const rapt_decode_schedule *d = &r.schedule;
        const bool is_mma = r.decode.kernel != RAPT_SM90_WIDE;
        const int row_bytes =
            is_mma ? RAPT_PARTIAL_ROW_BYTES(p.cache.dim_v) : RAPT_NARROW_ROW_BYTES(p.cache.dim_v);
        CHECK(d->splits == 1 ||
              (!p.batch_invariant && d->workers * d->area_rows * row_bytes <= RAPT_PARTIAL_BYTES &&
               d->workers <= 4096));
        CHECK(d->splits == 1 || is_mma || d->workers == r.wide_blocks);
        /* A cluster's blocks wait for each other, so each must have rows of the same query. */
        const int size = r.wide_schedule.worker_blocks;
        CHECK(is_mma || (r.wide_blocks % size == 0 && r.wide_blocks <= gpu->usable &&
                         rapt_ceil_div(p.group, RAPT_WIDE_ROWS) % size == 0));
        return;
    }
    if (r.decode.kernel == RAPT_SM90_WIDE || r.prefill.kernel == RAPT_SM90_WIDE)
        check_wide_schedule(&p, &r, gpu);
    if (r.decode.kernel && r.decode.kernel != RAPT_SM90_WIDE)
        check_schedule(&p, &r, gpu);
    if (!p.batch_invariant || p.tree.width || p.chosen.block)
        return;
    /* Nothing that shapes a sum depends on the rest of the batch, or on the number of queries. */
    rapt_gpu whole = *gpu;
    whole.usable = whole.multiprocessors;
    p.batch = p.max_q_len = p.queries.count = p.capacity = 1;
    const rapt_route alone = rapt_route_softmax(&p, &whole);
    CHECK(!r.decode.kernel != !r.prefill.kernel);
    if (r.schedule.is_ordered || alone.schedule.is_ordered) { /* it stands in for one prefill kernel */
        CHECK((r.schedule.is_ordered || r.prefill.kernel == RAPT_SM90_PREFILL_LEAN) &&
              (alone.schedule.is_ordered || alone.prefill.kernel == RAPT_SM90_PREFILL_LEAN));
        CHECK(r.decode.dim + r.prefill.dim == alone.decode.dim + alone.prefill.dim);
        return;
    }
    CHECK(!r.schedule.splits);
    CHECK(alone.prefill.kernel == r.prefill.kernel && alone.prefill.dim == r.prefill.dim);
    CHECK(alone.decode.kernel == r.decode.kernel && alone.decode.dim == r.decode.dim);
    CHECK(alone.decode.warps == r.decode.warps && alone.decode.stages == r.decode.stages);
    CHECK(alone.decode.shared_bytes == r.decode.shared_bytes && alone.short_len == r.short_len);
    CHECK(alone.schedule.area_rows == r.schedule.area_rows && alone.schedule.rows_log2 == r.schedule.rows_log2);
}

static void check_select(const rapt_gpu *gpu) {
    rapt_selecting s = {random_attention(), .weights.dtype = RAPT_FLOAT32,
                        .count = ONE_OF(1, 2048, random_int(1, RAPT_MAX_SELECTED)), .fast_accum = ONE_OF(0, 1),
                        .block = ONE_OF(1, 1, 3, 128)};
    s.weights.dtype = rarely() ? RAPT_ABSENT : RAPT_FLOAT32;
    s.attention.cache.k = s.attention.cache.v = rapt_kv_of(s.attention.q);
    const rapt_route r = rapt_route_select(&s, gpu);
    const rapt_select_tiling *b = &r.tiling;
    const int64_t keys = (int64_t)b->chunks * b->chunk_keys,
                  carried = keys * s.block < s.attention.capacity ? b->list_size : 0;
    check_launch(&r, &r.decode, gpu, s.attention.cache.dim);
    CHECK(r.decode.kernel && b->rows > 0 && b->rows <= RAPT_SELECT_ROWS && b->chunk_keys % 128 == 0);
    CHECK(b->rows * b->choosers * (4 * keys + 8 * b->lists * b->list_size) <= RAPT_PARTIAL_BYTES &&
          b->chunk_keys <= RAPT_TOP_K_SCORES);
    CHECK(carried + (b->chunks > 1 ? b->chunks * b->list_size : keys) <= RAPT_TOP_K_SCORES);
    CHECK(b->threads == RAPT_TOP_K_THREADS ||
          (!b->lists && keys * RAPT_TOP_K_THREADS <= RAPT_TOP_K_SCORES * b->threads));
    CHECK(b->threads > 32 || s.count <= 32);
    CHECK(r.decode.kernel != RAPT_SM90_FP8_SELECT ||
          (r.decode.stages % RAPT_SELECT_GROUPS == 0 &&
           r.decode.shared_bytes + RAPT_SELECT_STATIC_BYTES <= gpu->shared_bytes));
    CHECK(b->lists == (b->chunks > 1 ? b->chunks : 0) + (carried ? 2 : 0));
}

static rapt_recurrent random_recurrent(void) {
    const int dtype = ONE_OF(RAPT_FLOAT16, RAPT_BFLOAT16, RAPT_FLOAT32);
    return (rapt_recurrent){ONE_OF(0, 1, 64),
                            ONE_OF(1, 8, 48),
                            ONE_OF(64, 96, 128, random_int(1, 256)),
                            ONE_OF(64, 128, random_int(1, 256)),
                            view(dtype),
                            view(dtype),
                            view(dtype),
                            view(dtype),
                            {maybe_indices(ONE_OF(0, 1)), ONE_OF(0, 1, 3, 9, 500, 100000)},
                            {view(RAPT_FLOAT32)}};
}

static void check_delta(const rapt_gpu *gpu) {
    rapt_recurrent p = random_recurrent();
    p.pool.checkpoints = maybe_indices(rarely()), p.pool.transposed = rarely(), p.pool.column = 1024;
    p.gates = (rapt_gates){view(RAPT_FLOAT32), view(ONE_OF(RAPT_ABSENT, RAPT_FLOAT32)),
                           .per_channel = ONE_OF(0, 1), .erases = true};
    p.gates.normalizes = !rarely(), p.gates.beta_sigmoid = !rarely();
    const rapt_route r = rapt_route_delta(&p, gpu);
    CHECK(r.name && (r.features & UINT32_MAX) == rapt_recurrent_features(&p));
    CHECK(r.decode.kernel || (r.prefill.kernel && p.tokens.count > r.short_len && !p.tokens.offsets.width));
    CHECK(r.decode.kernel == RAPT_DELTA_GENERAL ||
          rapt_min(r.short_len, p.tokens.count) <= RAPT_DELTA_SHORT_TOKENS);
    check_launch(&r, &r.decode, gpu, p.dim);
    check_launch(&r, &r.prefill, gpu, p.dim);
    if (!r.prefill.kernel)
        return;
    const int64_t saved = (p.tokens.count - 1) / r.segment_tokens * (p.tokens.offsets.width ? 1 : p.batch);
    CHECK(r.prefill.kernel == RAPT_DELTA_CHUNKED ? r.prefill.stages >= 2
                                                 : p.gates.normalizes && p.gates.beta_sigmoid);
    CHECK(saved * p.heads * RAPT_SEGMENT_BYTES(r.prefill.dim, p.dim_v) <= RAPT_PARTIAL_BYTES);
    /* A wide item's state is parked in the stages. */
    CHECK(!saved ||
          (r.prefill.dim <= RAPT_MAX_SEGMENTED_DIM && r.prefill.shared_bytes >= 4 * 128 * r.prefill.dim));
}

static void check_layer(const rapt_gpu *gpu) {
    rapt_recurrent p = random_recurrent();
    p.gates = (rapt_gates){view(RAPT_FLOAT32), view(RAPT_FLOAT32), .per_channel = ONE_OF(0, 1), .erases = true};
    p.pool.column = 1024, p.conv.width = RAPT_MAX_CONV_WIDTH, p.conv.weights = view(RAPT_FLOAT32);
    p.recent.layout = rapt_record_layout_of((rapt_record_sizes){
        RAPT_RECENT_VERSION, (uint8_t)p.q.dtype, p.gates.per_channel ? RAPT_CHANNEL_GATES : RAPT_HEAD_GATES,
        RAPT_MAX_CONV_WIDTH, (uint16_t)p.dim, (uint16_t)p.dim_v, .drafts = ONE_OF(0, 15)});
    p.recent.records = view(ONE_OF(RAPT_ABSENT, RAPT_UINT8));
    p.recent.batch_invariant = p.recent.records.dtype && ONE_OF(0, 1), p.recent.tree = maybe_indices(rarely());
    const rapt_route r = rapt_route_delta(&p, gpu);
    CHECK(r.name &&
          (r.decode.kernel || (r.prefill.kernel && p.tokens.count > r.short_len && !p.tokens.offsets.width)));
    check_launch(&r, &r.decode, gpu, p.dim);
    check_launch(&r, &r.prefill, gpu, p.dim);
    check_launch(&r, &r.trees, gpu, p.dim);
    if (!p.recent.batch_invariant)
        return;
    /* A pool's calls all have one arithmetic. */
    const bool is_ordered = rapt_is_ordered_layer(r.decode.kernel ? &r.decode : &r.prefill);
    CHECK(is_ordered ==
          (p.q.dtype == RAPT_BFLOAT16 && rapt_max(p.dim, p.dim_v) <= 128 && gpu->family != RAPT_FAMILY_PLAIN));
    CHECK(!r.prefill.kernel || r.prefill.kernel == RAPT_ORDERED_LAYER_LEAN);
    CHECK(!rapt_is_ordered_layer(&r.decode) || r.decode.shared_bytes);
    CHECK(!r.trees.kernel == !(is_ordered && r.decode.kernel && p.recent.tree.width));
}

static void check_lightning(const rapt_gpu *gpu) {
    const rapt_recurrent p = random_recurrent();
    const rapt_route r = rapt_route_lightning(&p, gpu);
    CHECK(r.name && (r.decode.kernel || (r.prefill.kernel && p.tokens.count > r.short_len)));
    CHECK(r.prefill.kernel ? r.prefill.stages >= 2 : r.short_len >= p.tokens.count);
    check_launch(&r, &r.decode, gpu, p.dim);
    check_launch(&r, &r.prefill, gpu, p.dim);
}

int main(void) {
    for (int round = 0; round < 100000; round++) {
        rapt_gpu gpu = gpus[round % 5];
        gpu.usable = rarely() ? random_int(1, gpu.multiprocessors) : gpu.multiprocessors;
        gpu.family = rarely() ? ONE_OF(RAPT_FAMILY_MMA, RAPT_FAMILY_PLAIN) : RAPT_FAMILY_BEST;
        check_softmax(&gpu);
        check_two_caches(&gpu);
        check_select(&gpu);
        check_lightning(&gpu);
        check_delta(&gpu);
        check_layer(&gpu);
    }
    for (int id = 1; id < RAPT_KERNEL_IDS; id++)
        CHECK(reached[id]);
    return 0;
}
