/* The GPU kernels' schedulers, run block by block where there is no GPU: all the work is done, and done once.
 */
#include "plan/schedule/append.h"
#include "plan/schedule/decode.h"
#include "plan/schedule/prefill.h"
#include "plan/schedule/recurrent.h"
#include "plan/schedule/wide.h"
#include "random_batch.h"

#include <string.h>

enum { MAX_BLOCKS = 80, AREA_ROWS = 64, MAX_ROWS = 6 * MAX_QUERIES, MAX_KV_HEADS = 3, TILE_KEYS = 8 };

/* What all the blocks of a call did together. */
static struct {
    unsigned char tiles[MAX_BATCH][MAX_KV_HEADS][MAX_ROWS][MAX_KEYS / TILE_KEYS + 2];
    int owner[2 * MAX_BLOCKS * AREA_ROWS]; /* of a partial result's row: its row of the output, from 1 on */
    int splits[MAX_BATCH * MAX_KV_HEADS * MAX_ROWS + 1]; /* of each such row */
    rapt_split_record records[MAX_BLOCKS][2];
} done;

static void take(int b, int kv_head, rapt_range rows, rapt_range tiles, int step, int partial_at) {
    for (int row = rows.begin; row < rows.end; row++) {
        const int id = (b * MAX_KV_HEADS + kv_head) * MAX_ROWS + row + 1;
        for (int tile = tiles.begin; tile < tiles.end; tile++)
            CHECK(!done.tiles[b][kv_head][row][tiles.begin + (tile - tiles.begin) * step]++);
        if (partial_at >= 0) {
            CHECK(!done.owner[partial_at + row - rows.begin]);
            done.owner[partial_at + row - rows.begin] = id;
        }
        CHECK(partial_at >= 0 || !done.splits[id]);
        done.splits[id] += partial_at >= 0 ? 1 : -MAX_KEYS;
    }
}

/* A record names all the splits of its rows, and nothing else. Gives the items that it merges. */
static int check_record(const rapt_split_record *r) {
    const int id = done.owner[r->splits.first_row];
    CHECK(!r->items.end || (id && done.splits[id] == r->splits.count));
    for (int i = 0; r->items.end && i < r->splits.count; i++)
        CHECK(done.owner[rapt_split_row(&r->splits, i)] == id);
    return r->items.end - r->items.begin;
}

/* A row is one item. Where the last block merges, every split has a record of the whole work tile. */
static void check_done(const rapt_attention *p, int short_len, int tile_keys, rapt_merger merger) {
    int merged = 0;
    for (int i = 0; i < 2 * MAX_BLOCKS; i++)
        merged += check_record(&done.records[i / 2][i % 2]);
    for (size_t id = 0; id < sizeof done.splits / sizeof *done.splits; id++)
        merged -= merger == RAPT_LAST_BLOCK ? rapt_max(done.splits[id], 0) : done.splits[id] > 0;
    CHECK(merged == 0);
    for (int b = 0; b < p->batch; b++) {
        const rapt_sequence s = sequence(p, b);
        for (int row = 0; row < s.q_len * p->heads && s.q_len <= short_len; row++) {
            const rapt_range keys = rapt_visible(p, &s, row / p->heads, row / p->heads);
            const int head = row % p->heads;
            for (int key = keys.begin; key < keys.end; key++)
                CHECK(done.tiles[b][head / p->group][row / p->heads * p->group + head % p->group]
                                [key / tile_keys]);
        }
    }
    memset(&done, 0, sizeof done);
}

static rapt_gpu_attention arguments_of(const rapt_attention *p, int short_len) {
    rapt_gpu_attention a = {*p, .group = rapt_divisor_of(p->group), .short_len = short_len};
    a.p.cache.dim_v = 8;
    return a;
}

static void take_decode_job(const rapt_decode_job *j, int step, int partial_at) {
    take(j->e.s.index, j->kv_head, (rapt_range){j->first_row, j->first_row + j->rows},
         (rapt_range){j->first_key / TILE_KEYS, (j->first_key + j->keys) / TILE_KEYS}, step, partial_at);
}

static rapt_decode_cursor cursor_of(const rapt_block *b, int percent) {
    int64_t total = 0;
    for (int i = 0; i < b->a->p.batch; i++) {
        const rapt_entry e = rapt_entry_of(b, i);
        total += rapt_iterations_of(b->d, &e.work);
    }
    const rapt_share share = rapt_decode_share(b, total, percent);
    return (rapt_decode_cursor){share, share.begin};
}

