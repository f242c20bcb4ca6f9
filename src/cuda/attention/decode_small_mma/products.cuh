// A warp's two products on a tile of records. The keys are the long side of each, so that few rows waste
// little.
#pragma once

#include "cuda/attention/decode_small_mma/layout.cuh"

template <bool VALUE>
struct flag {
    static constexpr bool IS_SET = VALUE;
};

template <typename F>
struct tile_products {
    static constexpr int M = F::KEY_TILES, N = F::ROW_TILES;

    const small_params &d;
    const char *tile;
    uint32_t &nans;  // see lost_nans()
    int first_block; // of the warp's part. The last part also has any blocks past the values

    METHOD const char *record(int key) const { return tile + key * d.records.pitch; }

    // Of the lane's j-th key.
    METHOD float scale(const rapt_record_side &side, const rapt_scales &scales, int group, int j) const {
        const char *at = record(lane_id() / 4 + 8 * j) + side.scales_at;
        if (F::IS_LEAN || scales.rows.dtype == RAPT_FLOAT32)
            return ((const float *)at)[group];
        return scales.width ? byte_scale(scales.rows.dtype, at[group]) : 1;
    }

    // Of scales that go into the operands, the lane's for an even block and the next, of its j-th key: as
    // operand_scales() gives them, or if TRANSPOSED as the bytes for two keys.
    template <bool TRANSPOSED>
    METHOD uint32_t held_scales(const rapt_record_side &side, int block, int j) const {
        const char *at =
            record(8 * j + (TRANSPOSED ? lane_column() : lane_id() / 4)) + side.scales_at + 2 * block;
        if constexpr (TRANSPOSED)
            return __byte_perm(*(const uint32_t *)at, *(const uint32_t *)(at + d.records.pitch),
                               lane_id() / 16 ? 0x7351 : 0x6240);
        return operand_scales(__byte_perm(*(const uint32_t *)at, 0, lane_id() / 2 % 2 ? 0x31 : 0x20));
    }

    // The i-th block of channels from an even one, of each 8 keys. A pair is two channels of a key, or if
    // TRANSPOSED two keys of a channel. `held` is kept from the block before.
    template <typename U, bool TRANSPOSED>
    METHOD void load_block(uint32_t (&pairs)[2 * M][4], uint32_t (&held)[2 * M], const rapt_record_side &side,
                           int even, int i) const {
        constexpr int CHUNKS = U::BITS / 4;
        const uint32_t first = shared_address(record(lane_id())) + side.at + 16 * CHUNKS * (even + i);
        uint32_t words[CHUNKS][2 * M];
#pragma unroll
        for (int c = 0; c < CHUNKS; c++)
            TRANSPOSED ? ldmatrix_trans(words[c], first + 16 * c) : ldmatrix(words[c], first + 16 * c);
#pragma unroll
        for (int j = 0; j < 2 * M; j++) {
            uint32_t own[CHUNKS], by = 0;
#pragma unroll
            for (int c = 0; c < CHUNKS; c++)
                own[c] = words[c][j], nans |= U::lost_nans(own[c]);
            if constexpr (U::HOLDS_SCALES) {
                if (i % 2 == 0)
                    held[j] = held_scales<TRANSPOSED>(side, even + i, j);
                by = TRANSPOSED ? operand_scales(held[j] >> i % 2 * 16)
                                : __byte_perm(held[j], 0, i % 2 ? 0x3232 : 0x1010);
            }
            U::unpack(pairs[j], own, by);
        }
    }

    template <typename U>
    METHOD void multiply_block(typename F::scores &s, const uint32_t (&k)[2 * M][4], uint32_t queries) const {
#pragma unroll
        for (int n = 0; n < N; n++) {
            const uint4 q = load_shared(queries + 8 * n * d.records.q_pitch);
#pragma unroll
            for (int i = 0; i < 2 * M; i++) {
                const uint32_t *low = k[i % M * 2] + i / M * 2, *high = k[i % M * 2 + 1] + i / M * 2;
                mma<typename U::operand>(s[i % M][n], {low[0], high[0], low[1], high[1]}, i / M ? q.z : q.x,
                                         i / M ? q.w : q.y);
            }
        }
    }

    // Calls use(an unpacker, whether operands are split in two).
    template <typename Known, typename Use>
    METHOD static void specialised(const rapt_record_side &side, const rapt_kv &kv, bool splits, Use use) {
        if constexpr (F::KNOWS_FORMATS) {
            use(Known{}, flag<false>{});
        } else {
            with_unpacker<F::IS_LEAN>(kv.rows.dtype, side.holds_scales, [&](auto as) {
                splits &&as.IS_QUANTISED ? use(as, flag<true>{}) : use(as, flag<false>{});
            });
        }
    }

    METHOD int group_of(const rapt_record_side &side, int block) const {
        return F::PARTS == 1 ? 0 : (int)((unsigned)block / (unsigned)side.group_blocks);
    }

