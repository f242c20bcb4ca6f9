#include "core/recurrent_layer.h"

#include "core/recurrent.h"
#include "plan/features.h"
#include "plan/host_layer.h"
#include "plan/host_rows.h"

#include <inttypes.h>

bool rapt_lower_filter(rapt_checker *c, rapt_recurrent *p, const rapt_conv_tensors *a, int64_t channels) {
    const rapt_tensor *weight = a->weight.tensor, *bias = a->bias.tensor;
    const unsigned types = RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->v.dtype);
    rapt_conv *conv = &p->conv;
    if (!rapt_expect(c, a->weight.name, weight, types, (rapt_shape){"[C, W]", 2, {channels, RAPT_ANY}}, 0) ||
        !rapt_require(c, weight->shape[1] >= 2 && weight->shape[1] <= RAPT_MAX_CONV_WIDTH,
                      "%s has width %" PRId64 ", expected 2 to %d", a->weight.name, weight->shape[1],
                      RAPT_MAX_CONV_WIDTH) ||
        (rapt_given(bias) && !rapt_expect(c, a->bias.name, bias, types, (rapt_shape){"[C]", 1, {channels}}, 0)))
        return false;
    conv->weights = rapt_view_of(weight, -1, 1, 0), conv->bias = rapt_view_of(bias, -1, -1, 0);
    conv->width = (int32_t)weight->shape[1];
    const int tap = rapt_dtype_bytes(weight->dtype), of_bias = rapt_dtype_bytes(bias->dtype);
    conv->has_quads = conv->width == 4 && conv->weights.token == tap && conv->weights.head == 4 * tap &&
                      (uintptr_t)weight->data % (4u * (unsigned)tap) == 0 &&
                      (!conv->bias.data ||
                       (conv->bias.head == of_bias && (uintptr_t)bias->data % (4u * (unsigned)of_bias) == 0));
    return true;
}

static void lower_conv(rapt_checker *c, rapt_recurrent *p, const rapt_layer_tensors *a) {
    const rapt_tensor *state = a->conv.state.tensor;
    const int64_t keys = (int64_t)p->heads / p->group * p->dim, values = (int64_t)p->heads * p->dim_v;
    if (!rapt_given(a->conv.weight.tensor)) {
        rapt_require(c, !rapt_given(a->conv.bias.tensor) && !rapt_given(state),
                     "%s is given without conv_weight, expected a convolution with it",
                     rapt_given(state) ? "conv_state" : "conv_bias");
        return;
    }
    if (!rapt_lower_filter(c, p, &a->conv, 2 * keys + values) ||
        !rapt_require(
            c, rapt_given(state) || rapt_given(a->recent),
            "conv_weight is given without conv_state or recent, expected one to hold the last inputs"))
        return;
    int32_t *first = p->conv.first_channel;
    if (p->gates.erases)
        first[RAPT_KEY_PART] = (int32_t)keys, first[RAPT_VALUE_PART] = (int32_t)(2 * keys);
    else
        first[RAPT_KEY_PART] = (int32_t)values, first[RAPT_QUERY_PART] = (int32_t)(values + keys);
    if (rapt_given(state) &&
        rapt_expect(c, "conv_state", state, RAPT_TYPE(p->v.dtype),
                    (rapt_shape){"[slots, C, W - 1]", 3, {p->pool.slots, 2 * keys + values, p->conv.width - 1}},
                    rapt_given(a->recent) ? 0 : RAPT_WRITTEN))
        p->conv.history = rapt_view_of(state, 0, 2, 1);
}

bool rapt_lower_records(rapt_checker *c, rapt_recurrent *p, const rapt_tensor *recent) {
    const int bytes = p->recent.layout.bytes;
    if (!rapt_expect(c, "recent", recent, RAPT_TYPE(RAPT_UINT8),
                     (rapt_shape){"[slots, recent_bytes(...)]", 2, {p->pool.slots, (int64_t)p->heads * bytes}},
                     RAPT_VECTORS | RAPT_WRITTEN))
        return false;
    p->recent.records = rapt_view_of(recent, 0, -1, -1);
    p->recent.records.head = bytes;
    return rapt_require(c, rapt_is_aligned(&p->recent.records, RAPT_RECORD_ALIGNMENT),
                        "recent is at address %p with stride %" PRId64 ", expected multiples of %d",
                        recent->data, recent->strides[0], RAPT_RECORD_ALIGNMENT);
}

static rapt_record_layout layout_of(const rapt_recurrent *p, int64_t drafts) {
    const rapt_rule rule = p->gates.per_channel ? RAPT_CHANNEL_GATES
                           : p->gates.erases    ? RAPT_HEAD_GATES
                                                : RAPT_NO_ERASING;
    return rapt_record_layout_of((rapt_record_sizes){
        RAPT_RECENT_VERSION, (uint8_t)p->q.dtype, (uint8_t)rule, (uint8_t)p->conv.width, (uint16_t)p->dim,
        (uint16_t)p->dim_v, (uint32_t)p->heads, (uint32_t)(p->heads / p->group), (uint32_t)drafts});
}

static bool require_count(rapt_checker *c, const char *name, int64_t count, int least, int most) {
    return rapt_require(c, count >= least && count <= most, "%s is %" PRId64 ", expected %d to %d", name, count,
                        least, most);
}

