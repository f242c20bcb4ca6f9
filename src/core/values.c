#include "core/values.h"

#include "base/error.h"
#include "plan/mask.h"
#include "plan/request.h"

#include <stdlib.h>

static bool pages_exist(const rapt_attention *p, const rapt_sequence *s, int begin, int end,
                        rapt_fault *fault) {
    if (!p->table.width || begin == end)
        return true;
    for (int column = begin / p->cache.page_size; column <= (end - 1) / p->cache.page_size; column++)
        if (!rapt_page_exists(p, rapt_page_of(p, s->row, column), fault))
            return false;
    return true;
}

static bool sequences_are_legal(const rapt_attention *p, rapt_fault *fault) {
    for (int b = 0; b < p->batch; b++) {
        rapt_sequence s;
        if (!rapt_resolve(p, b, &s, fault) ||
            !pages_exist(p, &s, s.new_position, s.new_position + s.new_len, fault))
            return false;
        if (!s.q_len)
            continue;
        const rapt_range keys = rapt_visible(p, &s, 0, s.q_len - 1);
        const int tree_start = rapt_tree_start(p, &s),
                  plain = rapt_max(rapt_min(keys.end, tree_start), keys.begin);
        if (!pages_exist(p, &s, s.k_start + keys.begin, s.k_start + plain, fault))
            return false;
        const uint64_t tree = rapt_tree_bits(p, &s, 0, s.q_len - 1);
        for (int j = plain; j < keys.end; j++)
            if (rapt_tree_shows(tree_start, tree, j) &&
                !pages_exist(p, &s, s.k_start + j, s.k_start + j + 1, fault))
                return false;
    }
    return true;
}

static bool slots_exist(const rapt_writing *p, rapt_fault *fault) {
    for (fault->sequence = 0; fault->sequence < p->tokens; fault->sequence++)
        if (!rapt_slot_exists(&p->cache, rapt_index(&p->slots, fault->sequence, 0), fault))
            return false;
    return true;
}

typedef struct writer {
    int32_t slot, request;
} writer;

static int by_slot(const void *a, const void *b) {
    return ((const writer *)a)->slot - ((const writer *)b)->slot;
}

/* `writers` has room for the batch. Sorting them spares a comparison of every pair of requests. */
static bool requests_are_legal(const rapt_lightning_problem *p, writer *writers, rapt_fault *fault) {
    rapt_request r;
    float slope;
    for (int h = 0; h < p->heads; h++)
        if (!rapt_read_slope(p, h, &slope, fault))
            return false;
    for (int b = 0; b < p->batch; b++) {
        if (!rapt_resolve_request(p, b, &r, fault))
            return false;
        writers[b] = (writer){r.destination, b};
    }
    qsort(writers, (size_t)p->batch, sizeof *writers, by_slot);
    for (int b = 0; b < p->batch; b++) {
        rapt_resolve_request(p, b, &r, fault);
        const writer named[] = {{r.destination, b}, {r.source, b}};
        for (int i = 0; i < 2; i++) {
            const writer *other = bsearch(&named[i], writers, (size_t)p->batch, sizeof *writers, by_slot);
            if (other && !rapt_slots_are_apart(p, &r, other->request, fault))
                return false;
        }
    }
    return true;
}

rapt_status rapt_check_values(const rapt_problem *problem) {
    rapt_fault fault;
    bool legal = true;
    if (problem->op == RAPT_OP_ATTENTION)
        legal = sequences_are_legal(&problem->attention, &fault);
    if (problem->op == RAPT_OP_WRITE)
        legal = slots_exist(&problem->writing, &fault);
    if (problem->op == RAPT_OP_LIGHTNING) {
        writer *writers = malloc(((size_t)problem->lightning.batch + 1) * sizeof *writers);
        if (!writers)
            return rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate memory to check %d requests",
                             problem->lightning.batch);
        legal = requests_are_legal(&problem->lightning, writers, &fault);
        free(writers);
    }
    return legal ? RAPT_OK : rapt_fail_fault(&fault);
}