static void decode_by_stream_k(const rapt_attention *p) {
    const rapt_gpu_attention a = arguments_of(p, ONE_OF(2, 8, MAX_QUERIES));
    const int size = ONE_OF(1, p->cache.kv_heads), percent = ONE_OF(0, 55);
    const rapt_decode_schedule d = {.rows_log2 = 4,
                                    .worker_blocks = size,
                                    .head_groups = p->cache.kv_heads / size,
                                    .workers = random_int(1, MAX_BLOCKS / size),
                                    .overhead = random_int(1, 5),
                                    .tall_overhead = ONE_OF(0, 3),
                                    .least_share = random_int(1, 7),
                                    .whole_teams = ONE_OF(0, 0, 1, 4),
                                    .merger = ONE_OF(RAPT_COMBINING_KERNEL, RAPT_LAST_BLOCK),
                                    .area_rows = AREA_ROWS};
    for (int block = 0; block < d.workers * size; block++) {
        const rapt_block b = {&a, &d, NULL, done.records[block], TILE_KEYS, block / size, block % size};
        rapt_decode_cursor at = cursor_of(&b, percent);
        for (rapt_decode_job j = {0}; !j.is_last;) {
            rapt_next_decode_job(&b, &at, -1, &j);
            if (!j.keys)
                continue;
            CHECK(at.share.length > 0);
            const int partial_at = rapt_leave_split(&b, &at, &j, 0);
            CHECK(!d.whole_teams || (partial_at < 0 && j.first_key % (d.whole_teams * TILE_KEYS) == 0));
            take_decode_job(&j, 1, partial_at);
            CHECK(at.records <= 2);
        }
    }
    check_done(p, a.short_len, TILE_KEYS, d.merger);
}

static void decode_statically(const rapt_attention *p) {
    const rapt_gpu_attention a = arguments_of(p, 5);
    const int work_tiles = rapt_ceil_div(a.short_len * p->group, 16) * p->cache.kv_heads;
    const int splits = random_int(1, MAX_BLOCKS / (work_tiles * p->batch));
    const rapt_decode_schedule d = {.rows_log2 = 4,
                                    .worker_blocks = 1,
                                    .head_groups = p->cache.kv_heads,
                                    .splits = splits,
                                    .by_splits = rapt_divisor_of(splits),
                                    .area_rows = 16,
                                    .merger = ONE_OF(RAPT_COMBINING_KERNEL, RAPT_OWN_CLUSTER, RAPT_LAST_BLOCK)};
    const bool trims = ONE_OF(0, 1);
    for (int block = 0; block < p->batch * work_tiles * splits; block++) {
        const rapt_block b = {&a, &d, NULL, done.records[block], TILE_KEYS, block};
        const rapt_static_block own = {block / splits / work_tiles, block / splits % work_tiles,
                                       block % splits};
        const rapt_decode_job j = rapt_static_job(&b, own, trims);
        rapt_decode_cursor at = {.share.length = 1};
        if (j.keys)
            take_decode_job(&j, splits, rapt_leave_split(&b, &at, &j, own.split));
    }
    check_done(p, a.short_len, TILE_KEYS, d.merger);
}

/* Each chunk that a block leaves has rows of its own, which are those that the work tile's record names. */
static void take_chunks(const rapt_block *b, rapt_decode_cursor *at, const rapt_decode_job *j) {
    const rapt_decode_schedule *d = b->d;
    const int step_keys = d->whole_teams * TILE_KEYS, partial_at = rapt_leave_split(b, at, j, 0),
              first = rapt_chunk_of_tile(j->first_key / step_keys), end = (j->first_key + j->keys) / TILE_KEYS;
    CHECK(j->first_key % step_keys == 0 && at->records <= 2);
    if (partial_at < 0) {
        take_decode_job(j, 1, -1);
        return;
    }
    const rapt_splits *s = &b->records[at->records - 1].splits;
    CHECK(s->count * s->stride <= d->area_rows && s->first_row % d->area_rows == 0);
    int chunk = first;
    for (int tile = j->first_key / TILE_KEYS, next; tile < end; tile = next, chunk++) {
        next = rapt_min(rapt_first_tile_of_chunk(chunk + 1) * d->whole_teams, end);
        take(j->e.s.index, j->kv_head, (rapt_range){0, j->rows}, (rapt_range){tile, next}, 1,
             partial_at + (chunk - first) * d->chunk_rows);
    }
    CHECK(chunk - first == s->end - s->begin);
}

