/* What a recurrent layer does around its rule: the convolution, `recent` and the gated norm. */
#ifndef RAPT_CORE_RECURRENT_LAYER_H
#define RAPT_CORE_RECURRENT_LAYER_H

#include "core/operands.h"

typedef struct rapt_conv_tensors {
    rapt_named weight, bias, state;
} rapt_conv_tensors;

typedef struct rapt_layer_tensors {
    rapt_conv_tensors conv;
    const rapt_tensor *recent, *provisional, *kept, *tree_mask;
    int64_t drafts, batch_invariant;
} rapt_layer_tensors;

#define RAPT_LAYER_TENSORS(a)                                                                                  \
    {{{"conv_weight", &(a).conv_weight}, {"conv_bias", &(a).conv_bias}, {"conv_state", &(a).conv_state}},      \
     &(a).recent,                                                                                              \
     &(a).provisional,                                                                                         \
     &(a).kept,                                                                                                \
     &(a).tree_mask,                                                                                           \
     (a).drafts,                                                                                               \
     (a).batch_invariant}

/* After the rule's own tensors. */
void rapt_lower_recurrent_layer(rapt_checker *c, rapt_recurrent *p, const rapt_layer_tensors *a);

/* Its parts. The second needs the layout's bytes. */
bool rapt_lower_filter(rapt_checker *c, rapt_recurrent *p, const rapt_conv_tensors *a, int64_t channels);
bool rapt_lower_records(rapt_checker *c, rapt_recurrent *p, const rapt_tensor *recent);

/* Adds the layer's features to an example. */
void rapt_layer_example(const rapt_needs *needs, rapt_problem *problem);

/* The values that only a layer has, once the slots are known to be sound. */
rapt_status rapt_check_layer(const rapt_recurrent *p);

#endif
