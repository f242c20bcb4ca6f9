/* A softmax problem as its GPU kernels get it: with what the host can work out for them. */
#ifndef RAPT_PLAN_ARGUMENTS_H
#define RAPT_PLAN_ARGUMENTS_H

#include "plan/route.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { RAPT_HEADROOM_LOG2 = 4 };

/* Where the rows of partial results have their heads and their columns, in bytes from the workspace's first. */
typedef struct rapt_partial_layout {
    uint32_t heads, head_step, columns, column_step;
} rapt_partial_layout;

typedef struct rapt_gpu_attention {
    rapt_attention p;
    rapt_divisor page_size, group, octets; /* the last is dim_v / 8 */

    int32_t short_len;     /* sequences with at most this many queries are the decode kernel's */
    bool fills_empty_rows; /* one kernel of a call does; see cuda/attention/empty_rows.cuh */
    bool side_by_side;     /* decode leaves multiprocessors to the sm90 prefill kernel, and both run at once */

    /* A weight is exp2(factor * (s - max s)). The scale is folded into `factor` unless there is a `score_mod`:
     * softcap, ALiBi, a tree mask, a bias, or a scale that is not positive. */
    bool score_mod;
    float factor, scale, softcap;
    float headroom; /* the difference of scores that lets a weight reach 2^RAPT_HEADROOM_LOG2 */

    /* A latent cache is seen as qv's form: V is a key's first columns, of which the output may have fewer, and
     * K the rest. */
    int32_t value_columns, first_k_channel;
    rapt_view qv_descale;

    rapt_partial_layout partials;
    int32_t narrow_quads; /* of a row that share a scale, if the partial results are in half; or 0 */
} rapt_gpu_attention;

rapt_gpu_attention rapt_gpu_attention_of(const rapt_attention *p, const rapt_route *r);

/* Makes the arguments those of one of the route's two launches: `l` is &r->decode or &r->prefill. */
void rapt_fit_to_launch(rapt_gpu_attention *a, const rapt_route *r, const rapt_launch *l);

/* Of a thread of the combining kernel. The smaller number lets it wait beside the decode kernel. */
#define RAPT_COMBINING_REGISTERS(narrow) ((narrow) ? 128 : 96)

/* That kernel's launch. A block takes `each` of the records, or where those are few, a part of one. */
typedef struct rapt_combining {
    int32_t records, each, parts_log2, blocks, threads;
} rapt_combining;

rapt_combining rapt_combining_of(const rapt_gpu_attention *a, const rapt_route *r, const rapt_gpu *gpu);

/* Where the scales of a tile's K or V lie among those in shared memory: for each group of channels, one for
 * each key. Without any there is one group of ones. */
typedef struct rapt_scale_layout {
    int32_t groups;
    int64_t first; /* in bytes, from a token's own first scale */
    /* The group of each step, in four bits. Columns past the head size are zeros, and take the last. */
    uint64_t of_step;
} rapt_scale_layout;

rapt_scale_layout rapt_scale_layout_of(const rapt_scales *scales, int first_channel, int dim);

#ifdef __cplusplus
}
#endif

RAPT_SHARED rapt_range rapt_part_of_items(rapt_range items, int part, int parts_log2) {
    const int count = items.end - items.begin;
    const rapt_range own = {items.begin + (count * part >> parts_log2),
                            items.begin + (count * (part + 1) >> parts_log2)};
    return own;
}

typedef struct rapt_query_row {
    int32_t query, head;
} rapt_query_row;

/* Row r of a KV head is query r / group and head r % group of the group. */
RAPT_SHARED rapt_query_row rapt_query_of_row(const rapt_gpu_attention *a, int kv_head, int row) {
    const int query = rapt_divide(row, a->group);
    const rapt_query_row at = {query, (kv_head - query) * a->p.group + row};
    return at;
}

/* What a row's mask and score_mod need. */
typedef struct rapt_score_row {
    int32_t sequence, head, q_pos;
    /* Along q's token axis; negative past the last query, or where those are too many for a tree. */
    int32_t token;
    int32_t tree_start;
} rapt_score_row;

RAPT_SHARED rapt_score_row rapt_score_row_of(const rapt_attention *p, const rapt_sequence *s, int query,
                                             int head) {
    const bool has_bits = query < s->q_len && (!rapt_places_trees(p) || s->q_len <= RAPT_MAX_TREE_SIZE);
    const rapt_score_row row = {s->index, head, rapt_q_pos(p, s, query), has_bits ? s->q_start + query : -1,
                                s->k_len - s->q_len};
    return row;
}

#endif
