// The append, inside the decode kernel. No block waits for another's writes: each knows every slot that the
// call writes, and takes those rows from k and v, not from the cache. So a sequence sees what another appends
// to a page that they share, just as it does after a separate append.
#pragma once

#include "cuda/decode/planner.cuh"
#include "cuda/decode/turn.cuh"

// By value, for params_in(): a choice between addresses would put the arguments in local memory.
DEVICE rapt_view either(bool is_first, rapt_view first, rapt_view second) {
    return is_first ? rapt_view(first) : rapt_view(second);
}

DEVICE unsigned slot_number(const attention_params &a, cache_slot slot) {
    return (unsigned)slot.page * (unsigned)a.p.cache.page_size + (unsigned)slot.offset;
}

DEVICE unsigned bucket_of(unsigned slot) {
    return __umulhi(slot * 0x9e3779b1u, BUCKETS);
}

// The index of the token that goes to a slot, or -1.
DEVICE int token_in(const control &c, unsigned slot) {
    for (unsigned i = bucket_of(slot);; i = (i + 1) % BUCKETS) {
        const unsigned long long entry = c.buckets[i];
        if (!entry || entry >> 32 == slot)
            return (int)(unsigned)entry - 1;
    }
}

DEVICE void clear_new_slots(control &c) {
    for (int i = (int)threadIdx.x; i < BUCKETS / 2; i += (int)blockDim.x)
        ((uint4 *)c.buckets)[i] = {};
}

// By the whole block, from the helper down, so that in a small batch the math warps go on at once. Of two
// tokens for one slot the later wins. An early pass leaves it to a later one to report a bad page.
template <int KEYS>
DEVICE void list_new_slots(const decode_params &d, control &c, rapt_decode_work *spare, bool is_early) {
    const rapt_attention &p = d.a.p;
    const rapt_tokens tokens = fits_window(d) ? watched_problem(d, c).appended : p.appended;
#pragma unroll 1
    for (int i = (int)(blockDim.x - 1 - threadIdx.x); i < d.fused_tokens; i += (int)blockDim.x) {
        const token_owner owner = owner_of(tokens, p.batch, i);
        const rapt_sequence &s = work_of<KEYS>(d, c, owner.sequence, spare).s;
        const int t = owner.token - s.new_start;
        cache_slot slot = find_slot(d.a, s.row, s.new_position + t, t >= 0 && t < s.new_len);
        const bool is_unreported = is_early && is_bad(d.a, slot);
        if (is_unreported)
            slot.offset = -1;
        check_slot(d.a, s.index, slot);
        const unsigned number = slot_number(d.a, slot);
        const int sequence = slot.offset < 0 ? NOWHERE : s.index;
        c.new_tokens[i] = {is_unreported ? UNREPORTED : sequence, s.new_position + t, number};
        const unsigned long long entry = (unsigned long long)number << 32 | (unsigned)(i + 1);
        for (unsigned at = bucket_of(number); slot.offset >= 0; at = (at + 1) % BUCKETS) {
            const unsigned long long found = atomicCAS(&c.buckets[at], 0ull, entry);
            if (found && found >> 32 == number)
                atomicMax(&c.buckets[at], entry);
            if (!found || found >> 32 == number)
                break;
        }
    }
}

// The slot that an early pass gave to this thread's token, to be looked up again.
struct listed_slot {
    new_token token = {NOWHERE, 0, 0};
    cache_slot now;

    METHOD listed_slot(const decode_params &d, const control &c) {
        if ((int)threadIdx.x < d.fused_tokens)
            token = c.new_tokens[threadIdx.x];
        now = find_slot(d.a, c.works[rapt_max(token.sequence, 0)].s.row, token.position, token.sequence >= 0);
    }

    METHOD bool is_outdated(const attention_params &a) const {
        return token.sequence == UNREPORTED ||
               (token.sequence >= 0 && (is_bad(a, now) || slot_number(a, now) != token.slot));
    }
};

// A new token's key or value as it was given. A latent cache's value is the first columns of its key.
DEVICE const char *given_row(const rapt_attention &p, const new_token *tokens, int number, int kv_head,
                             bool is_value) {
    const int sequence = tokens[number].sequence;
    const int token = number - (p.appended.offsets.width ? 0 : sequence * p.appended.count);
    const rapt_view side = either(is_value && !p.cache.latent, p.new_v, p.new_k);
    return rapt_at(&side, sequence, token, kv_head);
}

// By a warp: calls put(is_value, index, bits) for each eight elements of a new token's key and value, as the
// cache stores them. Up to the kernel's head size, the rest are zeros.
template <typename F, typename Put>
DEVICE void make_new_row(const rapt_attention &p, const new_token *tokens, int number, int kv_head, Put put) {
    const new_token t = tokens[number];
    constexpr int OCTETS = F::DIM / 8;
    const bool is_bfloat = p.dtype == RAPT_BFLOAT16;
#pragma unroll 1
    for (int i = lane_id(); i < (F::LATENT ? OCTETS : 2 * OCTETS); i += 32) {
        const bool is_value = i >= OCTETS;
        const int index = i - (is_value ? OCTETS : 0);
        const bool exists = 8 * index < (is_value ? p.cache.dim_v : p.cache.dim);
        const bool from_k = !is_value || p.cache.latent, turns = exists && from_k && is_turned(p.rotary, index);
        const uint4 *row = (const uint4 *)given_row(p, tokens, number, kv_head, is_value);
        const uint4 bits = exists ? row[index] : uint4{};
        if constexpr (F::IS_FP8) {
            const rapt_view descales = either(from_k, p.cache.k_descale, p.cache.v_descale);
            const float descale = rapt_descale(&descales, t.sequence, kv_head);
            const octet wide =
                turns ? turn_octet(p, t.position, row, index, bits) : widen_octet(bits, is_bfloat);
            const auto pair = [&](int at) { return pack_fp8(wide.x[at] / descale, wide.x[at + 1] / descale); };
            put(is_value, index, exists ? uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16} : uint2{});
        } else {
            put(is_value, index,
                turns ? narrow_octet(turn_octet(p, t.position, row, index, bits), is_bfloat) : bits);
        }
    }
}

// For make_new_row(): stores eight elements in the cache.
template <typename Bits>
DEVICE void store_new_octet(const attention_params &a, unsigned slot, int kv_head, bool is_value, int at,
                            Bits bits) {
    const rapt_cache &cache = a.p.cache;
    const unsigned page = slot / (unsigned)cache.page_size, offset = slot % (unsigned)cache.page_size;
    const rapt_view side = either(is_value, cache.v, cache.k);
    if (is_value ? !cache.latent && 8 * at < cache.dim_v : 8 * at < cache.dim)
        ((Bits *)rapt_at(&side, page, offset, kv_head))[at] = bits;
}

// By a warp of each block, which goes on from `row` for at most `count` rows.
template <typename F>
DEVICE void store_new_rows(const decode_params &d, const control &c, int &row, int count) {
    const rapt_cache &cache = d.a.p.cache;
#pragma unroll 1
    for (; count-- && row < d.fused_tokens * cache.kv_heads; row += (int)gridDim.x) {
        const int index = row / cache.kv_heads, kv_head = row % cache.kv_heads;
        const new_token t = c.new_tokens[index];
        if (t.sequence < 0 || token_in(c, t.slot) != index)
            continue;
        make_new_row<F>(d.a.p, c.new_tokens, index, kv_head, [&](bool is_value, int at, auto bits) {
            store_new_octet(d.a, t.slot, kv_head, is_value, at, bits);
        });
    }
}
