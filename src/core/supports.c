/* What the library has and can run, asked without tensors. */
#include "base/census.h"
#include "core/dispatch.h"
#include "core/plugins.h"
#include "core/registry.h"
#include "plan/hadamard.h"

#include <inttypes.h>

#define ROW(name, FEATURE) {&rapt_##name##_operator, RAPT_FEATURE_##FEATURE},
static const struct {
    const rapt_operator *row;
    uint64_t feature;
} operators[] = {RAPT_OPERATORS(ROW)};

#define OTHER_OPERATORS (RAPT_OPERATOR_FEATURES & ~(uint64_t)RAPT_FEATURE_SOFTMAX)

#define WITH_RECENT (RAPT_FEATURE_GATED_DELTA_RULE | RAPT_FEATURE_MAMBA2 | RAPT_FEATURE_SETTLE_STATES)

static bool require_size(rapt_checker *c, const char *name, int64_t size, int least, int most) {
    return rapt_require(c, size >= least && size <= most, "%s is %" PRId64 ", expected %d to %d", name, size,
                        least, most);
}

/* Checks a caller's needs, and fills in the defaults and the implied features. */
static bool complete_needs(rapt_checker *c, rapt_needs *n) {
    if (n->dtype == RAPT_FLOAT8_E4M3)
        n->dtype = RAPT_BFLOAT16, n->features |= RAPT_FEATURE_FP8_QUERIES;
    n->features |= rapt_when(n->features & RAPT_SMALL_CACHES, RAPT_FEATURE_TOKEN_SCALES);
    n->features |=
        rapt_when(n->features & RAPT_FEATURE_FP8_QUERIES ||
                      (n->features & RAPT_FEATURE_TOKEN_SCALES && !(n->features & RAPT_QUANTISED_FEATURES)),
                  RAPT_FEATURE_FP8_CACHE);
    n->features |= rapt_when(n->features & RAPT_FEATURE_ROTARY_POSITIONS, RAPT_FEATURE_ROTARY);
    n->features |= rapt_when(n->features & RAPT_WAYS_OF_SELECTING, RAPT_FEATURE_SELECT_KEYS);
    const uint64_t asked = n->features;
    int most = RAPT_MAX_HEAD_SIZE;
    for (int op = 0; op < RAPT_OP_COUNT; op++)
        most = asked & operators[op].feature ? rapt_min(most, operators[op].row->max_head_size) : most;
    n->value_size = n->value_size ? n->value_size : n->head_size;
    n->heads = n->heads ? n->heads : n->kv_heads ? n->kv_heads : 1;
    n->kv_heads = n->kv_heads ? n->kv_heads : n->heads;
    n->features |= rapt_when(n->page_size, RAPT_FEATURE_PAGED);
    if (!(asked & OTHER_OPERATORS) ||
        n->features &
            ~(OTHER_OPERATORS | RAPT_POOL_OPTIONS | RAPT_RECURRENT_LAYER_OPTIONS | RAPT_FEATURE_GRAPH |
              rapt_when(asked & RAPT_FEATURE_RECENT, RAPT_FEATURE_TREE_MASK | RAPT_FEATURE_BATCH_INVARIANT) |
              rapt_when(asked & RAPT_FEATURE_SELECT_KEYS,
                        RAPT_SELECTING_OPTIONS | RAPT_FEATURE_KEY_RATIO | RAPT_WAYS_OF_SELECTING)))
        n->features |= RAPT_FEATURE_SOFTMAX |
                       rapt_when(n->value_size != n->head_size, RAPT_FEATURE_VALUE_SIZE) |
                       rapt_when(asked & RAPT_FEATURE_ROTARY, RAPT_FEATURE_APPEND);
    n->features = rapt_with_tree_positions(
        n->features | rapt_when(asked & RAPT_FEATURE_TREE_POSITIONS, RAPT_FEATURE_TREE_MASK));
    return rapt_expect_device(c, n->device) &&
           rapt_require(c,
                        !(asked & RAPT_POOL_OPTIONS) ||
                            asked & (RAPT_FEATURE_LIGHTNING | RAPT_FEATURE_CAUSAL_CONV | WITH_RECENT),
                        "checkpoints or transposed_state is asked for, expected lightning or gated_delta_rule "
                        "with it") &&
           rapt_require(c, !(asked & RAPT_FEATURE_RECENT) || asked & WITH_RECENT,
                        "recent is asked for, expected gated_delta_rule or mamba2 with it") &&
           rapt_require(c, !(asked & RAPT_FEATURE_GATED_NORM) || asked & RAPT_FEATURE_GATED_DELTA_RULE,
                        "gated_norm is asked for, expected gated_delta_rule with it") &&
           rapt_require(c, !(asked & RAPT_FEATURE_SHARED_PREFIX) || !(asked & RAPT_FEATURE_BATCH_INVARIANT),
                        "shared_prefix is asked for with batch_invariant, which no call combines") &&
           rapt_require(c, n->dtype >= RAPT_FLOAT16 && n->dtype <= RAPT_FLOAT32,
                        "dtype is %s, expected float16, bfloat16 or float32", rapt_dtype_name(n->dtype)) &&
           require_size(c, "head_size", n->head_size, 1, most) &&
           require_size(c, "value_size", n->value_size, 1, most) &&
           require_size(c, "page_size", n->page_size, !!(asked & RAPT_FEATURE_PAGED), RAPT_MAX_SIZE) &&
           require_size(c, "heads", n->heads, 1, RAPT_MAX_SIZE) &&
           require_size(c, "kv_heads", n->kv_heads, 1, RAPT_MAX_SIZE) &&
           rapt_require(c, n->heads % n->kv_heads == 0,
                        "heads is %" PRId64 ", expected a multiple of kv_heads, %" PRId64, n->heads,
                        n->kv_heads) &&
           rapt_require(c,
                        !rapt_format_has(rapt_type_with(asked & RAPT_SMALL_CACHES, 0), RAPT_ROTATED) ||
                            (n->head_size | n->value_size) % RAPT_LEAST_ROTATION == 0,
                        "a cache of integers is asked for, expected head sizes that are multiples of %d",
                        RAPT_LEAST_ROTATION);
}