static void decode_in_order(const rapt_attention *p) {
    const rapt_gpu_attention a = arguments_of(p, 2);
    const int work_tiles = p->batch * p->cache.kv_heads, teams = ONE_OF(1, 2, 5),
              splits = ONE_OF(0, random_int(1, MAX_BLOCKS / work_tiles));
    const rapt_decode_schedule d = {
        .rows_log2 = 4,
        .worker_blocks = 1,
        .head_groups = p->cache.kv_heads,
        .workers = splits ? work_tiles * splits : random_int(1, MAX_BLOCKS / 2),
        .splits = splits,
        .by_splits = rapt_divisor_of(rapt_max(splits, 1)),
        .overhead = random_int(1, 5),
        .least_share = 1,
        .whole_teams = teams,
        .is_ordered = true,
        .chunk_rows = 2 * p->group,
        .area_rows = 2 * p->group * rapt_chunks_of((rapt_range){0, MAX_KEYS}, teams * TILE_KEYS).end,
        .merger = RAPT_OWN_CLUSTER};
    int arrived[MAX_BLOCKS] = {0};
    for (int block = 0; block < d.workers; block++) {
        const rapt_block b = {&a, &d, NULL, done.records[block], TILE_KEYS, block};
        rapt_decode_cursor at = cursor_of(&b, 0);
        for (rapt_decode_job j = {0}; !j.is_last;) {
            if (splits)
                j = rapt_static_job(&b,
                                    (rapt_static_block){block / splits / p->cache.kv_heads,
                                                        block / splits % p->cache.kv_heads, block % splits},
                                    false);
            else
                rapt_next_decode_job(&b, &at, -1, &j);
            if (j.keys)
                take_chunks(&b, &at, &j);
        }
        for (int i = 0; i < at.records; i++) {
            const rapt_splits *s = &b.records[i].splits;
            int *count = &arrived[s->first_row / d.area_rows];
            *count = (*count + s->end - s->begin) % s->count;
        }
    }
    for (int i = 0; i < MAX_BLOCKS; i++)
        CHECK(!arrived[i]);
    check_done(p, a.short_len, TILE_KEYS, d.merger);
}

static void run_wide_block(const rapt_block *b, int clusters) {
    rapt_wide_cost costs[MAX_BATCH], all = {0};
    for (int i = 0; i < b->a->p.batch; i++) {
        const rapt_entry e = rapt_entry_of(b, i);
        const rapt_wide_cost x = costs[i] = rapt_wide_cost_of(b, &e, clusters, INT32_MAX);
        all = (rapt_wide_cost){all.iterations + x.iterations, all.flat + x.flat,
                               rapt_max(all.longest, x.longest), all.other + x.other};
    }
    for (rapt_wide_cursor at = rapt_wide_start(b, all, clusters);;) {
        const bool in_share = at.next < at.share.end;
        const int number = in_share ? at.next : rapt_static_number(b, &at, clusters),
                  splits = rapt_max(at.splits, 1);
        if (!in_share && number >= at.static_jobs)
            return;
        int index = 0, offset = number / splits;
        for (int size; offset >= (size = in_share ? costs[index].iterations
                                                  : costs[index].other + !!at.splits * costs[index].flat);
             index++)
            offset -= size;
        rapt_wide_job j = {rapt_entry_of(b, index)};
        CHECK(rapt_row_tiles_of(b->d, &j.e.work) > 0 && at.share.length > 0);
        in_share ? rapt_take_from_share(b, &at, offset, &j)
                 : rapt_take_static(b, &at, offset, number % splits, &j);
        CHECK(at.records <= 2);
        if (j.tiles)
            take(index, j.kv_head, (rapt_range){j.first_row, j.first_row + j.rows},
                 (rapt_range){j.first_key / RAPT_WIDE_KEYS, j.first_key / RAPT_WIDE_KEYS + j.tiles}, 1,
                 j.partial_at);
    }
}

