// The short way for an engine's usual request: a decode or drafts, provisional and in place. A block's time is
// one chain of latencies. So each warp reads only what it needs to stay within bounds, and some check the rest
// meanwhile. Any doubt is left to the long way, which has the same bits and reports what is wrong.
#pragma once

#include "cuda/recurrent/layer/rows.cuh"

// An index's lower word, or its upper one.
DEVICE int word_of(const rapt_indices &indices, int row, int otherwise, int word = 0) {
    if (indices.width > 4 * word)
        otherwise = ((const int *)(indices.data + (int64_t)row * (int)indices.row))[word];
    return otherwise;
}

// A header's `final`, `provisional` and `oldest`, from the lowest byte up.
DEVICE uint32_t load_counts(const char *record, bool exists) {
    return exists ? *(const uint32_t *)(record + offsetof(rapt_record_header, final)) : 0;
}

// By two lanes. Under load a miss would wait behind the states. So one asks L2 for the header of a block two
// waves later, and the other reads the one that came that way for the next wave, and asks for the rows in use.
template <typename F>
DEVICE void look_ahead(const layer_params &d, int lane) {
    const rapt_recurrent &p = d.a.p;
    const rapt_record_layout &l = p.recent.layout;
    const rapt_state_tile at = rapt_state_tile_of(&p, &d.a.tiling, (int)blockIdx.x + (1 + lane) * d.ahead);
    const int slot = at.request < p.batch ? word_of(p.pool.sources, at.request, 0) : -1;
    if ((unsigned)slot >= (unsigned)p.pool.slots)
        return;
    const char *record = address_in<F>(p.recent.records, slot, 0, at.head);
    prefetch_line(record, lane);
    if (const uint32_t counts = load_counts(record, !lane); !lane)
        prefetch_run(record,
                     l.rows_at + rapt_min((int)((counts & 255) + (counts >> 8 & 255)), l.rows) * l.row_bytes);
}

template <typename F>
struct usual_step : layer_block<F> {
    using base = layer_block<F>;
    using base::d, base::p, base::l, base::c, base::warp, base::lane, base::warps, base::memory;
    rapt_layer_request x;
    rapt_head head;
    char *record;
    bool passes;

    METHOD int thread() const { return 32 * warp + lane; }
    METHOD rapt_part part() const { return (rapt_part)(warp & 3); }
    METHOD bool has_channels() const {
        return part() < RAPT_TOKEN_PARTS && this->has_element(part(), QUAD * lane);
    }

    // The lane's channels of the warp's part, which are zeros where they do not exist.
    struct lane_inputs {
        const char *first, *ring;
        int step;
        bool exist;
    };

    METHOD lane_inputs find_inputs() const {
        const rapt_view &view = *rapt_part_view(&p, part());
        return {address_in<F>(view, x.r.index, x.r.start, rapt_part_head(head, part())) + 2 * QUAD * lane,
                rapt_ring_input(&l, record, 0) + (part() * l.key_bytes + 2 * QUAD * lane), (int)view.token,
                has_channels()};
    }

    METHOD uint2 load_input(const lane_inputs &from, int token, bool wanted) const {
        const bool is_new = token >= 0;
        const int index = is_new ? token : (int)__byte_perm(x.past.history, 0, 0x4440 | ~token);
        return load_pairs((is_new ? from.first : from.ring) +
                              (int64_t)index * (is_new ? from.step : l.input_bytes),
                          wanted & from.exist & (is_new | (x.r.source >= 0)));
    }

    METHOD bool read_request() {
        rapt_request &r = x.r;
        r.source = word_of(p.pool.sources, r.index, 0),
        r.destination = word_of(p.pool.destinations, r.index, 0);
        r.start = word_of(p.tokens.offsets, r.index, 0);
        const unsigned end = word_of(p.tokens.offsets, r.index + 1, p.tokens.count);
        r.length = (int)(end - r.start), x.is_provisional = true;
        return ((unsigned)r.start < end) & (end <= (unsigned)p.tokens.count) &
               (r.length <= (int)l.sizes.drafts + 1) & ((unsigned)r.source + 1 <= (unsigned)p.pool.slots) &
               ((r.destination == r.source) | (r.destination == -1));
    }

