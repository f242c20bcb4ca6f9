/* rapt_settle_states, as requests without tokens. What its tensors' shapes do not say, each slot does. */
#include "core/dispatch.h"
#include "core/recurrent.h"
#include "core/recurrent_layer.h"
#include "plan/recent.h"

#include <inttypes.h>

static void lower_history(rapt_checker *c, rapt_recurrent *p, const rapt_tensor *history) {
    if (!rapt_expect(c, "conv_state", history, RAPT_FLOAT_TYPES,
                     (rapt_shape){"[slots, C, W - 1]", 3, {p->pool.slots, RAPT_ANY, RAPT_ANY}}, RAPT_WRITTEN))
        return;
    const int64_t keys = history->shape[1] - (int64_t)p->heads * p->dim_v, ages = history->shape[2];
    if (!rapt_require(c, keys > 0 && keys % (2 * p->dim) == 0 && ages && ages < RAPT_MAX_CONV_WIDTH,
                      "conv_state has %" PRId64 " channels of %" PRId64
                      " inputs, expected 2 Hk Dk + H Dv of 1 to %d",
                      history->shape[1], ages, RAPT_MAX_CONV_WIDTH - 1))
        return;
    p->conv.history = rapt_view_of(history, 0, 2, 1);
    p->conv.width = (int32_t)ages + 1, p->conv.first_channel[RAPT_VALUE_PART] = (int32_t)keys;
}

rapt_status rapt_settle_states(const rapt_settle_states_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_SETTLE_STATES};
    rapt_recurrent *p = &problem.recurrent;
    rapt_settle_states_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    const int64_t *sizes = a.state.shape;
    if (!rapt_expect(&c, "state", &a.state, RAPT_FLOAT_TYPES,
                     (rapt_shape){"[slots, H, Dk, Dv]", 4, {RAPT_ANY, RAPT_ANY, RAPT_ANY, RAPT_ANY}},
                     RAPT_WRITTEN) ||
        !rapt_require(&c,
                      sizes[1] && sizes[2] && sizes[3] && sizes[2] <= RAPT_MAX_STATE_SIZE &&
                          sizes[3] <= RAPT_MAX_STATE_SIZE,
                      "state has %" PRId64 " heads of %" PRId64 " by %" PRId64
                      ", expected 1 or more, of 1 to %d",
                      sizes[1], sizes[2], sizes[3], RAPT_MAX_STATE_SIZE) ||
        !rapt_expect(&c, "slots", &a.slots, RAPT_INDEX_TYPES, (rapt_shape){"[count]", 1, {RAPT_ANY}}, 0) ||
        !rapt_require(&c, a.slots.shape[0] * sizes[1] <= RAPT_MAX_SIZE / 8,
                      "slots names %" PRId64 " heads in all, expected at most %d", a.slots.shape[0] * sizes[1],
                      RAPT_MAX_SIZE / 8))
        return c.status;
    *p = (rapt_recurrent){
        (int32_t)a.slots.shape[0],         (int32_t)sizes[1], (int32_t)sizes[2], (int32_t)sizes[3],
        .q.dtype = (int32_t)a.state.dtype, .group = 1,        .settles = true};
    rapt_lower_state(&c, p, &a.state);
    p->pool.sources = p->pool.destinations = rapt_indices_of(&a.slots);
    const int64_t bytes = a.recent.ndim == 2 ? a.recent.shape[1] : 0;
    p->recent.layout.bytes = bytes > 0 && bytes <= RAPT_MAX_SIZE ? (int32_t)(bytes / p->heads) : 0;
    rapt_require(&c,
                 a.recent.ndim != 2 || (p->recent.layout.bytes >= (int)sizeof(rapt_record_header) &&
                                        bytes % ((int64_t)p->heads * RAPT_RECORD_ALIGNMENT) == 0),
                 "recent has slots of %" PRId64 " bytes, expected recent_bytes(...) of %d heads", bytes,
                 p->heads);
    rapt_lower_records(&c, p, &a.recent);
    p->recent.kept = rapt_optional_indices(&c, "kept", &a.kept, "[count]", p->batch);
    if (rapt_given(&a.conv_state))
        lower_history(&c, p, &a.conv_state);
    return c.status ? c.status : rapt_dispatch(&c, &rapt_settle_states_operator, &problem, exec);
}

const rapt_operator rapt_settle_states_operator = {RAPT_MAX_STATE_SIZE, rapt_recurrent_needs,
                                                   rapt_recurrent_example, rapt_check_requests};