static void wide(const rapt_attention *p) {
    const rapt_gpu_attention a = arguments_of(p, RAPT_MAX_SIZE);
    const int size = random_int(1, 2), clusters = random_int(1, ONE_OF(4, MAX_BLOCKS / size));
    const rapt_decode_schedule d = {.rows_log2 = 5 + size,
                                    .worker_blocks = size,
                                    .head_groups = p->cache.kv_heads,
                                    .workers = random_int(1, clusters),
                                    .overhead = ONE_OF(1, 4),
                                    .area_rows = AREA_ROWS};
    for (int block = 0; block < clusters * size; block++)
        run_wide_block(
            &(rapt_block){&a, &d, NULL, done.records[block], RAPT_WIDE_KEYS, block / size, block % size},
            clusters);
    check_done(p, a.short_len, RAPT_WIDE_KEYS, RAPT_COMBINING_KERNEL);
}

static void prefill_tiles(const rapt_attention *p) {
    enum { ROWS = 32 };
    for (int b = 0; b < p->batch; b++) {
        for (int row = 0; row < sequence(p, b).q_len * p->group; row += ROWS) {
            const int64_t tile = rapt_first_tile(&p->queries, p->group, b, ROWS) + row / ROWS;
            CHECK(tile < rapt_tile_count(&p->queries, p->batch, p->group, ROWS) &&
                  rapt_tile_owner(&p->queries, p->batch, p->group, tile, ROWS) == b);
        }
    }
}

static unsigned char covered[MAX_QUERIES][MAX_HEADS][MAX_KEYS];

static void cover(const rapt_attention *p, const rapt_tiling *t, const rapt_sequence *s,
                  const rapt_item *item) {
    CHECK(item->tiles > 0);
    if (p->batch_invariant) { /* it lies within one chunk, on that chunk's tiles */
        const int first = item->first_key / t->keys;
        CHECK(item->first_key % t->keys == 0);
        CHECK(rapt_chunk_of_tile(first) == rapt_chunk_of_tile(first + item->tiles - 1));
    } else {
        CHECK((s->k_start + item->first_key) % t->key_alignment == 0);
    }
    for (int i = item->first_query; i < rapt_min(item->first_query + t->queries, s->q_len); i++) {
        for (int j = item->first_key; j < item->first_key + item->tiles * t->keys; j++) {
            const bool counts = holds(item->keys, j) && sees(p, s, i, j);
            CHECK(counts || !holds(item->common, j));
            for (int h = item->first_head; counts && h < item->first_head + t->pack_heads; h++) {
                CHECK(h / p->group == item->kv_head);
                covered[i][h][j]++;
            }
        }
    }
}

/* Every visible pair of a query head and a key is in exactly one item, and the splits fit the workspace. */
static void persistent_items(rapt_attention problem) {
    problem.batch_invariant = ONE_OF(0, 1);
    const rapt_attention *p = &problem;
    const int pack = rapt_pack_heads(p->group, random_int(1, MAX_QUERIES), 16, 2);
    CHECK(pack > 0 && p->group % pack == 0 && p->group / pack > 0 && p->cache.kv_heads > 0);
    const rapt_tiling t = {.pack_heads = pack,
                           .packs = p->heads / pack,
                           .queries = 16 / pack * 2,
                           .keys = 16,
                           .key_alignment = ONE_OF(1, 8, 16),
                           .cached_keys = ONE_OF(100, 500),
                           .most_splits = ONE_OF(7, 130, 900)};
    int64_t total = 0, slots = 0;
    for (int b = 0; b < p->batch; b++) {
        const rapt_sequence s = sequence(p, b);
        const rapt_cost cost = rapt_cost_of(p, &t, &s, 0);
        total += (int64_t)cost.items * cost.key_tiles;
    }
    for (int b = 0; b < p->batch; b++) {
        const rapt_sequence s = sequence(p, b);
        const rapt_cost cost = rapt_cost_of(p, &t, &s, 0);
        int splits = rapt_splits_of(&t, cost, total);
        slots += splits > 1 ? cost.items * splits : 0;
        if (p->batch_invariant && splits > 1) {
            const rapt_range chunks = rapt_chunks_of(rapt_visible(p, &s, 0, s.q_len - 1), t.keys);
            splits = chunks.end - chunks.begin;
        }
        memset(covered, 0, sizeof covered);
        for (int index = 0; index < cost.items * splits; index++) {
            rapt_item item;
            rapt_place_item(p, &t, &s, splits, index, &item);
            for (int turn = 0, turns = 1; turn < turns; turn++) {
                turns = rapt_bound_item(p, &t, &s, splits, turn, t.keys, &item);
                cover(p, &t, &s, &item);
            }
        }
        for (int i = 0; i < s.q_len; i++)
            for (int h = 0; h < p->heads; h++)
                for (int j = 0; j < s.k_len; j++)
                    CHECK(covered[i][h][j] == sees(p, &s, i, j));
    }
    CHECK(slots <= t.most_splits);
}

