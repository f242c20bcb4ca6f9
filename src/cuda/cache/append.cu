// Writing into the cache: the append before attention, and the write by slot number. A thread takes eight
// elements of a row, and a block some of the rows of one token.
#include "cuda/cache/formats.cuh"
#include "cuda/cache/pages.cuh"
#include "cuda/cache/rope.cuh"

constexpr int THREADS = 128, BLOCKS_PER_SM = 4;

struct row_grid {
    int lanes_log2;   // threads for each row
    int token_blocks; // for each token
    int passes;       // of a block over its rows
    rapt_divisor by_token_blocks;
    bool vectors; // every row is made of aligned vectors of a 16-bit type
    int blocks;
};

// A block takes more of a token's rows where that keeps the grid within one wave.
static row_grid grid_of(int64_t tokens, int token_rows, int dim, bool vectors, const launch_site &site) {
    row_grid g = {};
    while (8 << g.lanes_log2 < dim)
        g.lanes_log2++;
    const int passes = (token_rows - 1) / (THREADS >> g.lanes_log2) + 1;
    const int most = BLOCKS_PER_SM * site.gpu.usable;
    g.passes = rapt_ceil_div(passes, tokens && tokens < most ? most / (int)tokens : 1);
    g.token_blocks = rapt_ceil_div(passes, rapt_max(g.passes, 1));
    g.by_token_blocks = rapt_divisor_of(g.token_blocks);
    g.vectors = vectors;
    g.blocks = (int)(tokens * g.token_blocks);
    return g;
}

static __host__ __device__ int token_rows(const rapt_cache &c) {
    return (c.latent ? 1 : 2) * c.kv_heads;
}

static bool has_vectors(const rapt_cache &c, const rapt_view &k, const rapt_view &v) {
    return rapt_dtype_bytes(k.dtype) == 2 && (c.dim | c.dim_v | c.k.scales.width | c.v.scales.width) % 8 == 0 &&
           rapt_is_aligned(&c.k.rows, rapt_row_bytes(&c.k, 8)) &&
           rapt_is_aligned(&c.v.rows, rapt_row_bytes(&c.v, 8)) && rapt_is_aligned(&k, 16) &&
           rapt_is_aligned(&v, 16);
}

struct row_place {
    int token, octet;
    int row, step, end; // of the token's rows
};

DEVICE row_place place_in(const row_grid &g, int block, int token_rows) {
    const int token = rapt_divide(block, g.by_token_blocks), thread = (int)threadIdx.x;
    const int step = THREADS >> g.lanes_log2, first = (block - token * g.token_blocks) * g.passes * step;
    return {token, thread & ((1 << g.lanes_log2) - 1), first + (thread >> g.lanes_log2), step,
            rapt_min(first + g.passes * step, token_rows)};
}

DEVICE octet moved_octet(const rapt_row_move &m, int index, uint4 bits) {
    const bool is_bfloat = m.from_dtype == RAPT_BFLOAT16;
    return m.rotary && is_rotated(*m.rotary, index)
               ? rope_octet(*m.rotary, m.position, (const uint4 *)m.from, index, bits, is_bfloat)
               : widen_octet(bits, is_bfloat);
}

// rapt_group_divisor() by vectors. Each of a group's threads reads all of it.
DEVICE float divisor_of_group(const rapt_row_move &m, int index) {
    const int octets = m.scaled->scales.width / 8,
              first = rapt_divide(8 * index, m.scaled->scales.by_width) * octets;
    float largest = 0;
#pragma unroll 2
    for (int i = first; i < first + octets; i++)
        for (const float x : moved_octet(m, i, ((const uint4 *)m.from)[i]).x)
            largest = fmaxf(largest, fabsf(x));
    return rapt_quantise_group(m.scaled, m.to_scales, 8 * index, index == first, largest);
}

// rapt_move_elements() for eight elements. place(m) fills in where they go, or null; it comes late, so that the
// load of a page id shares its round trip with those of the values.
template <typename Place>
DEVICE void move_octet(rapt_row_move m, int index, bool vectors, Place place) {
    if (8 * index >= m.dim)
        return;
    if (!vectors) {
        place(m);
        return m.to ? rapt_move_elements(&m, 8 * index, rapt_min(8 * index + 8, m.dim)) : void();
    }
    const uint4 bits = ((const uint4 *)m.from)[index];
    const octet x = moved_octet(m, index, bits);
    place(m);
    if (m.to && m.to_dtype != m.from_dtype) {
        encode_octet(m.to, m.to_dtype, index, x, m.scaled ? divisor_of_group(m, index) : m.descale);
    } else if (m.to) {
        ((uint4 *)m.to)[index] =
            m.rotary && is_rotated(*m.rotary, index) ? narrow_octet(x, m.from_dtype == RAPT_BFLOAT16) : bits;
    }
}

DEVICE void place_in_cache(rapt_row_move &m, const rapt_kv &kv, cache_slot slot, int head) {
    m.to = slot_address(kv, slot, head);
    m.to_scales = m.scaled ? slot_address(m.scaled->scales.rows, slot, head) : nullptr;
}

