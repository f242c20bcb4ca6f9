/* rapt_merge, checked and lowered. */
#include "core/dispatch.h"
#include "core/operands.h"

rapt_status rapt_merge(const rapt_merge_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_merge_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    const int ndim = a.out_a.ndim == 3 ? 3 : 4;
    const char *layout = ndim == 3 ? "[total_q, H, Dv]" : "[B, Lq, H, Dv]";
    rapt_expect(&c, "out_a", &a.out_a, RAPT_FLOAT_TYPES,
                (rapt_shape){layout, ndim, {RAPT_ANY, RAPT_ANY, RAPT_ANY, RAPT_ANY}}, RAPT_VECTORS);
    if (!rapt_expect_row_count(&c, "out_a", &a.out_a))
        return c.status;
    const int64_t *sizes = a.out_a.shape + ndim - 3;
    const rapt_shape shape = rapt_shape_like(&a.out_a, layout, sizes[2]);
    rapt_expect(&c, "out_b", &a.out_b, RAPT_TYPE(a.out_a.dtype), shape, RAPT_VECTORS);
    if (!rapt_expect(&c, "out", &a.out, RAPT_TYPE(a.out_a.dtype), shape, RAPT_VECTORS | RAPT_WRITTEN))
        return c.status;

    rapt_problem problem = {.op = RAPT_OP_MERGE,
                            .merging = {.dtype = (int32_t)a.out_a.dtype,
                                        .batch = ndim == 4 ? (int32_t)a.out_a.shape[0] : 1,
                                        .tokens = (int32_t)sizes[0],
                                        .heads = (int32_t)sizes[1],
                                        .dim = (int32_t)sizes[2],
                                        .out_a = rapt_vectors_of(&a.out_a),
                                        .out_b = rapt_vectors_of(&a.out_b),
                                        .out = rapt_vectors_of(&a.out)}};
    problem.merging.lse_a = rapt_expect_lse(&c, "lse_a", &a.lse_a, &a.out_a, 0);
    problem.merging.lse_b = rapt_expect_lse(&c, "lse_b", &a.lse_b, &a.out_a, 0);
    problem.merging.lse = rapt_expect_lse(&c, "lse", &a.lse, &a.out_a, RAPT_WRITTEN);
    return rapt_dispatch(&c, &problem, exec);
}
