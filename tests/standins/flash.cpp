// flash-attn's forward pass, with its limits and its surprises. On a GPU the arithmetic is torch's own flash
// attention; elsewhere it is the formula, in which a hidden NaN reaches the output as it does in the real one.
#include "flash.h"

#include "stand_in.h"

#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#ifdef ON_CUDA
#include <c10/cuda/CUDAStream.h>
static int64_t stream_now() {
    return reinterpret_cast<int64_t>(c10::cuda::getCurrentCUDAStream().stream());
}
#else
static int64_t stream_now() {
    return stand_in_current_stream();
}
#endif

static std::vector<int> read_indices(const at::Tensor &x, at::IntArrayRef shape, const flash_call &c) {
    TORCH_CHECK(x.scalar_type() == at::kInt && x.device() == c.q.device() && x.is_contiguous() &&
                    x.sizes() == shape,
                "an index tensor must be int32, contiguous, on the device and of shape ", shape);
    const at::Tensor host = x.cpu();
    return {host.data_ptr<int>(), host.data_ptr<int>() + host.numel()};
}

// `bound` is the longest sequence as the library knows it.
static void begin(const char *name, flash_call &c, int64_t batch, int64_t bound) {
    stand_in_log(name, stream_now());
    TORCH_CHECK(!c.uses_more, "the stand-in does not compute one of these arguments");
    TORCH_CHECK(batch > 0, "batch size must be positive");
    TORCH_CHECK(c.q.scalar_type() == at::kHalf || c.q.scalar_type() == at::kBFloat16, "only fp16 and bf16");
    TORCH_CHECK(c.q.size(-1) <= 256 && c.q.size(-1) % 8 == 0,
                "the head size must be a multiple of 8, up to 256");
    TORCH_CHECK(c.q.size(-2) % c.k.size(-2) == 0 && c.k.sizes() == c.v.sizes() && c.k.size(-1) == c.q.size(-1),
                "shapes");
    TORCH_CHECK(c.scale > 0, "a scale that is not positive gives wrong results");
    for (const at::Tensor &x : {c.q, c.k, c.v}) {
        TORCH_CHECK(!x.is_cpu() && x.scalar_type() == c.q.scalar_type() && x.stride(-1) == 1,
                    "device, type or stride");
        for (int i = 0; i + 1 < x.dim(); i++)
            TORCH_CHECK(x.size(i) == 1 || x.stride(i) % 8 == 0, "misaligned address");
        TORCH_CHECK(reinterpret_cast<uintptr_t>(x.data_ptr()) % 16 == 0, "misaligned address");
    }
    if (c.block_table.defined()) {
        TORCH_CHECK(c.k.size(1) % 256 == 0, "the page size must be a multiple of 256");
        TORCH_CHECK(!c.cache_batch_idx.defined(), "paging does not go with cache_batch_idx");
        for (const int page : read_indices(c.block_table, {batch, c.block_table.size(1)}, c))
            TORCH_CHECK(page >= 0 && page < c.k.size(0), "illegal address");
    }
    if (c.alibi_slopes.defined())
        TORCH_CHECK(c.alibi_slopes.scalar_type() == at::kFloat && c.alibi_slopes.stride(-1) == 1, "slopes");
    c.max_seqlen_k = static_cast<int>(bound);
    c.right = c.causal ? 0 : c.right >= bound ? -1 : c.right;
    c.left = c.left >= bound ? -1 : c.left;
    c.causal = c.left < 0 && c.right == 0;
    c.right = c.left >= 0 && c.right < 0 ? static_cast<int>(bound) : c.right;
}

// One sequence, [L, heads, D]. Gives the output and the LSE, [H, Lq].
static std::pair<at::Tensor, at::Tensor> attend(const flash_call &c, int64_t b, const at::Tensor &q,
                                                const at::Tensor &k, const at::Tensor &v) {
    const at::Tensor slopes =
        c.alibi_slopes.defined() && c.alibi_slopes.dim() == 2 ? c.alibi_slopes[b] : c.alibi_slopes;
    if (q.is_cuda() && c.softcap == 0 && !slopes.defined()) { // torch builds it without those two
        const auto offsets = [&](int64_t length) {
            return at::arange(2, q.options().dtype(at::kInt)).mul(length);
        };
        const auto results =
            at::_flash_attention_forward(q, k, v, offsets(q.size(0)), offsets(k.size(0)), q.size(0),
                                         c.max_seqlen_k, 0, c.causal, false, c.scale, c.left, c.right);
        return {std::get<0>(results), std::get<1>(results)};
    }
    const auto by_head = [&](const at::Tensor &x) {
        return x.cpu().to(at::kDouble).repeat_interleave(q.size(1) / x.size(1), 1).transpose(0, 1);
    };
    at::Tensor s = by_head(q).matmul(by_head(k).transpose(1, 2)).mul(c.scale);
    if (c.softcap > 0)
        s = s.div(c.softcap).tanh().mul(c.softcap);
    const at::Tensor key = at::arange(k.size(0)),
                     ahead = key.sub(at::arange(k.size(0) - q.size(0), k.size(0)).unsqueeze(1));
    if (slopes.defined())
        s = s.add(slopes.cpu().to(at::kDouble).view({-1, 1, 1}).mul(c.causal ? key : ahead.abs().neg()));
    if (c.left >= 0)
        s = s.masked_fill(ahead.lt(-c.left), -INFINITY);
    if (c.right >= 0)
        s = s.masked_fill(ahead.gt(c.right), -INFINITY);
    const at::Tensor lse = s.logsumexp(-1), empty = lse.eq(-INFINITY);
    const at::Tensor out = s.softmax(-1).masked_fill(empty.unsqueeze(-1), 0).matmul(by_head(v)).transpose(0, 1);
    return {out.to(q.scalar_type()).to(q.device()),
            lse.masked_fill(empty, INFINITY).to(at::kFloat).to(q.device())};
}

