/* Where the convolution of a recurrent layer finds a head's channels, and their history. */
#ifndef RAPT_PLAN_CONV_H
#define RAPT_PLAN_CONV_H

#include "plan/recent.h"

enum { RAPT_MAX_AGES = RAPT_MAX_CONV_WIDTH - 1 };

RAPT_SHARED const rapt_view *rapt_part_view(const rapt_recurrent *p, rapt_part part) {
    return part == RAPT_QUERY_PART ? &p->q : part == RAPT_KEY_PART ? &p->k : &p->v;
}

RAPT_SHARED int rapt_part_size(const rapt_recurrent *p, rapt_part part) {
    return part == RAPT_VALUE_PART ? p->dim_v : p->dim;
}

typedef struct rapt_head {
    int32_t of_values, of_keys;
} rapt_head;

RAPT_SHARED int rapt_part_head(rapt_head head, rapt_part part) {
    return part == RAPT_VALUE_PART ? head.of_values : head.of_keys;
}

/* The inputs of a token, which counts from the request's first. */
RAPT_SHARED const char *rapt_part_at(const rapt_recurrent *p, const rapt_request *r, int token, rapt_head head,
                                     rapt_part part) {
    return rapt_at(rapt_part_view(p, part), r->index, r->start + token, rapt_part_head(head, part));
}

RAPT_SHARED int rapt_first_channel(const rapt_recurrent *p, rapt_head head, rapt_part part) {
    return p->conv.first_channel[part] + rapt_part_head(head, part) * rapt_part_size(p, part);
}

/* Elements that are `step` bytes apart; zeros if there is no address. */
typedef struct rapt_strided {
    char *data;
    int64_t step;
} rapt_strided;

/* In conv_state, from this channel on. The latest input has age 0. */
RAPT_SHARED rapt_strided rapt_pooled_history(const rapt_conv *conv, int slot, int channel, int age) {
    const bool exists = conv->history.data && slot >= 0 && age < conv->width - 1;
    const rapt_strided history = {exists ? rapt_at(&conv->history, slot, conv->width - 2 - age, channel) : NULL,
                                  conv->history.head};
    return history;
}

/* In a record. */
RAPT_SHARED char *rapt_recorded_history(const rapt_record_layout *l, char *record, const rapt_past *past,
                                        int age) {
    return rapt_ring_input(l, record, (int)(past->history >> 8 * age & 255));
}

/* A source's, wherever it is. */
RAPT_SHARED rapt_strided rapt_history_of(const rapt_recurrent *p, int source, const rapt_past *past,
                                         rapt_head head, rapt_part part, int age) {
    const rapt_record_layout *l = &p->recent.layout;
    if (!past->has_record || age >= p->conv.width - 1)
        return rapt_pooled_history(&p->conv, source, rapt_first_channel(p, head, part), age);
    const rapt_strided history = {
        rapt_recorded_history(l, rapt_record_at(p, source, head.of_values), past, age) +
            (int)part * l->key_bytes,
        rapt_dtype_bytes(p->v.dtype)};
    return history;
}

/* The first channel of a head's part in conv_state, by a record's own sizes. */
RAPT_SHARED int rapt_recorded_channel(const rapt_record_sizes *s, int head, rapt_part part) {
    const int keys = (int)s->key_heads * s->dim, key_head = (int)((uint32_t)head / (s->heads / s->key_heads));
    const int order = s->rule == RAPT_NO_ERASING ? RAPT_VALUE_PART - (int)part : (int)part;
    if (part == RAPT_VALUE_PART)
        return order * keys + head * s->dim_v;
    return (s->rule == RAPT_NO_ERASING ? (int)s->heads * s->dim_v - keys : 0) + order * keys +
           key_head * s->dim;
}

#endif
