/* What a layer does around its attention, checked and lowered: the norms, the rotary embedding and the gate. */
#include "core/ops/softmax.h"

#include "core/operands.h"

static void lower_positions(rapt_checker *c, rapt_attention *p, const rapt_kvcache_args *a) {
    const bool is_packed = p->queries.offsets.width || p->appended.offsets.width;
    rapt_require(c, rapt_given(&a->rotary_cos),
                 "rotary_positions is given without rotary_cos and rotary_sin, whose rows it names");
    rapt_require(c, is_packed || p->appended.count == p->queries.count,
                 "rotary_positions is given with %d queries and %d new keys, expected as many of each",
                 p->queries.count, p->appended.count);
    if (rapt_expect(c, "rotary_positions", &a->rotary_positions, RAPT_INDEX_TYPES, rapt_token_shape(p), 0) &&
        p->rotary.pairs)
        p->rotary.rows = rapt_token_indices_of(&a->rotary_positions);
}

void rapt_lower_layer(rapt_checker *c, rapt_attention *p, const rapt_kvcache_args *a) {
    if (rapt_given(&a->rotary_cos) || rapt_given(&a->rotary_sin)) {
        p->rotary = rapt_expect_rotary(c, &a->rotary_cos, &a->rotary_sin, rapt_query_types(p), p->cache.dim,
                                       a->rotary_interleaved);
        rapt_require(c, p->append, "rotary_cos is given without k and v, expected keys to rotate");
    }
    if (rapt_given(&a->rotary_positions))
        lower_positions(c, p, a);
    rapt_require(c, p->append || !rapt_given(&a->k_norm),
                 "k_norm is given without k and v, expected keys to norm");
    p->q_norm =
        rapt_optional_norm(c, (rapt_named){"q_norm", &a->q_norm}, p->q.dtype, p->cache.dim, a->norm_eps);
    p->k_norm =
        rapt_optional_norm(c, (rapt_named){"k_norm", &a->k_norm}, p->q.dtype, p->cache.dim, a->norm_eps);
    if (rapt_given(&a->out_gate) && rapt_expect(c, "out_gate", &a->out_gate, rapt_query_types(p),
                                                rapt_output_shape(p, &a->q), RAPT_VECTORS))
        p->gate = rapt_vectors_of(&a->out_gate);
}
