// Copying tiles of keys into a team's ring. The warps with its first rows, one for each part, all find the keys
// a tile ahead. Each copies its share of their records: lines of 128 bytes, and words of scales.
#pragma once

#include "cuda/attention/chosen.cuh"
#include "cuda/attention/decode_small_mma/layout.cuh"

// Into L2, so that memory is busy while a block gets ready.
DEVICE void prefetch_key(const small_params &d, cache_slot slot, int kv_head, int member) {
    const rapt_cache &c = d.a.p.cache;
    const bool is_wanted = slot.offset >= 0 && !is_bad(d.a, slot) && !member;
    const auto ask = [&](const rapt_view &rows, int bytes) {
        const char *row = rapt_at(&rows, (unsigned)slot.page, (unsigned)slot.offset, (unsigned)kv_head);
        for (int at = 0; at < bytes; at += 128)
            prefetch_line(row + at, is_wanted);
    };
    ask(c.k.rows, d.records.k.room), ask(c.k.scales.rows, !!d.records.k.scale_bytes);
    ask(c.v.rows, d.records.v.room), ask(c.v.scales.rows, !!d.records.v.scale_bytes);
}

template <typename F>
struct tile_loader {
    static constexpr int KEYS = F::KEYS, LINE = 128;

    const small_params &d;
    const rapt_decode_job &j;
    const rapt_choice &choice;
    uint64_t tree; // of all the sequence's queries
    int member;

    // Lane l has key l.
    cache_slot slot;
    int key;             // the slot's, in sparse attention
    pending_entry entry; // and that of the tile after
    bool is_poisoned;

    // The first key, or index, of the split's n-th tile.
    METHOD int first_of(int tile) const {
        return rapt_key_past_hole(&j.e, j.first_key + tile * KEYS * d.tile_step);
    }
    METHOD int teams() const { return block_warps() >> d.team_log2; }

    METHOD void find_entry_of(int tile) {
        entry = find_entry(d.a.p, choice, tile * KEYS < j.keys ? first_of(tile) + lane_id() : 0,
                           tile * KEYS < j.keys);
    }

    METHOD void find(int tile) {
        const int index = first_of(tile) + lane_id();
        const bool is_inside = tile * KEYS < j.keys;
        bool is_read = is_inside & (index >= j.e.keys.begin) & (index < j.e.keys.end) &
                       (F::IS_LEAN || rapt_is_read(&d.a.p, &j.e, tree, index));
        key = index;
        if (d.a.p.chosen.block) {
            key = check_entry(d.a, j.e.s.index, choice, entry, is_inside ? index : 0,
                              [&] { is_poisoned = true; }),
            is_read = key >= 0;
            find_entry_of(tile + teams());
        }
        slot = find_slot(d.a, j.e.s.row, j.e.s.k_start + key, is_read);
    }

    // `guess` is the slot if the keys start at the head of the sequence's own row, and L2 has then been asked
    // for it.
    METHOD void begin(int tile, bool has_guess, cache_slot guess) {
        const rapt_entry &e = j.e;
        is_poisoned = false;
        if (d.a.p.chosen.block)
            find_entry_of(tile);
        if (F::IS_LEAN && has_guess && d.schedule.splits && !e.keys.begin) {
            slot = guess, slot.offset = first_of(tile) + lane_id() < e.keys.end ? guess.offset : -1;
        } else {
            find(tile);
            prefetch_key(d, slot, j.kv_head, member);
        }
    }

    // Calls copy(i) for the warp's share of `count`, which is at most MOST. It starts at `first`.
    template <int MOST, typename Copy>
    METHOD static void share_out(int first, int count, Copy copy) {
#pragma unroll(F::KNOWS_FORMATS ? MOST + 1 : 1)
        for (int i = 0; i < (F::KNOWS_FORMATS ? MOST : count); i += F::PARTS)
            if (i + first < count)
                copy(i + first);
    }

