// Attention for every legal input, without tensor cores: any type, head size and alignment. A warp takes one
// query row; its lanes take a key each for the scores, then a column each for the output.
#include "cuda/attention/chosen.cuh"
#include "cuda/attention/prior.cuh"
#include "cuda/ptx/tile.cuh"
#include "plan/append.h"
#include "plan/bias.h"
#include "plan/combine.h"

template <int LANE_COLUMNS>
struct row_result {
    float o[LANE_COLUMNS] = {}, row_max = -INFINITY, row_sum = 0;
};

DEVICE float dot(const float *q, const rapt_kv &kv, cache_slot slot, int kv_head, int dim) {
    char *row = slot_address(kv, slot, kv_head), *own = slot_address(kv.scales.rows, slot, kv_head);
    float x = 0;
    for (int d = 0; d < dim; d++)
        x += q[d] * rapt_dequantise(&kv, row, own, d);
    return x;
}

// `q` has the query and then its qv.
DEVICE float score(const attention_params &a, const float *q, int b, cache_slot slot, int kv_head, float slope,
                   int distance) {
    const rapt_cache &c = a.p.cache;
    float x = dot(q, c.k, slot, kv_head, c.dim) * rapt_descale(&c.k.descale, b, kv_head);
    if (a.p.qv.dtype)
        x += dot(q + c.dim, c.v, slot, kv_head, c.dim_v) * rapt_descale(&c.v.descale, b, kv_head);
    x *= a.scale * rapt_descale(&a.p.q_descale, b, kv_head);
    if (a.softcap > 0)
        x = a.softcap * tanhf(x / a.softcap);
    return x - slope * fabsf((float)distance);
}

// Takes in 32 keys; the slot is empty in the lanes that have none.
template <int LANE_COLUMNS>
DEVICE void add_keys(row_result<LANE_COLUMNS> &r, const rapt_attention &p, float s, cache_slot slot,
                     int kv_head) {
    const char *k = slot_address(p.cache.k, slot, kv_head), *v = slot_address(p.cache.v, slot, kv_head);
    char *scales = slot_address(p.cache.v.scales.rows, slot, kv_head);
    float new_max = fmaxf(r.row_max, s);
    for (int distance = 16; distance; distance /= 2)
        new_max = fmaxf(new_max, __shfl_xor_sync(FULL_WARP, new_max, distance));
    const float base = rapt_finite_max(new_max), shrink = expf(r.row_max - base), mine = expf(s - base);
    float o[LANE_COLUMNS] = {}, sum = 0;
    for (int j = 0; j < 32; j++) {
        const char *row = pointer_of_lane(v, j), *rest = p.keys_are_values ? pointer_of_lane(k, j) : nullptr;
        char *own = pointer_of_lane(scales, j);
        const float weight = __shfl_sync(FULL_WARP, mine, j);
        sum += weight;
#pragma unroll
        for (int i = 0, d = lane_id(); i < LANE_COLUMNS; i++, d += 32) {
            if (row && d < p.cache.dim_v)
                o[i] += weight * rapt_dequantise(&p.cache.v, row, own, d);
            else if (rest && d < rapt_out_dim(&p))
                o[i] += weight * rapt_load(rest, p.cache.k.rows.dtype, d - p.cache.dim_v);
        }
    }
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++)
        r.o[i] = r.o[i] * shrink + o[i];
    r.row_sum = r.row_sum * shrink + sum;
    r.row_max = new_max;
}

