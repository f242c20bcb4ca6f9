/* The table of GPU kernels: what each declares. A route asks it for the first kernel of some roles that has
 * all of a problem's features. */
#ifndef RAPT_PLAN_ROUTE_KERNELS_H
#define RAPT_PLAN_ROUTE_KERNELS_H

#include "plan/route.h"

enum {
    RAPT_ROLE_BIASED = 1 << 0,
    RAPT_ROLE_DECODE = 1 << 1,
    RAPT_ROLE_FP8_PREFILL = 1 << 2, /* the products themselves are in FP8 */
    RAPT_ROLE_PREFILL = 1 << 3,
    RAPT_ROLE_WIDE = 1 << 4,
    RAPT_ROLE_WIDE_SPARSE = 1 << 5,
    RAPT_ROLE_SPARSE = 1 << 6,
    RAPT_ROLE_SELECT = 1 << 7,
    RAPT_ROLE_LIGHTNING_STEP = 1 << 8,
    RAPT_ROLE_LIGHTNING_CHUNKS = 1 << 9,
    RAPT_ROLE_DELTA_STEP = 1 << 10,
    RAPT_ROLE_DELTA_TOKENS = 1 << 11,
    RAPT_ROLE_DELTA_CHUNKS = 1 << 12,
    RAPT_ROLE_ANY_DECODE = 1
        << 16, /* the general decode for small caches, which takes any cache and chosen keys */
    RAPT_ROLE_SMALL_PREFILL = 1 << 17, /* its tiles are in bfloat16, and so must the queries be */
    RAPT_ROLE_LAYER = 1 << 18,
    RAPT_ROLE_LONG_CHUNKS = 1 << 20,    /* in bfloat16, with a gate for each head */
    RAPT_ROLE_ORDERED_DECODE = 1 << 21, /* with the bits of Hopper's prefill */
    RAPT_ROLE_ORDERED_LAYER = 1 << 22,  /* in bfloat16, with values up to the keys' size */
    RAPT_ROLE_COMPRESSED = 1 << 23,     /* for rows of 512 that bfloat16 holds exactly */
    RAPT_ROLE_TALL_DECODE = 1 << 24,    /* in bfloat16 */
    RAPT_ROLE_BLOCKS = 1 << 25,         /* whose blocks of keys and pages are whole tiles */
    /* Each operator's last resort, and the only role of the family `plain`. */
    RAPT_ROLE_PLAIN = 1 << 13,
    RAPT_ROLE_PLAIN_LIGHTNING = 1 << 14,
    RAPT_ROLE_PLAIN_DELTA = 1 << 15,
    RAPT_ROLE_PLAIN_LAYER = 1 << 19,
    RAPT_PLAIN_ROLES = RAPT_ROLE_PLAIN_LAYER | RAPT_ROLE_PLAIN | RAPT_ROLE_PLAIN_LIGHTNING |
        RAPT_ROLE_PLAIN_DELTA
};

enum { RAPT_MAX_KERNEL_DIMS = 6 };

typedef struct rapt_kernel_spec {
    const char *name; /* as `explain` gives it, and which of its bodies */
    rapt_kernel_id id;
    int role;
    rapt_features features;
    /* The head sizes that it is built for, in rising order, and then 0. Smaller heads are padded. */
    int32_t dims[RAPT_MAX_KERNEL_DIMS + 1];
    bool needs_wgmma;
} rapt_kernel_spec;

/* In order of preference. The last has no name. */
extern const rapt_kernel_spec rapt_kernel_table[];

static inline bool rapt_suits_tma(const rapt_view *view) {
    enum { STRIDE_BITS = 40 };
    return view->data && (uint64_t)(view->outer | view->token | view->head) >> STRIDE_BITS == 0;
}

/* Its `kernel` is RAPT_NO_KERNEL if there is none. */
rapt_launch rapt_choose_kernel(int roles, rapt_features features, int dim, const rapt_gpu *gpu);

#endif
