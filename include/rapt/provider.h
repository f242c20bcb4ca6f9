/* For plug-ins: shared libraries that add a provider. They do not link to librapt.
 *
 * Rapt validates a call, has the plug-in copy its index tensors to the host, checks their values, and hands it
 * a job in which everything is resolved. A job therefore never holds a bad index, and a plug-in's calls wait
 * for the device. Within a version, structs only grow at their ends; those that come in arrays are fixed. */
#ifndef RAPT_PROVIDER_H
#define RAPT_PROVIDER_H

#include <rapt/rapt.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RAPT_PROVIDER_VERSION 1

/* The queries of one sequence that see a key, and the keys that they see. A position p of the sequence is slot
 * p % page_size of page `pages[span * columns + p / page_size]`. The last query stands at the last key. */
typedef struct rapt_span {
    int64_t sequence;
    int64_t outer, q_start, q_len; /* q[outer, q_start], and on */
    int64_t k_start, k_len;        /* positions */
    int64_t hidden;                /* keys of the sequence before k_start, from which chunks count */
    int64_t turn;                  /* the rotary position of the first query; in a tree, of a root */
} rapt_span;

/* Tokens to store: new_k[outer, token] and on go to k[page, offset] and on. */
typedef struct rapt_move {
    int64_t outer, token, count;
    int64_t page, offset;
    int64_t turn;     /* the rotary position of the first */
    int64_t sequence; /* the row of the descales */
} rapt_move;

/* One request of a recurrent operator. A slot of -1 is none. */
typedef struct rapt_recurrence {
    int64_t outer, start, length;
    int64_t source, destination;
} rapt_recurrence;

/* Rows are [outer, token, head, D], with one `outer` where they are packed, and an LSE is [outer, token, head].
 * A dimension of size 1 has stride 0. Tensors are on the device, and arrays on the host. */
typedef struct rapt_job {
    uint64_t size;
    const rapt_needs *needs; /* exactly one operator is among its features */
    void *stream;
    rapt_tensor q, k, v, out, lse;

    /* Softmax attention: store the moves, then attend. The cache write has only moves. k and v are the cache,
     * [pages, page_size, Hk, D]. Rows that no span covers get output 0, and as LSE their sink or -inf. */
    int64_t move_count, span_count, columns;
    const rapt_move *moves;
    const rapt_span *spans;
    const int32_t *pages;     /* [span_count, columns]; an entry that is not needed is some page of the pool */
    int64_t covered;          /* every row belongs to a span */
    rapt_tensor new_k, new_v; /* new_v is absent where v is the first columns of k */
    rapt_tensor rotary_cos, rotary_sin;
    int64_t rotary_interleaved, queries_advance; /* otherwise all queries turn as the first */
    double scale, softcap;
    int64_t window_left, window_right; /* -1 is unbounded; causal is a right side of 0 */
    int64_t attention_chunk;
    rapt_tensor alibi_slopes;         /* [B, H] */
    rapt_tensor sinks;                /* [H] */
    rapt_tensor k_descale, v_descale; /* [B, Hk] */
    rapt_tensor tree_mask;            /* [outer, token] */

    /* Lightning attention, with q, k, v, out, scale and covered. */
    int64_t request_count;
    const rapt_recurrence *requests;
    const float *slopes; /* [H], finite */
    rapt_tensor state;

    /* The merge, with out and lse. */
    rapt_tensor out_a, lse_a, out_b, lse_b;

    /* Softmax attention and the cache write, with the features that bring them. New rows in FP8 are stored
     * without the descale. */
    rapt_tensor q_descale;          /* [B, Hk] */
    rapt_tensor qv;                 /* as out */
    rapt_tensor k_scales, v_scales; /* [pages, page_size, Hk, groups]; the groups have any stride */
    int64_t v_scale_width;          /* channels of a group; values inside the keys may end within one */
    /* The recurrent operators, with RAPT_FEATURE_CHECKPOINTS: a slot or -1 for each [outer, token]. */
    const int32_t *checkpoints;

    /* The gated delta rule, with lightning's fields but the slopes. As in rapt_gated_delta_rule_args. */
    rapt_tensor g, beta;        /* [outer, token, head], and for g perhaps Dk */
    rapt_tensor A_log, dt_bias; /* [H, 1], and for dt_bias perhaps [H, Dk] */
    int64_t normalize_qk, beta_sigmoid;
    double lower_bound;

    /* With RAPT_FEATURE_KEY_INDICES. An entry counts keys from the first of a span's `hidden` ones. */
    rapt_tensor key_indices; /* [outer, token, Hk, n] */
    int64_t key_block;
    /* Choosing keys, with q, k, k_scales, the spans and window_right. `out` is [outer, token, 1, count], and -1
     * where no span covers it. */
    rapt_tensor weights; /* [outer, token, head] */

    /* Copying between slots, with k and v. All sources are to be read first. */
    int64_t pair_count;
    const int64_t *slot_pairs; /* [pair_count, 2]: a source and a destination, as page * page_size + offset */

    /* With a tree mask: for each span, 1 if the mask applies, and 0 if the span is causal instead. Without
     * RAPT_FEATURE_TREE_POSITIONS all are 1. A query is rotated by `turn` plus its depth, and at least by 0. */
    const int32_t *span_is_tree;
    rapt_tensor bias; /* with RAPT_FEATURE_BIAS: [outer, token, head, position] */
} rapt_job;

/* A function that fails writes its reason here. */
typedef struct rapt_reason {
    char text[400];
} rapt_reason;

/* The functions may be called from several threads at once. */
typedef struct rapt_plugin {
    uint64_t version; /* RAPT_PROVIDER_VERSION, first in every version */
    const rapt_provider_info *info;
    /* Optional. Makes the provider ready; if it fails, the provider is absent for that reason. */
    rapt_status (*open)(rapt_reason *why);
    /* Gets only needs within `info`. Sets the plan's kernel and tuned, or refuses. */
    rapt_status (*supports)(const rapt_needs *needs, rapt_plan *plan, rapt_reason *why);
    /* Copies a contiguous tensor of one dimension to the host, after the stream's earlier work. */
    rapt_status (*fetch)(void *stream, const rapt_tensor *from, void *to, rapt_reason *why);
    rapt_status (*run)(const rapt_job *job, rapt_reason *why);
} rapt_plugin;

/* The one symbol that a plug-in exports. What it points to must last. */
RAPT_API const rapt_plugin *rapt_plugin_entry(void);

/* In librapt, for a provider that is part of the program. */
RAPT_API rapt_status rapt_add_provider(const rapt_plugin *plugin);

#ifdef __cplusplus
}
#endif

#endif
