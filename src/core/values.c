#include "core/values.h"

#include "plan/mask.h"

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
        if (!pages_exist(p, &s, s.k_start + keys.begin, s.k_start + keys.end, fault))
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

bool rapt_values_are_legal(const rapt_problem *problem, rapt_fault *fault) {
    switch (problem->op) {
    case RAPT_OP_ATTENTION:
        return sequences_are_legal(&problem->attention, fault);
    case RAPT_OP_WRITE:
        return slots_exist(&problem->writing, fault);
    case RAPT_OP_MERGE:
        break;
    }
    return true;
}