// The blocks for the new tokens come first, and then those that rotate the queries.
static __global__ void __launch_bounds__(THREADS)
    rapt_append_kernel(const __grid_constant__ attention_params a, row_grid keys, row_grid queries) {
    const rapt_attention &p = a.p;
    const bool is_query = (int)blockIdx.x >= keys.blocks;
    const int heads = is_query ? p.heads : p.cache.kv_heads;
    const row_place at = is_query ? place_in(queries, (int)blockIdx.x - keys.blocks, heads)
                                  : place_in(keys, (int)blockIdx.x, token_rows(p.cache));
    pdl_wait_and_launch_dependents();
    const token_owner owner = owner_of(is_query ? p.queries : p.appended, p.batch, at.token);
    const auto rows_of = [&](int row) { return is_query ? &p.q : row < heads ? &p.new_k : &p.new_v; };
    const auto head_of = [&](int row) { return row < heads ? row : row - heads; };
#pragma unroll 1
    for (int row = at.row; row < at.end && at.octet % 8 == 0; row += at.step)
        if (8 * at.octet < (row < heads ? p.cache.dim : p.cache.dim_v))
            prefetch_row(rapt_at(rows_of(row), owner.sequence, owner.token, head_of(row)) +
                             8 * at.octet * rapt_dtype_bytes(rows_of(row)->dtype),
                         1);
    rapt_sequence s;
    rapt_fault unused; // attention reports it
    rapt_resolve(&p, owner.sequence, &s, &unused);
    const int i = owner.token - (is_query ? s.q_start : s.new_start);
    if (i < 0 || i >= (!is_query ? s.new_len : s.k_len ? s.q_len : 0))
        return;
    cache_slot slot = find_slot(a, s.row, s.new_position + i, !is_query);
    const int position = is_query ? rapt_query_rope_position(&p, &s, i) : rapt_key_rope_position(&p, &s, i);
#pragma unroll 1
    for (int row = at.row; row < at.end; row += at.step) {
        const bool is_v = row >= heads;
        const int head = head_of(row);
        rapt_row_move move = is_query ? rapt_row_move{rapt_at(&p.out, s.index, owner.token, head),
                                                      rapt_at(&p.q, s.index, owner.token, head),
                                                      p.q.dtype,
                                                      p.q.dtype,
                                                      p.cache.dim,
                                                      1}
                                      : rapt_move_to_cache(&p.cache, is_v, 0, 0, rows_of(row), s.index,
                                                           owner.token, head, s.index);
        move.rotary = is_v ? nullptr : &p.rotary;
        move.position = position;
        move_octet(move, at.octet, is_query ? queries.vectors : keys.vectors, [&](rapt_row_move &m) {
            check_slot(a, s.index, slot);
            if (!is_query)
                place_in_cache(m, is_v ? p.cache.v : p.cache.k, slot, head);
        });
    }
}

cudaError_t launch_append(const attention_params &a, bool rotates_queries, const launch_site &site) {
    const rapt_attention &p = a.p;
    const bool rope_vectors =
        p.rotary.pairs % 8 == 0 && rapt_is_aligned(&p.rotary.cos, 16) && rapt_is_aligned(&p.rotary.sin, 16);
    const row_grid keys = grid_of(rapt_total_tokens(&p.appended, p.batch), token_rows(p.cache),
                                  rapt_max(p.cache.dim, p.cache.dim_v),
                                  rope_vectors && has_vectors(p.cache, p.new_k, p.new_v), site);
    const row_grid queries = grid_of(rotates_queries * rapt_total_tokens(&p.queries, p.batch), p.heads,
                                     p.cache.dim, rope_vectors && !rapt_is_quantised(&p.q), site);
    const int64_t blocks = (int64_t)keys.blocks + queries.blocks;
    launch_site own = site;
    own.leaves_shared_memory = true;
    return blocks ? launch<rapt_append_kernel>(own, blocks, THREADS, 0, a, keys, queries) : cudaSuccess;
}

static __global__ void __launch_bounds__(THREADS)
    rapt_write_kernel(const __grid_constant__ rapt_writing p, row_grid grid, fault_sink faults) {
    const rapt_cache &cache = p.cache;
    const row_place at = place_in(grid, (int)blockIdx.x, token_rows(cache));
    pdl_wait_and_launch_dependents();
    const int64_t slot = rapt_index(&p.slots, at.token, 0);
#pragma unroll 1
    for (int row = at.row; row < at.end; row += at.step) {
        const bool is_v = row >= cache.kv_heads;
        const int head = row - (is_v ? cache.kv_heads : 0);
        const rapt_row_move move =
            rapt_move_to_cache(&cache, is_v, 0, 0, is_v ? &p.v : &p.k, 0, at.token, head, at.token);
        move_octet(move, at.octet, grid.vectors, [&](rapt_row_move &m) {
            rapt_fault fault = {0, at.token};
            if (!rapt_slot_exists(&cache, slot, &fault))
                report(faults, fault);
            const cache_slot place = fault.kind || slot < 0 ? cache_slot{0, 0, -1}
                                                            : cache_slot{(int)(slot / cache.page_size), 0,
                                                                         (int)(slot % cache.page_size)};
            place_in_cache(m, is_v ? cache.v : cache.k, place, head);
        });
    }
}

cudaError_t rapt_cuda_write_cache(const rapt_problem &problem, workspace *, launch_site &site, bool runs) {
    const rapt_writing &p = problem.writing;
    site.route.name = "write";
    if (!runs || !p.tokens || !p.cache.kv_heads)
        return cudaSuccess;
    const row_grid grid = grid_of(p.tokens, token_rows(p.cache), rapt_max(p.cache.dim, p.cache.dim_v),
                                  has_vectors(p.cache, p.k, p.v), site);
    return launch<rapt_write_kernel>(site, grid.blocks, THREADS, 0, p, grid, site.device->faults);
}
