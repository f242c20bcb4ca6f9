/* What a layer does around its attention, checked and lowered: the norms, the rotary embedding and the gate. */
#include "core/ops/softmax.h"

#include "core/operands.h"

#include <float.h>
#include <inttypes.h>

static void lower_rotary(rapt_checker *c, rapt_attention *p, const rapt_kvcache_args *a) {
    const rapt_tensor *cos = &a->rotary_cos, *sin = &a->rotary_sin;
    const char *layout = "[positions, R/2]";
    rapt_require(c, rapt_given(cos) && rapt_given(sin), "rotary_cos and rotary_sin must be given together");
    rapt_require(c, p->append, "rotary_cos is given without k and v, expected keys to rotate");
    if (!rapt_expect(c, "rotary_cos", cos, rapt_query_types(p) | RAPT_TYPE(RAPT_FLOAT32),
                     (rapt_shape){layout, 2, {RAPT_ANY, RAPT_ANY}}, RAPT_VECTORS) ||
        !rapt_expect(c, "rotary_sin", sin, RAPT_TYPE(cos->dtype), rapt_shape_like(cos, layout, cos->shape[1]),
                     RAPT_VECTORS) ||
        !rapt_require(c, 2 * cos->shape[1] <= p->cache.dim,
                      "rotary_cos has %" PRId64 " columns, expected at most D / 2 = %d", cos->shape[1],
                      p->cache.dim / 2))
        return;
    p->rotary = (rapt_rotary){.cos = rapt_view_of(cos, -1, 0, -1),
                              .sin = rapt_view_of(sin, -1, 0, -1),
                              .positions = (int32_t)cos->shape[0],
                              .pairs = (int32_t)cos->shape[1],
                              .interleaved = a->rotary_interleaved != 0};
}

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

static rapt_norm lower_norm(rapt_checker *c, const rapt_attention *p, rapt_named weights, double eps) {
    const rapt_tensor *t = weights.tensor;
    if (!rapt_given(t) ||
        !rapt_require(c, !rapt_is_quantised(&p->q), "%s is given with queries in %s, expected 16 or 32 bits",
                      weights.name, rapt_dtype_name(p->q.dtype)) ||
        !rapt_expect(c, weights.name, t, RAPT_TYPE(p->q.dtype) | RAPT_TYPE(RAPT_FLOAT32),
                     (rapt_shape){"[D]", 1, {p->cache.dim}}, RAPT_VECTORS))
        return (rapt_norm){0};
    return (rapt_norm){t->data, (int32_t)t->dtype, eps != 0 ? (float)eps : 1e-6f, 1 / (float)p->cache.dim};
}

void rapt_lower_layer(rapt_checker *c, rapt_attention *p, const rapt_kvcache_args *a) {
    if (rapt_given(&a->rotary_cos) || rapt_given(&a->rotary_sin))
        lower_rotary(c, p, a);
    if (rapt_given(&a->rotary_positions))
        lower_positions(c, p, a);
    rapt_require(c, a->norm_eps >= 0 && a->norm_eps <= FLT_MAX,
                 "norm_eps is %g, expected a finite float32 of 0 or more", a->norm_eps);
    rapt_require(c, p->append || !rapt_given(&a->k_norm),
                 "k_norm is given without k and v, expected keys to norm");
    p->q_norm = lower_norm(c, p, (rapt_named){"q_norm", &a->q_norm}, a->norm_eps);
    p->k_norm = lower_norm(c, p, (rapt_named){"k_norm", &a->k_norm}, a->norm_eps);
    if (rapt_given(&a->out_gate) && rapt_expect(c, "out_gate", &a->out_gate, rapt_query_types(p),
                                                rapt_output_shape(p, &a->q), RAPT_VECTORS))
        p->gate = rapt_vectors_of(&a->out_gate);
}
