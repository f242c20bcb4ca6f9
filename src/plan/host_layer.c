#include "plan/host_layer.h"

#include "plan/host_rows.h"

/* Zeros, if `from` has no address. */
static void copy_elements(rapt_strided to, rapt_strided from, int count, int bytes) {
    if (from.data && to.step == bytes && from.step == bytes) {
        memcpy(to.data, from.data, (size_t)count * (size_t)bytes);
        return;
    }
    const uint32_t zero = 0;
    const char *source = from.data ? from.data : (const char *)&zero;
    const int64_t step = from.data ? from.step : 0;
    for (int i = 0; i < count && bytes == 2; i++)
        memcpy(to.data + i * to.step, source + i * step, 2);
    for (int i = 0; i < count && bytes == 4; i++)
        memcpy(to.data + i * to.step, source + i * step, 4);
}

const char *rapt_host_input(const rapt_host_head *h, int token, rapt_part part) {
    return token < 0 ? h->history[-1 - token] + (int)part * h->layout->key_bytes
                     : rapt_part_at(h->p, &h->x.r, token, h->head, part);
}

bool rapt_read_layer_request(const rapt_recurrent *p, int b, int head, rapt_layer_request *x,
                             rapt_record_layout *layout, rapt_fault *fault) {
    uint64_t unlike_chain = 0;
    x->r = rapt_request_at(p, b);
    *layout = p->recent.layout;
    if ((p->settles && !rapt_read_layout(p, &x->r, layout, fault)) ||
        !rapt_read_past(p, layout, &x->r, head, &x->past, fault))
        return false;
    for (int token = 0; p->recent.tree.width && token < x->r.length; token++)
        if (!rapt_read_parent(p, &x->r, token, &unlike_chain, fault))
            return false;
    x->tree = RAPT_CHAIN ^ unlike_chain, x->is_provisional = rapt_is_provisional(p, &x->r);
    return true;
}

static void load_history(rapt_host_head *h) {
    const rapt_recurrent *p = h->p;
    const int bytes = rapt_dtype_bytes(p->v.dtype);
    for (int age = 0; age < p->conv.width - 1; age++) {
        memset(h->history[age], 0, (size_t)h->layout->input_bytes);
        for (rapt_part part = 0; part < RAPT_TOKEN_PARTS; part++)
            copy_elements((rapt_strided){h->history[age] + (int)part * h->layout->key_bytes, bytes},
                          rapt_history_of(p, h->x.r.source, &h->x.past, h->head, part, age),
                          rapt_part_size(p, part), bytes);
    }
}

static void load_stored_rows(rapt_host_head *h) {
    const rapt_record_layout *l = h->layout;
    for (int row = 0; row < h->chunk.stored; row++)
        memcpy(rapt_host_row(h, row),
               rapt_record_at(h->p, h->x.r.source, h->head.of_values) + l->rows_at +
                   rapt_nth_bit(h->x.past.rows, h->chunk.first + row) * l->row_bytes,
               (size_t)l->row_bytes);
}

static void save_record(rapt_host_head *h, int slot, const rapt_save *save) {
    const rapt_recurrent *p = h->p;
    const rapt_record_layout *l = h->layout;
    const rapt_layer_request *x = &h->x;
    char *record = rapt_record_at(p, slot, h->head.of_values);
    const bool is_in_place = rapt_is_in_place(p, x, slot);
    for (int row = is_in_place ? rapt_unmoved_rows(x, &h->chunk) : 0; row < rapt_count_bits(save->rows); row++)
        memcpy(record + l->rows_at + row * l->row_bytes, rapt_host_row(h, rapt_nth_bit(save->rows, row)),
               (size_t)l->row_bytes);
    for (int i = 0; i < rapt_saved_inputs(p, save); i++) {
        const int token = rapt_saved_input(p, x, save, i), in_ring = rapt_in_ring(l, x->past.oldest + i);
        if (is_in_place && rapt_input_is_unmoved(x, token, in_ring))
            continue;
        char *to = memset(rapt_ring_input(l, record, in_ring), 0, (size_t)l->input_bytes);
        for (rapt_part part = 0; part < RAPT_TOKEN_PARTS; part++)
            memcpy(to + (int)part * l->key_bytes, rapt_host_input(h, token, part),
                   (size_t)rapt_part_size(p, part) * (size_t)rapt_dtype_bytes(p->v.dtype));
    }
    *(rapt_record_header *)record = rapt_header_of(l, x, save);
}

static void save_slots(rapt_host_head *h, const rapt_host_math *math, bool has_folded) {
    const rapt_chunk *w = &h->chunk;
    const rapt_request *r = &h->x.r;
    for (int token = w->tokens.begin; token < w->tokens.end + w->is_last; token++) {
        const bool is_checkpoint = token < w->tokens.end;
        const int slot =
            is_checkpoint ? (int)rapt_checkpoint(h->p, r->index, r->start + token) : r->destination;
        if (slot >= 0 && (has_folded || slot != r->source))
            math->store(h, slot);
        if (slot >= 0 && rapt_has_recent(h->p)) {
            const rapt_save save = is_checkpoint ? rapt_save_after(&h->x, w, token) : rapt_last_save(&h->x, w);
            save_record(h, slot, &save);
        }
    }
}

static int length_to_checkpoint(const rapt_host_head *h, int first) {
    const rapt_request *r = &h->x.r;
    for (int t = first; !rapt_has_recent(h->p) && t < rapt_min(first + RAPT_FOLDED_TOKENS, r->length); t++)
        if (rapt_checkpoint(h->p, r->index, r->start + t) >= 0)
            return t + 1;
    return r->length;
}

