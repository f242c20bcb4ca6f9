// What the steps of the recurrent layer's kernel share: its forms, its arguments and its memory.
#pragma once

#include "cuda/recurrent/conv.cuh"
#include "cuda/recurrent/delta.cuh"
#include "cuda/recurrent/recent.cuh"
#include "plan/schedule/layer.h"

// A lean form KNOWS the tokens' type, and has aligned rows. Forms of one size have the same bits.
// A state of 16 bits may stay PACKED until it is used, so that nothing waits for it. That costs one in fp32 up
// to a tenth, and would spill in fp16.
template <int KNOWN, int D, bool PACKED = false>
struct layer_form {
    static constexpr int DTYPE = KNOWN, DIM = D, QUADS = D / 128; // of a vector, for each lane
    static constexpr bool IS_LEAN = KNOWN != RAPT_ABSENT, IS_ORDERED = false, STAYS_PACKED = PACKED;
    static constexpr int WARP_COLUMNS = RAPT_WARP_ELEMENTS / D;
};

struct layer_params {
    rapt_layer_memory memory;
    int columns; // of the state, that a block holds at a time
    int warps;
    int ahead; // the blocks of a wave
    float scale;
    bool norms;
    bool has_steps; // see step.cuh
    bool in_workspace;
    bool parts_trees; // the ordered kernel takes the chains, and the other the trees
    bool is_checked;  // by racecheck
    recurrent_params a;
};

constexpr int LEAN_BLOCKS = 2; // of the largest size, to a multiprocessor

static inline layer_params layer_params_of(const recurrent_params &a, const launch_site &site,
                                           const rapt_launch &l) {
    const rapt_recurrent &p = a.p;
    return {rapt_layer_memory_of(&p, &l),
            rapt_layer_columns(&l),
            l.warps,
            site.gpu.multiprocessors * LEAN_BLOCKS * RAPT_LAYER_WARPS / l.warps,
            (float)p.scale,
            p.gated_norm.norm.weights && !a.norms_apart,
            rapt_has_recent(&p) && p.dim_v <= rapt_layer_columns(&l) && (!p.conv.width || p.conv.has_quads) &&
                &l != &site.route.trees,
            !l.shared_bytes,
            site.route.trees.kernel != RAPT_NO_KERNEL,
            false,
            a};
}

template <typename F>
struct layer_control {
    rapt_layer_request x;
    rapt_head head;
    rapt_chunk chunk;
    float skip; // Mamba-2's D, in a step
    float query_factors[RAPT_FOLDED_TOKENS];
    alignas(16) float whole[F::DIM], rest[F::DIM]; // see rapt_decay
};

// rapt_at() in fewer instructions: a lean form's strides fit 32 bits.
template <typename F>
DEVICE char *address_in(const rapt_view &view, int outer, int token, int head) {
    if constexpr (!F::IS_LEAN)
        return rapt_at(&view, outer, token, head);
    return view.data + (int64_t)head * (int)view.head + (int64_t)outer * (int)view.outer +
           (int64_t)token * (int)view.token;
}

// The same address in shared memory. The compiler would otherwise work it out at each use, from a slow special
// register.
template <typename T>
DEVICE T *kept_in_register(T *pointer) {
    return (T *)__cvta_shared_to_generic(recomputed_uniform((int)shared_address(pointer)));
}

template <typename F>
struct layer_block {
    const layer_params &d;
    const rapt_recurrent &p;
    const rapt_record_layout &l;
    layer_control<F> &c;
    char *memory;
    int warp, lane;

    // The same, with nothing held in registers that was derived from the thread's number.
    METHOD layer_block afresh() const { return {d, p, l, c, memory, fresh_warp(), fresh_lane()}; }

    METHOD int dtype() const { return F::IS_LEAN ? F::DTYPE : p.q.dtype; }
    METHOD int element_bytes() const { return dtype() == RAPT_FLOAT32 ? 4 : 2; }
    METHOD int warps() const { return d.warps; }
    // Work that no pull-back waits for begins with the last warp, and pull-backs with the first.
    METHOD int warp_from_end() const { return warps() - 1 - warp; }

    METHOD char *row(int index) const { return memory + index * l.row_bytes; }
    METHOD rapt_row_gates &gates_of(int index) const { return *(rapt_row_gates *)row(index); }

    // As a ring has it. A chunk has those of its tokens, and of the ones before them.
    METHOD char *input(int token) const {
        return memory +
               (token < 0 ? d.memory.history + (-1 - token) * l.input_bytes
                          : d.memory.inputs + (token + RAPT_MAX_AGES - c.chunk.tokens.begin) * l.input_bytes);
    }

    METHOD float *query(int index) const { return (float *)(memory + d.memory.queries) + index * F::DIM; }
    METHOD float *key(int index) const { return (float *)(memory + d.memory.inputs) + index * F::DIM; }
    METHOD float *sum(int index) const { return (float *)(memory + d.memory.sums) + index * d.columns; }

    // Whether a part of a row or an input, with its padding, has this element.
    METHOD bool has_element(rapt_part part, int index) const {
        return index * element_bytes() < (part == RAPT_VALUE_PART ? l.value_bytes : l.key_bytes);
    }
};