    METHOD bool read_past(uint32_t counts, uint32_t kept) {
        const rapt_record_header header = {
            {RAPT_RECENT_VERSION}, (uint8_t)counts, (uint8_t)(counts >> 8), (uint8_t)(counts >> 16)};
        if (!rapt_counts_are_sound(&l, &header))
            return false;
        x.past = rapt_past_of(&l, &header, kept & rapt_first_bits(header.provisional));
        return !(p.recent.batch_invariant &&
                 x.past.count % RAPT_FOLDED_TOKENS + x.r.length > RAPT_FOLDED_TOKENS);
    }

    METHOD bool read_tree() {
        uint64_t unlike_chain = 0;
        rapt_fault unused;
        const bool is_sound = lane >= x.r.length || rapt_read_parent(&p, &x.r, lane, &unlike_chain, &unused);
        x.tree = tree_of_lanes(unlike_chain);
        return is_sound;
    }

    // By the lower words, which is stricter.
    METHOD bool has_own_slot(int first, int step) const {
        bool is_own = verdict_of(d.a, x.r.index) < FAULTED;
#pragma unroll 2
        for (int other = first; other < d.a.compared; other += step) {
            const int source = word_of(p.pool.sources, other, 0),
                      destination = word_of(p.pool.destinations, other, 0);
            is_own &= (other == x.r.index) | (x.r.source < 0) |
                      ((destination != x.r.source) & (source != x.r.destination || x.r.destination < 0));
        }
        return is_own;
    }

    METHOD bool request_is_usual() const {
        const rapt_request &r = x.r;
        const int source = r.source >> 31, destination = r.destination >> 31;
        return (word_of(p.pool.sources, r.index, source, 1) == source) &
               (word_of(p.pool.destinations, r.index, destination, 1) == destination) &
               !(word_of(p.tokens.offsets, r.index, 0, 1) | word_of(p.tokens.offsets, r.index + 1, 0, 1)) &
               rapt_is_provisional(&p, &r) &
               (rapt_checkpoint(&p, r.index, r.start + rapt_min(lane, r.length - 1)) == -1);
    }

    METHOD bool record_is_usual() const {
        rapt_past past;
        rapt_fault unused;
        return x.r.source < 0 ||
               (rapt_read_past(&p, &l, &x.r, head.of_values, &past, &unused) && past.has_record);
    }

    // The warps that have no part in one token share the checks.
    METHOD bool passes_checks() const {
        const bool has_spare = warps() > 4;
        const int own = has_spare ? warp - 4 : warp == 3 ? 0 : -1, step = has_spare ? 2 : 1;
        bool passes = true;
        if (own == (has_spare ? 3 : 0))
            passes = request_is_usual();
        if (own == (has_spare ? 2 : 0))
            passes &= record_is_usual();
        if (own >= 0 && own < step)
            passes &= has_own_slot(32 * own + lane, 32 * step);
        return passes;
    }

    METHOD int unmoved_rows() const { return rapt_count_bits(x.past.rows & ~(x.past.rows + 1)); }

    METHOD void start_copying_rows() const {
        const char *rows = record + l.rows_at;
#pragma unroll 1
        for (int at = 16 * thread(); at < unmoved_rows() * l.row_bytes; at += 16 * 32 * warps())
            cp_async<true>(shared_address(memory) + at, rows + at, true);
#pragma unroll 1
        for (int i = unmoved_rows() + warp; i < x.past.count; i += warps())
#pragma unroll 1
            for (int at = 16 * lane; at < l.row_bytes; at += 16 * 32)
                cp_async<true>(shared_address(this->row(i)) + at,
                               rows + rapt_nth_bit(x.past.rows, i) * l.row_bytes + at, true);
        cp_async_commit();
    }

    // The inputs also wait in the block's memory, for the ring.
    METHOD uint2 *kept_input(int index) const {
        return (uint2 *)(memory + d.memory.history + index * l.input_bytes + part() * l.key_bytes) + lane;
    }

    // By a warp that has a token.
    METHOD void take_parts(const lane_inputs &first, uint2 latest, const raw_filter<F::DTYPE> &raw) const {
#pragma unroll 1
        for (int token = warp >> 2;;) {
            uint2 inputs[RAPT_MAX_CONV_WIDTH] = {latest};
#pragma unroll
            for (int age = 1, at = token; age < RAPT_MAX_CONV_WIDTH; age++)
                at = rapt_token_before(x.tree, at), inputs[age] = load_input(first, at, p.conv.width);
            filter<F::DTYPE> f;
            f.widen(p.conv, raw);
            float4 wide[RAPT_MAX_CONV_WIDTH];
#pragma unroll
            for (int age = 0; age < RAPT_MAX_CONV_WIDTH; age++) {
                wide[age] = widen_quad(inputs[age], F::DTYPE);
                if (has_channels() && (!age || !token))
                    *kept_input(RAPT_MAX_AGES + token - age) = inputs[age];
            }
            row_maker<F>{*this}.take_part(token, x.past.count + token, part(), 0, f, wide);
            if (token += warps() >> 2; token >= x.r.length)
                return;
            latest = load_input(first, token, true);
        }
    }

