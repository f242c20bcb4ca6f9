// A decode kernel's two bodies. A launch on Hopper prefetches the first 64 KB of a kernel's code, and the rest
// waits for memory behind the keys. The plain body leaves out enough features to fit; docs/decode.md has more.
#pragma once

#include "cuda/decode/layout.cuh"

template <typename... Fields>
RAPT_SHARED bool clear_fields(Fields &...fields) {
    const bool any = (fields || ...);
    ((fields = 0), ...);
    return any;
}

// Turns off what a plain body lacks. Returns whether any of it was on.
RAPT_SHARED bool clear_extras(decode_params &d) {
    rapt_attention &p = d.a.p;
    return clear_fields(p.tree.width, p.key_offsets.width, p.row_of.width, p.leftpad.width, p.mask.chunk,
                        p.cache.latent, d.a.shaped, p.rotary.pairs, d.turns_queries, p.batch_invariant,
                        d.dealing.segment_step, d.is_tall);
}

static bool is_plain(decode_params d) {
    return !clear_extras(d);
}

// The arguments that both kernels take from the call alone.
static decode_params decode_params_of(const attention_params &a) {
    const rapt_attention &p = a.p;
    decode_params d = {};
    d.a = a;
    d.is_tall = (int64_t)rapt_min(p.max_q_len, a.short_len) * p.group > ROWS;
    d.fused_tokens = a.appends ? total_tokens(p.appended, p.batch) : 0;
    d.turns_queries = a.appends && p.rotary.pairs;
    return d;
}

// The arguments with what the form fixes made constant. The copy costs nothing as long as no pointer to it
// leaves the kernel and no index into it varies; such uses go through `given`.
template <typename F>
DEVICE decode_params params_in(const decode_params &given) {
    decode_params d = given;
    d.given = &given;
    if constexpr (!F::IS_FP8)
        d.a.p.dtype = is_half<typename F::operand> ? RAPT_FLOAT16 : RAPT_BFLOAT16;
    if constexpr (F::IS_PLAIN)
        clear_extras(d);
    return d;
}