static void run_chunks(rapt_host_head *h, const rapt_host_math *math) {
    const rapt_chunk *w = &h->chunk;
    load_history(h);
    math->begin(h);
    for (int first = 0;; first += w->rows) {
        h->chunk = rapt_chunk_at(&h->x, first, length_to_checkpoint(h, first));
        load_stored_rows(h);
        for (int row = w->stored; row < w->rows; row++)
            math->take_token(h, w->tokens.begin + row - w->stored,
                             memset(rapt_host_row(h, row), 0, (size_t)h->layout->row_bytes));
        if (rapt_has_recent(h->p))
            save_slots(h, math, first > 0);
        const int folded = rapt_folded_rows(h->p, &h->x, w),
                  middle = folded ? w->tokens.begin + folded - w->stored : w->tokens.end;
        math->attend(h, (rapt_range){w->tokens.begin, middle}, 0);
        if (folded)
            math->fold(h, folded);
        math->attend(h, (rapt_range){middle, w->tokens.end}, folded);
        if (!rapt_has_recent(h->p))
            save_slots(h, math, first + folded > 0);
        if (w->is_last)
            return;
    }
}

static void settle(rapt_host_head *h, const rapt_host_math *math) {
    const rapt_recurrent *p = h->p;
    const rapt_record_layout *l = h->layout;
    const rapt_past *past = &h->x.past;
    const int slot = h->x.r.source, head = h->head.of_values, ages = l->sizes.conv_width - 1,
              bytes = rapt_dtype_bytes(l->sizes.dtype);
    char *record = rapt_record_at(p, slot, head);
    math->begin(h);
    for (int first = 0; first < past->count; first += h->chunk.rows) {
        h->chunk = rapt_chunk_at(&h->x, first, 0);
        load_stored_rows(h);
        math->fold(h, h->chunk.rows);
    }
    if (past->count)
        math->store(h, slot);
    for (int age = 0; age < ages; age++)
        memcpy(h->history[age], rapt_recorded_history(l, record, past, age), (size_t)l->input_bytes);
    const bool leads_group = head % (int)(l->sizes.heads / l->sizes.key_heads) == 0;
    for (int age = 0; age < ages; age++) {
        memcpy(rapt_ring_input(l, record, rapt_in_ring(l, past->oldest + ages - 1 - age)), h->history[age],
               (size_t)l->input_bytes);
        for (rapt_part part = leads_group ? 0 : RAPT_VALUE_PART; part < RAPT_TOKEN_PARTS && p->conv.width;
             part++)
            copy_elements(
                rapt_pooled_history(&p->conv, slot, rapt_recorded_channel(&l->sizes, head, part), age),
                (rapt_strided){h->history[age] + (int)part * l->key_bytes, bytes}, rapt_part_size(p, part),
                bytes);
    }
    *(rapt_record_header *)record = rapt_header_of(l, &h->x, &(rapt_save){0});
}

void rapt_run_host_head(const rapt_recurrent *p, int b, int head, const rapt_host_math *math,
                        rapt_host_head *h) {
    rapt_record_layout layout;
    rapt_fault unused;
    rapt_read_layer_request(p, b, head, &h->x, &layout, &unused);
    h->p = p, h->layout = &layout, h->head = (rapt_head){head, head / p->group};
    if (p->settles && h->x.past.has_record)
        settle(h, math);
    else if (!p->settles && (h->x.r.length || h->x.r.destination >= 0))
        run_chunks(h, math);
    h->layout = NULL;
}

static void store_channels(const rapt_recurrent *p, const rapt_request *r, rapt_head head, rapt_part part,
                           rapt_range channels) {
    const int bytes = rapt_dtype_bytes(p->v.dtype), count = channels.end - channels.begin,
              channel = rapt_first_channel(p, head, part) + channels.begin, ages = p->conv.width - 1;
    char history[RAPT_MAX_AGES][RAPT_MAX_PART_BYTES];
    for (int age = 0; age < ages && (r->length < ages || p->pool.checkpoints.width); age++)
        copy_elements((rapt_strided){history[age], bytes},
                      rapt_pooled_history(&p->conv, r->source, channel, age), count, bytes);
    for (int t = p->pool.checkpoints.width ? 0 : r->length; t <= r->length; t++) {
        const int slot = t < r->length ? (int)rapt_checkpoint(p, r->index, r->start + t) : r->destination;
        for (int age = 0; age < ages && slot >= 0; age++) {
            const int token = rapt_min(t, r->length - 1) - age;
            char *from = token < 0
                             ? history[-1 - token]
                             : (char *)rapt_part_at(p, r, token, head, part) + (int64_t)channels.begin * bytes;
            copy_elements(rapt_pooled_history(&p->conv, slot, channel, age), (rapt_strided){from, bytes}, count,
                          bytes);
        }
    }
}

void rapt_store_history(const rapt_recurrent *p, int b) {
    const rapt_request r = rapt_request_at(p, b);
    for (int head = 0; head < p->heads && p->conv.width && !p->recent.records.dtype; head++)
        for (rapt_part part = head % p->group ? RAPT_VALUE_PART : 0; part < RAPT_TOKEN_PARTS; part++)
            for (int first = 0; first < rapt_part_size(p, part); first += RAPT_MAX_STATE_SIZE)
                store_channels(
                    p, &r, (rapt_head){head, head / p->group}, part,
                    (rapt_range){first, rapt_min(first + RAPT_MAX_STATE_SIZE, rapt_part_size(p, part))});
}