template <int LANE_COLUMNS>
DEVICE row_result<LANE_COLUMNS> attend(const attention_params &a, const rapt_sequence &s, int i, int head,
                                       float *q) {
    const rapt_attention &p = a.p;
    row_result<LANE_COLUMNS> r;
    if (!s.k_len)
        return r;
    const rapt_choice c = rapt_choice_of(&p, &s, i, head / p.group);
    const rapt_range indices = p.chosen.block ? rapt_range{0, rapt_chosen_count(&p, &c)} : c.seen;
    __syncwarp(); // the writers of q wait for the readers of the last row's
    rapt_row_move query = rapt_move_query(&p, s.index, s.q_start + i, head);
    rapt_fault unused; // the append reports it
    query.position = rapt_query_rope_position(&p, &s, i, &unused);
    rapt_set_norm(&query, &p.q_norm);
    for (int d = lane_id(); d < p.cache.dim; d += 32)
        q[d] = rapt_query_element(&query, d);
    for (int d = lane_id(); p.qv.dtype && d < p.cache.dim_v; d += 32)
        q[p.cache.dim + d] = rapt_decode(rapt_at(&p.qv, s.index, s.q_start + i, head), p.qv.dtype, d);
    rapt_rotate_row(q, p.cache.dim, p.cache.k.format.rotation, false); // and the readers for the writers
    rapt_rotate_row(q + p.cache.dim, p.cache.dim_v, p.qv.dtype ? p.cache.v.format.rotation : 0, false);
    const float slope = p.slopes.data ? *rapt_float_at(&p.slopes, s.index, 0, head) : 0;
    for (int first = indices.begin; first < indices.end; first += 32) {
        const int index = first + lane_id();
        float x = -INFINITY;
        int key = index < indices.end && rapt_tree_shows(c.tree_start, c.tree, index) ? index : -1;
        if (p.chosen.block)
            key = check_entry(a, s.index, c, find_entry(p, c, index, true), index, [&] { x = NAN; });
        const float bias =
            rapt_has_bias(&p) && key >= 0 ? rapt_bias_at(&p, rapt_bias_row(&p, &s, i, head), key) : 0;
        cache_slot slot = find_slot(a, s.row, s.k_start + key, key >= 0 && bias != -INFINITY);
        x = check_slot(a, s.index, slot) ? x : NAN;
        if (slot.offset >= 0)
            x = score(a, q, s.index, slot, head / p.group, slope,
                      rapt_q_pos(&p, &s, i) - rapt_k_pos(&p, &s, key)) +
                bias;
        add_keys(r, p, x, slot, head / p.group);
    }
    if (p.cache.v.format.rotation) {
        __syncwarp(); // the output takes the query's place once all have read that
#pragma unroll
        for (int n = 0; n < LANE_COLUMNS; n++)
            q[32 * n + lane_id()] = r.o[n];
        rapt_rotate_row(q, p.cache.dim_v, p.cache.v.format.rotation, true);
#pragma unroll
        for (int n = 0; n < LANE_COLUMNS; n++)
            r.o[n] = q[32 * n + lane_id()];
    }
    return r;
}

template <int LANE_COLUMNS>
static __global__ void __launch_bounds__(32 * ROW_WARPS, 4)
    rapt_fallback_kernel(const __grid_constant__ attention_params a) {
    __shared__ float queries[ROW_WARPS][2 * RAPT_MAX_HEAD_SIZE];
    const rapt_attention &p = a.p;
    rapt_sequence s;
    rapt_fault fault;
    pdl_wait_and_launch_dependents();
    for (int b = 32 * first_row_of_warp() + lane_id(); b < p.batch; b += 32 * row_stride())
        if (!rapt_resolve(&p, b, &s, &fault))
            report(a.faults, fault);

    for (int row = first_row_of_warp(); row < rapt_total_tokens(&p.queries, p.batch) * p.heads;
         row += row_stride()) {
        const rapt_token_owner owner = rapt_find_owner(&p.queries, p.batch, row / p.heads);
        const int head = row % p.heads;
        row_result<LANE_COLUMNS> r;
        if (p.batch) {
            const bool legal = rapt_resolve(&p, owner.sequence, &s, &fault);
            const int i = owner.token - s.q_start;
            if (i >= 0 && i < s.q_len) {
                r = attend<LANE_COLUMNS>(a, s, i, head, queries[warp_id()]);
                r.row_sum = legal ? r.row_sum : NAN;
            }
        }
        rapt_row_end closing = r.row_sum == 0 ? rapt_row_end{0, rapt_sink(&p, head)}
                                              : rapt_finish_row(&p, owner.sequence, head, r.row_max, r.row_sum);
        const rapt_prior_shares shares = rapt_share_with_prior(
            &closing.lse,
            has_prior(p) ? *rapt_float_at(&p.prior_lse, owner.sequence, owner.token, head) : -INFINITY);
        const bool is_empty = r.row_sum == 0 && shares.prior == 0;
        __syncwarp(); // the LSE's writer waits for the readers of the prior's
#pragma unroll
        for (int i = 0, d = lane_id(); i < LANE_COLUMNS; i++, d += 32) {
            if (d >= rapt_out_dim(&p))
                break;
            float x = r.o[i] * closing.factor;
            if (shares.prior != 0)
                x = with_prior(
                    x, shares.own,
                    rapt_load(rapt_at(&p.prior_out, owner.sequence, owner.token, head), p.prior_out.dtype, d),
                    shares.prior);
            if (p.gate.dtype)
                x = rapt_gated(x,
                               rapt_load(rapt_at(&p.gate, owner.sequence, owner.token, head), p.gate.dtype, d));
            rapt_store(rapt_at(&p.out, owner.sequence, owner.token, head), p.out.dtype, d, is_empty ? 0 : x);
        }
        if (p.lse.data && lane_id() == 0)
            *rapt_float_at(&p.lse, owner.sequence, owner.token, head) = closing.lse;
    }
}

cudaError_t launch_plain(const attention_params &a, const launch_site &site) {
    const int rows = (int)rapt_total_tokens(&a.p.queries, a.p.batch) * a.p.heads + a.p.batch / 32;
    return site.route.prefill.dim == RAPT_MAX_PREFILL_DIM
               ? launch_rows<rapt_fallback_kernel<RAPT_MAX_PREFILL_DIM / 32>>(site, rows, a)
               : launch_rows<rapt_fallback_kernel<RAPT_MAX_HEAD_SIZE / 32>>(site, rows, a);
}