rapt_status rapt_supports(const rapt_needs *needs, const char *provider, rapt_plan *plan) {
    rapt_checker c = {0};
    rapt_problem example = {0};
    rapt_call call = {.problem = &example, .exec.provider = provider};
    rapt_plan found;
    if (!rapt_take_struct(&c, "needs", &call.needs, sizeof call.needs, needs) ||
        !complete_needs(&c, &call.needs))
        return c.status;
    call.needs.size = sizeof call.needs;
    example.device = call.needs.device;
    while (example.op + 1 < RAPT_OP_COUNT && !(call.needs.features & operators[example.op].feature))
        example.op++;
    if (operators[example.op].row->example)
        operators[example.op].row->example(&call.needs, &example);
    if (rapt_choose(&call, &found, &c.status) && plan)
        rapt_give_struct(&c, "plan", &found, sizeof found, plan);
    return c.status;
}

int64_t rapt_provider_count(void) {
    rapt_load_installed();
    int count = 0;
    while (rapt_listed(count))
        count++;
    return count;
}

static bool require_index(rapt_checker *c, int64_t index, int64_t count) {
    return rapt_require(c, index >= 0 && index < count, "index is %" PRId64 ", expected 0 to %" PRId64, index,
                        count - 1);
}

rapt_status rapt_provider_at(int64_t index, rapt_provider_info *info) {
    rapt_checker c = {0};
    if (require_index(&c, index, rapt_provider_count()))
        rapt_give_struct(&c, "info", &rapt_listed((int)index)->info, sizeof *info, info);
    return c.status;
}

int64_t rapt_kernel_count(void) {
    int64_t count = 0;
    for (int i = 0; rapt_listed(i); i++)
        if (rapt_listed(i)->list_kernels)
            rapt_listed(i)->list_kernels();
    for (const rapt_kernel *kernel = rapt_first_kernel(); kernel; kernel = kernel->next)
        count++;
    return count;
}

rapt_status rapt_kernel_at(int64_t index, rapt_kernel_info *info) {
    rapt_checker c = {0};
    if (!require_index(&c, index, rapt_kernel_count()))
        return c.status;
    const rapt_kernel *kernel = rapt_first_kernel();
    while (index--)
        kernel = kernel->next;
    const rapt_kernel_info ours = {sizeof ours, kernel->provider, kernel->name,
                                   __atomic_load_n(&kernel->launches, __ATOMIC_RELAXED)};
    rapt_give_struct(&c, "info", &ours, sizeof ours, info);
    return c.status;
}
