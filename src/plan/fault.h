/* A bad value found inside a tensor. */
#ifndef RAPT_PLAN_FAULT_H
#define RAPT_PLAN_FAULT_H

#include "plan/problem.h"

typedef enum rapt_fault_kind {
    RAPT_FAULT_NONE,
    RAPT_FAULT_QUERY_OFFSETS,
    RAPT_FAULT_QUERY_LENGTH,
    RAPT_FAULT_BIAS_WIDTH,
    RAPT_FAULT_KEY_OFFSETS,
    RAPT_FAULT_APPEND_OFFSETS,
    RAPT_FAULT_CACHE_LENGTH,
    RAPT_FAULT_USED_LENGTH,
    RAPT_FAULT_OFFSET_LENGTH,
    RAPT_FAULT_APPEND,
    RAPT_FAULT_ROW,
    RAPT_FAULT_LEFTPAD,
    RAPT_FAULT_ROTARY,
    RAPT_FAULT_ROTARY_ROW,
    RAPT_FAULT_ROTARY_COUNT,
    RAPT_FAULT_PAGE,
    RAPT_FAULT_KEY_INDEX,
    RAPT_FAULT_SLOT,
    RAPT_FAULT_COPY_SOURCE,
    RAPT_FAULT_COPY_DESTINATION,
    RAPT_FAULT_TOKEN_OFFSETS,
    RAPT_FAULT_SOURCE,
    RAPT_FAULT_DESTINATION,
    RAPT_FAULT_SHARED_SLOT, /* `low` is the other request */
    RAPT_FAULT_CHECKPOINT,
    RAPT_FAULT_SHARED_CHECKPOINT, /* as the one above it */
    RAPT_FAULT_SLOPE,             /* `sequence` is the head */
    RAPT_FAULT_RATE,              /* likewise */
    RAPT_FAULT_RECORD,            /* `value` is the slot */
    RAPT_FAULT_KEPT,              /* `high` is the number of provisional tokens */
    RAPT_FAULT_TREE,              /* `low` is the token, and `high` the most that a tree may have */
    RAPT_FAULT_LONG_TREE,         /* likewise */
    RAPT_FAULT_SETTLED_SLOT,
    RAPT_FAULT_SETTLED_TWICE, /* as RAPT_FAULT_SHARED_SLOT */
    RAPT_FAULT_GROUP_SLOT,
    RAPT_FAULT_GROUP_COUNT,
    RAPT_FAULT_SHARED_GROUP_SLOT, /* as RAPT_FAULT_SHARED_SLOT */
    RAPT_FAULT_KINDS
} rapt_fault_kind;

/* `value` should have been in [low, high]. */
typedef struct rapt_fault {
    int32_t kind, sequence;
    int64_t value, low, high;
} rapt_fault;

/* Whether the value is in [low, high]. If it is not, fills in the fault's kind and numbers. */
RAPT_SHARED bool rapt_within(rapt_fault *fault, rapt_fault_kind kind, int64_t value, int64_t low,
                             int64_t high) {
    if (value >= low && value <= high)
        return true;
    fault->kind = kind;
    fault->value = value;
    fault->low = low;
    fault->high = high;
    return false;
}

/* A fault that is no range. Always false. */
RAPT_SHARED bool rapt_faulted(rapt_fault *fault, rapt_fault_kind kind, int64_t value, int64_t low,
                              int64_t high) {
    fault->kind = kind;
    fault->value = value;
    fault->low = low;
    fault->high = high;
    return false;
}

#endif