void rapt_lower_recurrent_layer(rapt_checker *c, rapt_recurrent *p, const rapt_layer_tensors *a) {
    rapt_recent *recent = &p->recent;
    if (!require_count(c, "drafts", a->drafts, 0, RAPT_MAX_DRAFTS))
        return;
    lower_conv(c, p, a);
    recent->layout = layout_of(p, a->drafts);
    if (!rapt_given(a->recent)) {
        const char *option = a->drafts                    ? "drafts"
                             : rapt_given(a->provisional) ? "provisional"
                             : rapt_given(a->kept)        ? "kept"
                             : rapt_given(a->tree_mask)   ? "tree_mask"
                             : a->batch_invariant         ? "batch_invariant"
                                                          : NULL;
        rapt_require(c, !option, "%s is given without recent, expected that pool with it", option);
        return;
    }
    rapt_lower_records(c, p, a->recent);
    if (rapt_given(a->provisional) && rapt_expect(c, "provisional", a->provisional, RAPT_TYPE(RAPT_BOOL),
                                                  (rapt_shape){"[B]", 1, {p->batch}}, 0))
        recent->provisional = rapt_indices_of(a->provisional);
    recent->kept = rapt_optional_indices(c, "kept", a->kept, "[B]", p->batch);
    recent->tree = rapt_lower_token_indices(c, p, "tree_mask", a->tree_mask);
    recent->batch_invariant = a->batch_invariant != 0;
    rapt_require(c, !a->batch_invariant || p->pool.state.dtype == RAPT_FLOAT32,
                 "batch_invariant is given with a state in %s, expected float32",
                 rapt_dtype_name(p->pool.state.dtype));
}

rapt_status rapt_recent_bytes(const rapt_recent_sizes *sizes, int64_t *bytes) {
    rapt_checker c = {0};
    rapt_recent_sizes s;
    rapt_take_struct(&c, "sizes", &s, sizeof s, sizes);
    rapt_require(&c, bytes, "bytes is null, expected a place for the answer");
    require_count(&c, "heads", s.heads, 1, RAPT_MAX_SIZE);
    require_count(&c, "key_size", s.key_size, 1, RAPT_MAX_STATE_SIZE);
    require_count(&c, "value_size", s.value_size, 1, RAPT_MAX_STATE_SIZE);
    require_count(&c, "drafts", s.drafts, 0, RAPT_MAX_DRAFTS);
    rapt_require(&c, s.key_heads > 0 && s.heads % s.key_heads == 0,
                 "key_heads is %" PRId64 ", expected a divisor of heads, %" PRId64, s.key_heads, s.heads);
    rapt_require(&c, !s.conv_width || (s.conv_width >= 2 && s.conv_width <= RAPT_MAX_CONV_WIDTH),
                 "conv_width is %" PRId64 ", expected 0, or 2 to %d", s.conv_width, RAPT_MAX_CONV_WIDTH);
    if (!rapt_require(&c, s.dtype >= RAPT_FLOAT16 && s.dtype <= RAPT_FLOAT32,
                      "dtype is %s, expected float16, bfloat16 or float32", rapt_dtype_name(s.dtype)))
        return c.status;
    const rapt_recurrent p = {.heads = (int32_t)s.heads,
                              .dim = (int32_t)s.key_size,
                              .dim_v = (int32_t)s.value_size,
                              .q.dtype = (int32_t)s.dtype,
                              .group = 1,
                              .gates.per_channel = s.channel_gates != 0,
                              .conv.width = (int32_t)s.conv_width};
    *bytes = s.heads * layout_of(&p, s.drafts).bytes;
    return RAPT_OK;
}

void rapt_layer_example(const rapt_needs *n, rapt_problem *problem) {
    static const float weights;
    rapt_recurrent *p = &problem->recurrent;
    p->settles = problem->op == RAPT_OP_SETTLE_STATES;
    p->steps.rates.dtype = problem->op == RAPT_OP_MAMBA2 ? RAPT_FLOAT32 : RAPT_ABSENT;
    p->conv = (rapt_conv){.width = n->features & RAPT_FEATURE_CAUSAL_CONV ? RAPT_MAX_CONV_WIDTH : 0,
                          .has_quads = true};
    p->gated_norm.norm.weights = n->features & RAPT_FEATURE_GATED_NORM ? (const char *)&weights : NULL;
    p->recent.records.dtype = n->features & RAPT_FEATURE_RECENT ? RAPT_UINT8 : RAPT_ABSENT;
    p->recent.layout = layout_of(p, 0);
}

rapt_status rapt_check_layer(const rapt_recurrent *p) {
    rapt_layer_request x;
    rapt_record_layout layout;
    rapt_fault fault;
    for (int head = 0; head < p->heads && p->steps.rates.data; head++)
        if (!rapt_rate_is_sound(p, head, &fault))
            return rapt_fail_fault(&fault);
    for (int b = 0; b < p->batch && rapt_has_recent(p); b++) {
        const int source = rapt_request_at(p, b).source;
        for (int head = 0; head < p->heads && source >= 0; head++)
            __builtin_prefetch(rapt_record_at(p, source, head));
        for (int head = 0; head < p->heads; head++)
            if (!rapt_read_layer_request(p, b, head, &x, &layout, &fault))
                return rapt_fail_fault(&fault);
    }
    return RAPT_OK;
}
