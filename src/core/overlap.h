/* Whether strided tensors share memory. A true answer is a proof; an arrangement too tangled to decide in a
 * bounded search counts as apart. */
#ifndef RAPT_CORE_OVERLAP_H
#define RAPT_CORE_OVERLAP_H

#include "plan/problem.h"

/* The first and last byte of a tensor. */
typedef struct rapt_extent {
    uint64_t first, last;
} rapt_extent;

/* For a tensor with elements. False if it reaches outside the address space. */
bool rapt_extent_of(const rapt_tensor *t, rapt_extent *extent);

/* For tensors that have an extent. */
bool rapt_overlap(const rapt_tensor *a, const rapt_tensor *b);
bool rapt_overlaps_itself(const rapt_tensor *t);

#endif
