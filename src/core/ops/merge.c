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
                            .merging = {.batch = ndim == 4 ? (int32_t)a.out_a.shape[0] : 1,
                                        .tokens = (int32_t)sizes[0],
                                        .heads = (int32_t)sizes[1],
                                        .dim = (int32_t)sizes[2],
                                        .out_a = rapt_vectors_of(&a.out_a),
                                        .out_b = rapt_vectors_of(&a.out_b),
                                        .out = rapt_vectors_of(&a.out)}};
    problem.merging.lse_a = rapt_expect_lse(&c, "lse_a", &a.lse_a, &a.out_a, 0);
    problem.merging.lse_b = rapt_expect_lse(&c, "lse_b", &a.lse_b, &a.out_a, 0);
    problem.merging.lse = rapt_expect_lse(&c, "lse", &a.lse, &a.out_a, RAPT_WRITTEN);
    return rapt_dispatch(&c, &rapt_merge_operator, &problem, exec);
}

static rapt_needs needs_of(const rapt_problem *problem) {
    const rapt_merging *p = &problem->merging;
    return rapt_sized_needs(p->out.dtype, p->dim, p->dim, p->heads, p->heads, RAPT_FEATURE_MERGE);
}

static void describe(rapt_job_builder *b) {
    const rapt_merging *p = &b->problem.merging;
    rapt_job *job = &b->job;
    rapt_tensor *outs[] = {&job->out_a, &job->out_b, &job->out},
                *lses[] = {&job->lse_a, &job->lse_b, &job->lse};
    const rapt_view out_views[] = {p->out_a, p->out_b, p->out}, lse_views[] = {p->lse_a, p->lse_b, p->lse};
    for (int i = 0; i < 3; i++) {
        *outs[i] = rapt_job_rows(b, out_views[i], p->batch, p->tokens, p->heads, p->dim);
        *lses[i] = rapt_job_rows(b, lse_views[i], p->batch, p->tokens, p->heads, 0);
    }
}

const rapt_operator rapt_merge_operator = {RAPT_MAX_HEAD_SIZE, needs_of, .describe = describe};
