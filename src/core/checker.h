/* Checks a call's arguments one by one. The first failure sticks and makes the later checks do nothing, so
 * that a lowering reads straight down and tests the status only before it computes with a size. */
#ifndef RAPT_CORE_CHECKER_H
#define RAPT_CORE_CHECKER_H

#include "base/error.h"
#include "core/overlap.h"
#include "plan/format.h"

#define RAPT_INDEX_TYPES (RAPT_TYPE(RAPT_INT32) | RAPT_TYPE(RAPT_INT64))

enum { RAPT_ANY = -1, RAPT_MAX_OPERANDS = 36 };

enum {
    RAPT_VECTORS = 1, /* the last dimension is contiguous */
    RAPT_WRITTEN = 2,
    /* Of a cache. */
    RAPT_WRITTEN_ALIKE = 4, /* K and V get the same rows, so they may be one tensor */
    RAPT_PAGED = 8          /* the table says which pages are used, so V may be K's pool from another page on */
};

typedef struct rapt_shape {
    const char *layout; /* as the manual writes it: "[B, Lq, H, D]" */
    int ndim;
    int64_t sizes[RAPT_MAX_DIMS]; /* or RAPT_ANY */
} rapt_shape;

typedef struct rapt_operand {
    const char *name;
    const rapt_tensor *tensor;
    rapt_extent extent;
    bool written;
    const rapt_tensor *partner; /* which it may overlap */
} rapt_operand;

typedef struct rapt_checker {
    rapt_status status;
    const char *first; /* the first tensor, whose device all the others share */
    rapt_device device;
    int count;
    rapt_operand operands[RAPT_MAX_OPERANDS];
} rapt_checker;

static inline bool rapt_given(const rapt_tensor *t) {
    return t->dtype != RAPT_ABSENT;
}

/* Ends the message of a failure with the names of these types. */
void rapt_fail_types(unsigned types);

/* Each returns whether every check so far has passed. */

/* Fails with RAPT_ERROR_VALUE. */
bool rapt_refuse(rapt_checker *c, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Refuses unless the condition holds. A macro, so that a right call does not pay for the message's arguments.
 */
#define rapt_require(c, condition, ...) ((condition) ? !(c)->status : rapt_refuse(c, __VA_ARGS__))

/* Copies a caller's struct, which may be older and shorter or newer and longer than `size`. Null is zeros. */
bool rapt_take_struct(rapt_checker *c, const char *name, void *ours, size_t size, const void *theirs);

/* The reverse, for an answer: fills in as much as the caller's struct has room for. */
bool rapt_give_struct(rapt_checker *c, const char *name, const void *ours, size_t size, void *theirs);

/* The tensor must outlive the checker. */
bool rapt_expect(rapt_checker *c, const char *name, const rapt_tensor *t, unsigned types, rapt_shape shape,
                 unsigned flags);

/* The last dimension is from 1 to `most`. */
bool rapt_expect_head_size(rapt_checker *c, const char *name, const rapt_tensor *t, int most);

/* A field that the caller has set has its has_ flag, without which it would be ignored. */
bool rapt_expect_flag(rapt_checker *c, int64_t flag, const char *flag_name, const char *name, bool is_set);

double rapt_optional_scale(rapt_checker *c, int64_t has_scale, double scale, double otherwise);

/* No written tensor shares memory with itself or with another. */
bool rapt_expect_apart(rapt_checker *c);

/* The view of a checked tensor, given which dimension is which; -1 where there is none. */
rapt_view rapt_view_of(const rapt_tensor *t, int outer, int token, int head);

/* The view of [outer, token, head, D] or [token, head, D]. */
rapt_view rapt_vectors_of(const rapt_tensor *t);

rapt_indices rapt_indices_of(const rapt_tensor *t);

/* Of [B, tokens], or of packed [tokens] as if every row had them all. */
rapt_indices rapt_token_indices_of(const rapt_tensor *t);

bool rapt_expect_device(rapt_checker *c, rapt_device device);

/* The device as torch prints it. */
typedef struct rapt_device_name {
    char text[64];
} rapt_device_name;
rapt_device_name rapt_name_device(rapt_device device);

#endif
