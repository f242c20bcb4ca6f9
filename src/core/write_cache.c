/* rapt_write_cache, checked and lowered. */
#include "core/dispatch.h"
#include "core/operands.h"

rapt_status rapt_write_cache(const rapt_write_cache_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_WRITE};
    rapt_writing *p = &problem.writing;
    rapt_write_cache_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    if (!rapt_expect_cache(&c, (rapt_named){"k_cache", &a.k_cache}, (rapt_named){"v_cache", &a.v_cache},
                           RAPT_FLOAT_TYPES | RAPT_TYPE(RAPT_FLOAT8_E4M3),
                           (rapt_shape){"[pages, page, Hk, D]", 4, {RAPT_ANY, RAPT_ANY, RAPT_ANY, RAPT_ANY}},
                           RAPT_WRITTEN, &p->cache))
        return c.status;
    const unsigned types = p->cache.dtype == RAPT_FLOAT8_E4M3
                               ? RAPT_TYPE(RAPT_FLOAT16) | RAPT_TYPE(RAPT_BFLOAT16)
                               : RAPT_TYPE(p->cache.dtype);
    const rapt_shape rows = {"[tokens, Hk, D]", 3, {RAPT_ANY, p->cache.kv_heads, p->cache.dim}};
    if (!rapt_expect_new_rows(&c, &a.k, &a.v, types, rows, &p->cache) ||
        !rapt_expect(&c, "slots", &a.slots, RAPT_INDEX_TYPES, (rapt_shape){"[tokens]", 1, {a.k.shape[0]}}, 0))
        return c.status;
    p->dtype = (int32_t)a.k.dtype;
    p->tokens = (int32_t)a.k.shape[0];
    p->k = rapt_vectors_of(&a.k);
    p->v = rapt_vectors_of(&a.v);
    p->slots = rapt_indices_of(&a.slots);
    p->cache.k_descale =
        rapt_optional_descale(&c, "k_descale", &a.k_descale, "[tokens, Hk]", p->tokens, &p->cache);
    p->cache.v_descale =
        rapt_optional_descale(&c, "v_descale", &a.v_descale, "[tokens, Hk]", p->tokens, &p->cache);
    return rapt_dispatch(&c, &problem, exec);
}
