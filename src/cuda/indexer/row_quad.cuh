// Queries and keys on their way from global memory to the tensor cores, through registers.
#pragma once

#include "cuda/cache/unpack.cuh"
#include "cuda/ptx/tile.cuh"

// Loads read these in place of what is absent. Under a predicate they would be waited for at once.
// They go through L1, or every block would queue for these lines of L2.
static __device__ struct {
    uint4 row[2 * RAPT_SELECT_DIM / 8];
    float scale;
} absent = {{}, 1};

// The formats of the queries and the keys, and their padded size. Where those differ, the operands are in
// bfloat16.
template <typename Queries, typename Keys, int D>
struct select_form {
    using queries = Queries;
    using keys = Keys;
    using operand = typename Queries::operand;
    static constexpr int DIM = D;
    static constexpr bool IS_MIXED = !is_same<Queries, Keys>;
    // One for a key, which multiplies its score; or those of FP4, which the operands take in.
    static constexpr bool HAS_SCALE = Keys::BITS == 8, HOLDS_SCALES = Keys::BITS == 4;
};

template <typename Queries, typename Keys = Queries>
using usual_select_form = select_form<Queries, Keys, RAPT_SELECT_DIM>;

// Whether a vector of a key has two scales.
template <typename F>
constexpr bool holds_pairs = is_same<typename F::keys, from_nvfp4>;

// A lane's vectors of the rows whose addresses its quad of lanes gives. They are not the channels that mma()
// expects it to have, which does no harm as long as queries and keys agree.
template <typename F, bool OF_KEYS>
struct row_quad {
    static constexpr int BITS = OF_KEYS ? F::keys::BITS : F::queries::BITS, VECTORS = F::DIM * BITS / 512,
                         RUN = BITS / F::keys::BITS; // vectors with the channels of one of a key's
    uint4 x[4][VECTORS];

    DEVICE int vector_of(int i) { return (i / RUN * 4 + lane_id() % 4) * RUN + i % RUN; }
    DEVICE bool has_vector(int i, int dim) { return vector_of(i) * (128 / BITS) < dim; }

    METHOD void load(const char *mine, int dim) {
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const uint4 *row = (const uint4 *)pointer_of_lane(mine, r, 4);
#pragma unroll
            for (int i = 0; i < VECTORS; i++)
                x[r][i] = __ldca(row + (has_vector(i, dim) ? vector_of(i) : 0));
        }
    }

    // Bit r of `negated` is for a row of codes.
    METHOD uint32_t word(int r, int index, int dim, unsigned negated) const {
        const uint4 &v = x[r][index / 4];
        uint32_t bits = index % 4 == 0 ? v.x : index % 4 == 1 ? v.y : index % 4 == 2 ? v.z : v.w;
        // (bits ^ sign) & mask, which the compiler would make two instructions
        asm("lop3.b32 %0, %0, %1, %2, (0xf0 ^ 0xcc) & 0xaa;"
            : "+r"(bits)
            : "r"((negated >> r & 1) * e4m3::SIGNS), "r"(-(int)has_vector(index / 4, dim)));
        return bits;
    }

    // As the operands of two products, in slices of 32 bytes. `scales` has a pair for each half of a vector of
    // FP4.
    template <int SLICES>
    METHOD void arrange(uint32_t (&a)[2][SLICES][4], int dim, unsigned negated = 0,
                        const uint32_t *scales = nullptr) const {
        constexpr int PAIRS = SLICES / (2 * VECTORS); // of a word
#pragma unroll
        for (int i = 0; i < 2 * SLICES; i++) {
            const int r = i % 4, first = i / 4 * 4;
            uint32_t words[4 / PAIRS];
#pragma unroll
            for (int j = 0; j < 4 / PAIRS; j++)
                words[j] = word(r, first / PAIRS + j, dim, negated);
            uint4 pairs;
            if constexpr (PAIRS == 1)
                pairs = {words[0], words[1], words[2], words[3]};
            else if constexpr (PAIRS == 4)
                pairs = scaled_octet<holds_pairs<F>>(words[0],
                                                     __byte_perm(scales[r], 0, first < 8 ? 0x1010 : 0x3232));
            else if constexpr (F::IS_MIXED)
                pairs = scaled_octet(words, bfloat_powers(0));
            else
                pairs = {e4m3::widen(words[0]), e4m3::widen(words[0], true), e4m3::widen(words[1]),
                         e4m3::widen(words[1], true)};
#pragma unroll
            for (int j = 0; j < 4; j++)
                a[r / 2][(first + j) / 2][j % 2 * 2 + r % 2] = (&pairs.x)[j];
        }
    }
};