static void chunks_follow_each_other(void) {
    for (int chunk = 0, first = 0; first < RAPT_MAX_SIZE / 64; chunk++) {
        const int end = rapt_first_tile_of_chunk(chunk + 1);
        CHECK(first < end && rapt_chunk_of_tile(first) == chunk && rapt_chunk_of_tile(end - 1) == chunk);
        first = end;
    }
}

static void append_rows(void) {
    enum { TOKENS = 9, ROWS = 70, OCTETS = RAPT_MAX_HEAD_SIZE / 8 };
    const int tokens = random_int(0, TOKENS), rows = random_int(1, ROWS), octets = random_int(1, OCTETS);
    const rapt_row_grid g = rapt_row_grid_of(tokens, rows, 8 * octets - random_int(0, 7), ONE_OF(0, 1),
                                             &(rapt_gpu){.usable = random_int(1, 30)});
    unsigned char moved[TOKENS][ROWS][OCTETS] = {0};
    int count = 0;
    for (int i = 0; i < 32 * g.warps; i++) {
        const rapt_thread_rows at = rapt_rows_of_thread(&g, i / 32, i % 32);
        for (int row = at.first; row < at.end; row += at.step)
            for (int octet = at.octet; octet < octets; octet += 32, count++)
                CHECK(at.token < tokens && row < rows && !moved[at.token][row][octet]++);
    }
    CHECK(count == tokens * rows * octets);
}

/* The two passes together give each token of each head its output once. A block of the second may start at any
 * time, so none of them writes what the first has saved. */
static void delta_items(void) {
    enum { HEADS = 3, TOKENS = 200, STEP = 16 };
    const rapt_recurrent p = {1, random_int(1, HEADS), STEP * random_int(1, 8), STEP * random_int(1, 16)};
    rapt_delta_pass pass = {&p, STEP * random_int(1, 9), ONE_OF(RAPT_NARROW_WARPS, RAPT_WIDE_WARPS),
                            .has_transitions = ONE_OF(0, 1), .mixes = ONE_OF(0, 1)};
    rapt_cut_request x = {{.length = random_int(1, TOKENS)}};
    unsigned char written[HEADS][TOKENS][RAPT_MAX_STATE_SIZE / STEP] = {0};
    unsigned char passed[2][HEADS][TOKENS / STEP + 1][RAPT_MAX_STATE_SIZE / STEP] = {0};
    int count = 0, without_output = 0;
    x.segments = rapt_ceil_div(x.r.length, pass.segment_tokens);
    for (int round = 0; round < 2; round++, pass.is_second = true) {
        for (int number = 0; number < rapt_delta_items(pass, x.segments) * p.heads; number++) {
            const rapt_delta_item w = rapt_delta_item_of(pass, &x, number, 0);
            const int warps = pass.mixes && !w.has_output ? RAPT_WIDE_WARPS : pass.state_warps,
                      first = w.first_column / STEP,
                      end = rapt_min(first + warps, (w.is_transition ? p.dim : p.dim_v) / STEP);
            for (int column = first; !w.has_output && column < end; column++, without_output++)
                CHECK(w.index > 0 && w.is_saved && !passed[w.is_transition][w.head][w.index][column]++);
            CHECK(w.is_saved == (!pass.is_second && w.index < x.segments - 1));
            for (int t = w.start; w.has_output && t < w.start + w.length; t++)
                for (int column = first; column < end; column++, count++)
                    CHECK(t < x.r.length && !written[w.head][t][column]++);
        }
    }
    CHECK(count == p.heads * x.r.length * p.dim_v / STEP);
    CHECK(without_output ==
          p.heads * rapt_max(x.segments - 2, 0) * (p.dim_v + pass.has_transitions * p.dim) / STEP);
}

int main(void) {
    chunks_follow_each_other();
    for (int round = 0; round < 1000; round++) {
        const rapt_attention p = random_problem();
        decode_by_stream_k(&p);
        decode_statically(&p);
        decode_in_order(&p);
        wide(&p);
        prefill_tiles(&p);
        persistent_items(p);
        append_rows();
        delta_items();
    }
    return 0;
}
