#include "plan/features.h"
#include "plan/route/kernels.h"

enum { ROW_STEP = 8, KEY_STEP = 128 };

/* Few queries take several chunks each, as far as the workspace and the lists of one block allow. */
static rapt_select_tiling tiling_of(const rapt_selecting *s, const rapt_gpu *gpu) {
    const rapt_attention *p = &s->attention;
    const int tokens = rapt_max((int)rapt_total_tokens(&p->queries, p->batch), 1),
              capacity = rapt_max(p->capacity, 1);
    rapt_select_tiling tiling = {.list_size = rapt_round_up(s->count, 4)};
    const int list_bytes = 8 * tiling.list_size, needed = rapt_ceil_div(capacity, RAPT_TOP_K_SCORES);
    const int room = (RAPT_PARTIAL_BYTES / tokens - 2 * list_bytes) / (4 * RAPT_TOP_K_SCORES + list_bytes);
    tiling.chunks = rapt_max(rapt_min(rapt_min(needed, room), RAPT_TOP_K_SCORES / tiling.list_size - 1), 1);
    const bool carries = needed > tiling.chunks;
    tiling.chunk_keys = !carries
                            ? rapt_round_up(rapt_ceil_div(capacity, tiling.chunks), KEY_STEP)
                            : RAPT_TOP_K_SCORES - (tiling.chunks > 1 ? 0 : rapt_round_up(s->count, KEY_STEP));
    tiling.lists = (tiling.chunks > 1 ? tiling.chunks : 0) + 2 * carries;
    const int most =
        rapt_min(RAPT_PARTIAL_BYTES / (4 * tiling.chunks * tiling.chunk_keys + tiling.lists * list_bytes),
                 RAPT_SELECT_ROWS);
    tiling.rows = tokens <= most ? tokens : most / ROW_STEP * ROW_STEP;
    tiling.pairs_blocks = tiling.rows > gpu->usable && 2 * capacity <= RAPT_TOP_K_SCORES;
    return tiling;
}

rapt_route rapt_route_select(const rapt_selecting *s, const rapt_gpu *gpu) {
    const rapt_attention *p = &s->attention;
    const rapt_cache *c = &p->cache;
    const bool aligned = rapt_row_bytes(&c->k, c->dim) % 16 == 0 && rapt_is_aligned(&p->q, 16) &&
                         rapt_is_aligned(&c->k.rows, 16);
    rapt_route r = {.features =
                        rapt_selecting_features(s) | rapt_when(p->q.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
                        rapt_when(!aligned, RAPT_TRAIT_UNALIGNED) |
                        rapt_when(p->heads > RAPT_SELECT_COLUMNS, RAPT_TRAIT_WIDE) |
                        rapt_when(c->k.scales.width && c->k.scales.width < c->dim, RAPT_TRAIT_ODD_SCALES),
                    .tiling = tiling_of(s, gpu)};
    r.decode = rapt_choose_kernel(RAPT_ROLE_SELECT | RAPT_ROLE_PLAIN, r.features, c->dim, gpu);
    const bool is_tuned = r.decode.kernel != RAPT_SELECT_FALLBACK;
    r.decode.shared_bytes = is_tuned * 2 * RAPT_SELECT_COLUMNS * RAPT_SELECT_DIM;
    r.name = !is_tuned ? "plain" : r.decode.kernel == RAPT_SM90_SELECT ? "select_hopper" : "select";
    if (r.decode.kernel == RAPT_SM90_SELECT && s->fast_accum && rapt_is_quantised(&p->q))
        r.decode.kernel = RAPT_SM90_FP8_SELECT, r.name = "select_hopper_fp8";
    r.untuned = is_tuned ? NULL
                         : "the tensor cores choose keys for up to 256 heads of up to 128 channels, in 16 bits "
                           "or FP8, with aligned rows and one scale for a key";
    return r;
}