    // Eight lanes take a key. What is not read becomes zeros.
    METHOD void copy_rows(uint32_t tile, const rapt_record_side &side, const char *mine, int first) const {
        const int lane = fresh_lane();
#pragma unroll 1
        for (int line = first * LINE; line < side.room; line += LINE * F::PARTS) {
            const int at = line + 16 * (lane % 8);
#pragma unroll 2
            for (int i = 0; i < KEYS; i += 4) {
                const char *from = pointer_of_lane(mine, i + lane / 8);
                if (at < side.room)
                    cp_async(tile + (i + lane / 8) * d.records.pitch + side.at + at, from + at,
                             from && at < side.bytes);
            }
        }
    }

    // The same where all keys are read, and each eight lie in one page. A lane's own slot is then enough to
    // find the others. Short rows go two at a time.
    METHOD void copy_runs(uint32_t tile, const rapt_record_side &side, const rapt_view &rows, cache_slot own,
                          int first) const {
        const bool are_short = side.room <= LINE / 2;
        const int lane = lane_id(), second = are_short ? lane / 4 % 2 : 0,
                  within = 16 * (lane % (are_short ? 4 : 8));
        share_out<(F::DIM + LINE - 1) / LINE>(first, rapt_ceil_div(side.room, LINE), [&](int line) {
            const unsigned at = line * LINE + within;
            const char *from = near_row(rows, own.page, (own.offset & ~7) + second, j.kv_head) + at;
            const uint32_t to = tile + ((lane & ~7) + second) * d.records.pitch + side.at + at;
#pragma unroll
            for (unsigned i = 0; i < 8; i++)
                if ((side.room == LINE / 2 || side.room % LINE == 0 || (int)at < side.room) &&
                    (i % 2 == 0 || !are_short))
                    cp_async(to + i * d.records.pitch, from + (uint64_t)i * (unsigned)rows.token,
                             F::IS_LEAN || (int)at < side.bytes);
        });
    }

    METHOD void copy_scales(char *record, const rapt_record_side &side, const rapt_scales &scales,
                            const char *row, bool is_read, int first) const {
        if (side.has_scale_words)
            share_out<F::DIM / 64>(first, side.scale_bytes / 4, [&](int i) {
                cp_async_4<true>(shared_address(record) + side.scales_at + 4 * i, row + i * side.word_step,
                                 is_read);
            });
        else
            share_out<0>(first, side.scale_bytes,
                         [&](int i) { record[side.scales_at + i] = is_read ? row[i * scales.step] : (char)0; });
    }

    // Loads return in order, so the next page ids are asked for before the copies.
    METHOD void load(int tile, char *to) {
        const rapt_cache &cache = d.a.p.cache;
        const int first = F::PARTS > 1 ? member : 0,
                  other = F::PARTS - 1 - first; // V, and K's scales, start there
        char *record = to + lane_id() * d.records.pitch;
        cache_slot from = settled(d.a, slot);
        if (__any_sync(FULL_WARP, is_bad(d.a, slot))) {
            is_poisoned |= !check_slot(d.a, j.e.s.index, slot);
            from.offset = slot.offset;
        }
        if (d.a.p.chosen.block && !member)
            *(int *)(record + d.records.position_at) = key;
        find(tile + teams());
        const auto copy = [&](auto copy_side) {
            copy_side(d.records.k, cache.k, first, other);
            if (F::IS_LEAN ? F::DIM == F::DIM_V : d.records.v.room)
                copy_side(d.records.v, cache.v, other, first);
        };
        if (__all_sync(FULL_WARP, d.has_runs & (((from.offset ^ lane_id()) & (INT32_MIN | 7)) == 0))) {
            copy([&](const rapt_record_side &side, const rapt_kv &kv, int first_line, int first_word) {
                copy_runs(shared_address(to), side, kv.rows, from, first_line);
                copy_scales(record, side, kv.scales,
                            near_row(kv.scales.rows, from.page, from.offset, j.kv_head), true, first_word);
            });
            return;
        }
        copy([&](const rapt_record_side &side, const rapt_kv &kv, int first_line, int first_word) {
            copy_rows(shared_address(to), side, slot_address(kv, from, j.kv_head), first_line);
            copy_scales(record, side, kv.scales, slot_address(kv.scales.rows, from, j.kv_head),
                        from.offset >= 0, first_word);
        });
    }
};
