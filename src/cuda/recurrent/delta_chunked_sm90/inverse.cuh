// T = (1 - A)^-1 for a strictly lower A of a chunk's size, by a warpgroup. A warp has a block of 16 rows. With
// keys of unit length and a beta of at most 1, no number is larger than 1, so all is in half.
#pragma once

#include "cuda/recurrent/delta_chunked_sm90/layout.cuh"

using half_block = uint32_t[4]; // 16 x 16 numbers, as an operand

// The two 8 x 8 matrices on a block's diagonal.
struct eights {
    uint32_t upper, lower;

    METHOD eights where(bool is_kept) const { return {is_kept ? upper : 0, is_kept ? lower : 0}; }
};

// sum + x y, of each.
DEVICE eights add_product(eights sum, eights x, eights y_transposed) {
    mma_in_half(sum.upper, sum.lower, {x.upper, 0, 0, x.lower}, y_transposed.upper, y_transposed.lower);
    return sum;
}

// Where T inverts two neighbours on the diagonal and L joins them, T + T L T inverts both at once. So it goes
// from 2 x 2 to the whole block. What lies above A's diagonal is ignored.
DEVICE void invert_diagonal(half_block &x, int lane) {
    constexpr uint32_t ONE = 0x3c00;
    const int row = lane / 4, pair = lane % 4;
    const eights a = {x[0], x[3]};
    const auto of_two = [&](uint32_t given) { return row % 2 ? (given & 0xffff) | ONE << 16 : ONE; };
    eights t = eights{of_two(a.upper), of_two(a.lower)}.where(pair == row / 2);
    eights transposed = {movmatrix_trans(t.upper), movmatrix_trans(t.lower)};
    for (const bool joins : {row & 2 && pair == (row / 2 ^ 1), row >= 4 && pair < 2}) {
        const eights half_way = add_product({}, transposed, a.where(joins));
        transposed = add_product(transposed, half_way, t), t = add_product(t, t, half_way);
    }
    const eights half_way = add_product({}, {transposed.upper}, {x[1]});
    x[0] = t.upper, x[1] = add_product({}, {t.lower}, half_way).upper, x[2] = 0, x[3] = t.lower;
}

struct inverter {
    uint32_t triangle, square; // the lane's addresses: for A and the diagonal's inverses, and for T in bfloat16
    int warp;

    METHOD uint32_t block_at(int row, int column) const {
        return triangle + (row * (row + 1) / 2 + column) * 32 * sizeof(uint4);
    }

    METHOD void publish(int column, const half_block &x) const { stmatrix(block_at(warp, column), x); }

    METHOD void add_product(half_block &sum, const half_block &left, int row, int column) const {
        half_block right;
        ldmatrix_trans(right, block_at(row, column));
        mma_in_half(sum[0], sum[1], left, right[0], right[1]);
        mma_in_half(sum[2], sum[3], left, right[2], right[3]);
    }

    METHOD void store(int column, const half_block &x) const {
        uint32_t wide[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            wide[i] = pack<bfloat>(unpack<__half>(x[i]).x, unpack<__half>(x[i]).y);
        stmatrix(square ^ 32 * column, wide);
    }

    // Once every warp has published its blocks of A and the inverse of its diagonal one. From right to left,
    //     T[i][j] = (the sum over m > j of T[i][m] A[m][j]) T[j][j]
    METHOD void finish(const half_block &diagonal) const {
        half_block sums[BLOCKS - 1] = {};
#pragma unroll
        for (int m = BLOCKS - 1; m >= 0; m--) {
            half_block t = {diagonal[0], diagonal[1], diagonal[2], diagonal[3]};
            if (m > warp)
                continue;
            if (m < BLOCKS - 1 && m < warp)
                t[0] = t[1] = t[2] = t[3] = 0, add_product(t, sums[m], m, m);
#pragma unroll
            for (int j = m - 1; j >= 0; j--)
                add_product(sums[j], t, m, j);
            store(m, t);
        }
    }
};