static at::Tensor paged(const flash_call &c, const at::Tensor &cache, int64_t b, int64_t length) {
    return cache.index_select(0, c.block_table[b]).flatten(0, 1).narrow(0, 0, length);
}

// With one query for each sequence the library regroups the heads, and leaves q and `out` in another shape.
static bool regroups(const flash_call &c, int64_t q_len) {
    return q_len == 1 && c.q.size(-2) > c.k.size(-2) && c.left < 0 && c.right <= 0 && !c.alibi_slopes.defined();
}

std::vector<at::Tensor> flash_varlen(flash_call c, flash_results results) {
    const int64_t batch = c.cu_seqlens_q.numel() - 1;
    begin(c.block_table.defined() ? "mha_varlen_fwd/paged" : "mha_varlen_fwd", c, batch, c.max_seqlen_k);
    TORCH_CHECK(c.q.dim() == 3 && c.k.dim() == (c.block_table.defined() ? 4 : 3), "dimensions");
    const std::vector<int> q_at = read_indices(c.cu_seqlens_q, {batch + 1}, c),
                           k_at = read_indices(c.cu_seqlens_k, {batch + 1}, c);
    const bool regrouped = results != PADDED_LSE && regroups(c, c.max_seqlen_q);
    TORCH_CHECK(!regrouped || c.q.size(0) == batch, "regrouping needs one query in every sequence");
    const at::Tensor out = c.out.defined() && !regrouped ? c.out : c.q.new_empty(c.q.sizes());
    const at::Tensor lse = c.q.new_full({c.q.size(1), c.q.size(0)}, NAN, at::kFloat);
    const at::Tensor padded = c.q.new_full({batch, c.q.size(1), c.max_seqlen_q}, NAN, at::kFloat);
    for (int64_t b = 0; b < batch; b++) {
        const int64_t q_len = q_at[b + 1] - q_at[b], k_len = k_at[b + 1] - k_at[b];
        TORCH_CHECK(q_len <= c.max_seqlen_q && k_len <= c.max_seqlen_k,
                    "a sequence is longer than its stated maximum");
        const auto keys = [&](const at::Tensor &x) {
            return c.block_table.defined() ? paged(c, x, b, k_len) : x.narrow(0, k_at[b], k_len);
        };
        const auto [rows, sums] = attend(c, b, c.q.narrow(0, q_at[b], q_len), keys(c.k), keys(c.v));
        out.narrow(0, q_at[b], q_len).copy_(rows);
        (results == PADDED_LSE ? padded[b].narrow(1, 0, q_len) : lse.narrow(1, q_at[b], q_len)).copy_(sums);
    }
    const at::Tensor p = c.q.new_empty({0}), state = c.q.new_empty({2}, at::kLong);
    if (regrouped)
        c.q = c.q.flatten();
    if (results == FOUR)
        return {out, lse, p, state};
    return {out, c.q, c.k, c.v, out, results == EIGHT ? lse : padded, p, state};
}

std::vector<at::Tensor> flash_kvcache(flash_call c) {
    const int64_t batch = c.q.size(0);
    const bool has_pages = c.block_table.defined();
    begin("mha_fwd_kvcache", c, batch, c.k.size(1) * (has_pages ? c.block_table.size(1) : 1));
    TORCH_CHECK(c.q.dim() == 4 && c.k.dim() == 4, "dimensions");
    TORCH_CHECK(!c.out.defined() || !regroups(c, c.q.size(1)), "out must have the regrouped shape");
    const std::vector<int> lengths = read_indices(c.seqlens_k, {batch}, c);
    const std::vector<int> rows =
        c.cache_batch_idx.defined() ? read_indices(c.cache_batch_idx, {batch}, c) : std::vector<int>();
    std::vector<at::Tensor> outs, lses;
    for (int64_t b = 0; b < batch; b++) {
        const auto keys = [&](const at::Tensor &x) {
            return has_pages ? paged(c, x, b, lengths[b])
                             : x[rows.empty() ? b : rows[b]].narrow(0, 0, lengths[b]);
        };
        const auto [out, lse] = attend(c, b, c.q[b], keys(c.k), keys(c.v));
        outs.push_back(out.unsqueeze(0));
        lses.push_back(lse.unsqueeze(0));
    }
    if (regroups(c, c.q.size(1)))
        c.q = c.q.flatten();
    return {at::cat(outs), at::cat(lses)};
}