    // By the later half of the warps. `folded` rows have gone into the state.
    METHOD void save_record(int folded) const {
        const int threads = 16 * warps(), own = thread() - threads, moved = folded ? folded : unmoved_rows(),
                  rows = x.past.count + x.r.length;
        char *to = record + l.rows_at - folded * l.row_bytes;
#pragma unroll 1
        for (int at = moved * l.row_bytes + 16 * own; at < rows * l.row_bytes; at += 16 * threads)
            *(uint4 *)(to + at) = *(const uint4 *)(memory + at);
#pragma unroll 1
        for (int i = unmoved_rows() == x.past.count ? RAPT_MAX_AGES : 0;
             p.conv.width && i < RAPT_MAX_AGES + x.r.length; i++)
            if (const int at = 16 * (threads - 1 - own); at < l.input_bytes)
                *(uint4 *)(rapt_ring_input(&l, record, rapt_in_ring(&l, x.past.oldest + i)) + at) =
                    *(const uint4 *)(memory + d.memory.history + i * l.input_bytes + at);
        const rapt_save save = {rapt_first_bits(rows - folded), x.r.length};
        if (own == 0)
            *(rapt_record_header *)record = rapt_header_of(&l, &x, &save);
    }

    // By the block: makes the rows and the queries. False, here and in commit(), if the request is not for the
    // short way; nothing has then been written.
    METHOD bool begin() {
        const rapt_state_tile at = rapt_state_tile_of(&p, &d.a.tiling, (int)blockIdx.x);
        head = {at.head, at.key_head}, x.r.index = at.request, x.tree = RAPT_CHAIN;
        const uint32_t kept = word_of(p.recent.kept, x.r.index, -1);
        if (!__all_sync(FULL_WARP, read_request()))
            return false;
        record = address_in<F>(p.recent.records, x.r.source, 0, head.of_values);
        const uint32_t counts = load_counts(record, x.r.source >= 0);
        passes = passes_checks();
        if (p.recent.tree.width)
            passes &= read_tree();
        if (F::IS_ORDERED && x.tree != RAPT_CHAIN)
            return false;
        // No load may be under way when those of the state begin: one that shares their scoreboard would stall
        // them.
        if (part() < RAPT_TOKEN_PARTS && (warp >> 2) < x.r.length) {
            raw_filter<F::DTYPE> raw;
            raw.load(p.conv, rapt_first_channel(&p, head, part()) + QUAD * lane,
                     p.conv.width && has_channels() ? QUAD : 0);
            const lane_inputs first = find_inputs();
            const uint2 latest = load_input(first, warp >> 2, true);
            if (!__all_sync(FULL_WARP, read_past(counts, kept)))
                return false;
            start_copying_rows();
            take_parts(first, latest, raw);
        } else {
            if (!__all_sync(FULL_WARP, read_past(counts, kept)))
                return false;
            start_copying_rows();
            if (part() == RAPT_TOKEN_PARTS && (warp < 4 || p.gates.per_channel))
                passes &= row_maker<F>{*this}.take_gates(x.r.index, x.r.start, x.r.length, head.of_values,
                                                         x.past.count) <= 0 ||
                          !p.steps.rates.data;
        }
        if (warp == warps() - 1 && lane < 2)
            look_ahead<F>(d, lane);
        if (thread() == 32 * warps() - 1)
            c.x = x, c.head = head, c.skip = rapt_of_head(&p.steps.skips, head.of_values);
        return true;
    }

    // By the block: stores the record. So many LATER groups of copies may still be under way.
    template <int LATER = 0>
    METHOD bool commit() const {
        cp_async_wait<LATER>();
        if (!__syncthreads_and(passes)) // all also wait for the rows, and the record's writers for its readers
            return false;
        if (2 * warp >= warps() && x.r.destination >= 0)
            save_record(x.past.count & RAPT_FOLDED_TOKENS);
        return true;
    }
};
