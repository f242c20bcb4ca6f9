// Queries and keys on their way from global memory to the tensor cores, through registers.
#pragma once

#include "cuda/cache/formats.cuh"
#include "cuda/ptx/tile.cuh"

// Loads read these in place of what is absent. Under a predicate they would be waited for at once.
// They go through L1, or every block would queue for these lines of L2.
static __device__ struct {
    uint4 row[RAPT_SELECT_DIM / 8];
    float scale;
} absent = {{}, 1};

// A lane's vectors of the rows whose addresses its quad of lanes gives. They are not the channels that mma()
// expects it to have, which does no harm as long as queries and keys agree.
template <typename F>
struct row_quad {
    static constexpr int VECTORS = F::bytes(RAPT_SELECT_DIM) / 64;
    uint4 x[4][VECTORS];

    DEVICE bool has_vector(int i, int dim) { return (4 * i + lane_id() % 4) * (128 / F::BITS) < dim; }

    METHOD void load(const char *mine, int dim) {
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const uint4 *row = (const uint4 *)pointer_of_lane(mine, r, 4);
#pragma unroll
            for (int i = 0; i < VECTORS; i++)
                x[r][i] = __ldca(row + (has_vector(i, dim) ? 4 * i + lane_id() % 4 : 0));
        }
    }

    // As the operands of two products, in slices of 32 bytes. Bit r of `negated` is for a row of codes.
    template <int SLICES>
    METHOD void arrange(uint32_t (&a)[2][SLICES][4], int dim, unsigned negated = 0) const {
        constexpr bool WIDENS = SLICES > 2 * VECTORS;
#pragma unroll
        for (int i = 0; i < 8 * SLICES; i++) {
            const int r = i % 4, pair = i / 4, word = WIDENS ? pair / 2 : pair;
            const uint4 &v = x[r][word / 4];
            uint32_t bits = word % 4 == 0 ? v.x : word % 4 == 1 ? v.y : word % 4 == 2 ? v.z : v.w;
            // (bits ^ sign) & mask, which the compiler would make two instructions
            asm("lop3.b32 %0, %0, %1, %2, (0xf0 ^ 0xcc) & 0xaa;"
                : "+r"(bits)
                : "r"((negated >> r & 1) * F::SIGNS), "r"(-(int)has_vector(word / 4, dim)));
            a[r / 2][pair / 2][pair % 2 * 2 + r % 2] = WIDENS ? F::widen(bits, pair % 2) : bits;
        }
    }
};
