/* Lightning attention: a recurrent operator with a slope for each head. */
#include "core/dispatch.h"
#include "core/recurrent.h"
#include "plan/pool.h"

rapt_status rapt_lightning(const rapt_lightning_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_LIGHTNING};
    rapt_recurrent *p = &problem.recurrent;
    rapt_lightning_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    static const rapt_recurrent_words words = {"q",
                                               "k",
                                               "v",
                                               {"[B, T, H, Dk]", "[total, H, Dk]"},
                                               {"[B, T, H, Dv]", "[total, H, Dv]"},
                                               "[slots, H, Dk, Dv]"};
    const rapt_recurrent_tensors tensors = {
        &words, &a.q, &a.k, &a.v, &a.out, &a.state, RAPT_REQUEST_TENSORS(a)};
    if (!rapt_lower_recurrent(&c, p, &tensors, rapt_optional_scale(&c, a.has_scale, a.scale, 1)) ||
        !rapt_expect(&c, "slope", &a.slope, RAPT_TYPE(RAPT_FLOAT32), (rapt_shape){"[H]", 1, {p->heads}}, 0))
        return c.status;
    p->slopes = rapt_view_of(&a.slope, -1, -1, 0);
    return rapt_dispatch(&c, &rapt_lightning_operator, &problem, exec);
}

static rapt_status check_values(const rapt_problem *problem) {
    rapt_fault fault;
    float slope;
    for (int h = 0; h < problem->recurrent.heads; h++)
        if (!rapt_read_slope(&problem->recurrent, h, &slope, &fault))
            return rapt_fail_fault(&fault);
    return rapt_check_requests(problem);
}

static void fetch(rapt_job_builder *b) {
    rapt_recurrent *p = &b->problem.recurrent;
    rapt_indices slopes = {.data = p->slopes.data, .row = p->slopes.head, .width = sizeof(float)};
    rapt_fetch_requests(b);
    rapt_fetch(b, &slopes, p->heads, 1, RAPT_FLOAT32);
    p->slopes.data = (char *)slopes.data;
}

static void describe(rapt_job_builder *b) {
    const rapt_recurrent *p = &b->problem.recurrent;
    float *slopes = rapt_job_array(b, p->heads, sizeof *slopes);
    rapt_fault unused;
    for (int h = 0; slopes && h < p->heads; h++)
        rapt_read_slope(p, h, &slopes[h], &unused);
    b->job.slopes = slopes;
    rapt_describe_requests(b);
}

const rapt_operator rapt_lightning_operator = {
    RAPT_MAX_STATE_SIZE, rapt_recurrent_needs, rapt_recurrent_example, check_values, fetch, describe};