    // s += the part of the side's rows times the queries, from the lane's on.
    METHOD void add_scores(typename F::scores &s, const rapt_record_side &side, const rapt_kv &kv,
                           uint32_t queries) const {
        specialised<typename F::keys>(side, kv, d.records.q_rest, [&](auto as, auto splits) {
            using U = decltype(as);
            constexpr bool IS_ONE_GROUP = F::IS_LEAN && F::DIM == F::DIM_V;
            const int end = !IS_ONE_GROUP && first_block == (F::PARTS - 1) * F::BLOCKS ? side.blocks
                            : F::IS_LEAN ? first_block + F::BLOCKS
                                         : rapt_min(first_block + F::BLOCKS, side.blocks);
#pragma unroll 1
            for (int first = first_block, group = IS_ONE_GROUP ? 0 : group_of(side, first); first < end;
                 group++) {
                const int count = IS_ONE_GROUP ? F::BLOCKS
                                  : F::IS_LEAN ? side.group_blocks
                                               : rapt_min((group + 1) * side.group_blocks, end) - first;
                typename F::scores part = {};
                uint32_t held[2 * M] = {};
#pragma unroll(F::IS_LEAN ? F::BLOCKS : 1)
                for (int i = 0; i < count; i++) {
                    uint32_t k[2 * M][4];
                    load_block<U, false>(k, held, side, first, i);
                    multiply_block<U>(part, k, queries + side.q_at + 64 * (first + i));
                    if (splits.IS_SET)
                        multiply_block<U>(part, k, queries + side.q_at + d.records.q_rest + 64 * (first + i));
                }
#pragma unroll
                for (int j = 0; j < 2 * M; j++) {
                    const float by = U::HOLDS_SCALES || !U::IS_QUANTISED ? 1 : scale(side, kv.scales, group, j);
#pragma unroll
                    for (int i = 0; i < 2 * N; i++) {
                        float &x = s[j / 2][i / 2][j % 2 * 2 + i % 2];
                        x = fmaf(part[j / 2][i / 2][j % 2 * 2 + i % 2], by, IS_ONE_GROUP ? -0.f : x);
                    }
                }
                if (IS_ONE_GROUP)
                    break;
                first += count;
            }
        });
    }

    // The weights as operands, with the scales of a group; and what their rounding leaves, where that counts.
    template <typename U, bool SPLITS>
    METHOD void weigh(uint32_t (&p)[2][2 * M][N], const typename F::scores &weights, int group) const {
#pragma unroll
        for (int j = 0; j < 2 * M; j++) {
            const float by =
                U::HOLDS_SCALES || !U::IS_QUANTISED ? 1 : scale(d.records.v, d.a.p.cache.v.scales, group, j);
#pragma unroll
            for (int n = 0; n < N; n++) {
                const float *pair = weights[j / 2][n] + j % 2 * 2;
                split_pair<typename U::operand>(p[0][j][n], p[1][j][n], __fmul_rn(pair[0], by),
                                                __fmul_rn(pair[1], by));
                p[0][j][n] = movmatrix_trans(p[0][j][n]);
                if (SPLITS)
                    p[1][j][n] = movmatrix_trans(p[1][j][n]);
            }
        }
    }

    template <typename U>
    METHOD void multiply_values(float (*o)[N][4], const uint32_t (&v)[2 * M][4],
                                const uint32_t (&p)[2 * M][N]) const {
#pragma unroll
        for (int m = 0; m < M; m++) {
#pragma unroll
            for (int i = 0; i < 2 * N; i++) {
                const uint32_t *low = v[2 * m] + i % 2 * 2, *high = v[2 * m + 1] + i % 2 * 2;
                mma<typename U::operand>(o[i % 2][i / 2], {low[0], low[1], high[0], high[1]}, p[2 * m][i / 2],
                                         p[2 * m + 1][i / 2]);
            }
        }
    }

    METHOD void add_values(typename F::outputs &o, const typename F::scores &weights) const {
        const rapt_record_side &side = d.records.v;
        specialised<typename F::values>(
            side, d.a.p.cache.v, d.records.splits_weights, [&](auto as, auto splits) {
                using U = decltype(as);
                uint32_t p[2][2 * M][N] = {}, held[2 * M] = {};
                int group = F::IS_LEAN && F::DIM == F::DIM_V ? 0 : group_of(side, first_block);
#pragma unroll
                for (int i = 0; i < F::BLOCKS; i++) {
                    const int block = first_block + i;
                    if (!F::IS_LEAN && block >= side.blocks)
                        break;
                    const bool is_new_group =
                        F::IS_LEAN ? i % side.group_blocks == 0 : block == group * side.group_blocks;
                    if (i == 0 || (U::IS_QUANTISED && !U::HOLDS_SCALES && is_new_group))
                        weigh<U, splits.IS_SET>(p, weights, group++);
                    uint32_t v[2 * M][4];
                    load_block<U, true>(v, held, side, first_block, i);
                    multiply_values<U>(o + 2 * i, v, p[0]);
                    if (splits.IS_SET)
                        multiply_values<U>(o + 2 * i, v, p[1]);
                }
            });
    }
};
