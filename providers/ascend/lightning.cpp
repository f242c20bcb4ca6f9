// Lightning attention from float32 matrix products, a chunk of one request at a time:
//     out = ((q k^T) * within) v + (q * from_start) S;    S = S * over_chunk + (k * to_end)^T v
#include "ascend/queue.h"

#include <algorithm>
#include <cmath>

constexpr int64_t MAX_CHUNK = 64;

// [H, rows, columns] of part(exp(-slope * distance(row, column))), and 0 where the distance is negative.
template <typename Part, typename Distance>
static view decays(queue &q, const rapt_job &job, int64_t rows, int64_t columns, Part part, Distance distance) {
    const int64_t heads = job.q.shape[2];
    std::vector<float> values(heads * rows * columns);
    for (int64_t i = 0; i < heads * rows * columns; i++) {
        const int64_t tokens = distance(i / columns % rows, i % columns);
        const double slope = job.slopes[i / columns / rows];
        values[i] = tokens < 0 ? 0 : static_cast<float>(part(std::exp(-slope * static_cast<double>(tokens))));
    }
    return q.upload(values.data(), RAPT_FLOAT32, {heads, rows, columns});
}

void recur(queue &q, const rapt_job &job) {
    const view pool = job.state;
    const int64_t heads = pool.shape[1], dim = pool.shape[2], dim_v = pool.shape[3];
    const int64_t chunk = std::clamp<int64_t>(job.q.shape[1], 1, MAX_CHUNK);
    const auto scaled = [&](double decay) { return job.scale * decay; };
    const auto through = [](int64_t i, int64_t) { return i + 1; };
    const view within = decays(q, job, chunk, chunk, scaled, [](int64_t i, int64_t j) { return i - j; });
    const view from_start = decays(q, job, chunk, 1, scaled, through);
    const view to_end = decays(
        q, job, chunk, 1, [](double decay) { return decay; },
        [chunk](int64_t i, int64_t) { return chunk - 1 - i; });
    // A decay near 1 is applied as 1 + rest, since its rounding would add up over the chunks.
    const view whole = decays(q, job, chunk, 1, [](double decay) { return decay > 0.5 ? 1 : decay; }, through);
    const view rest =
        decays(q, job, chunk, 1, [](double decay) { return decay > 0.5 ? decay - 1 : 0; }, through);
    const view minus_one = decays(q, job, 1, 1, [](double) { return -1; }, through);
    const auto buffer = [&] {
        return q.scratch(RAPT_FLOAT32, {heads, std::max(dim, chunk), std::max({dim, dim_v, chunk})});
    };
    const view state = q.scratch(RAPT_FLOAT32, {heads, dim, dim_v});
    // What rounding took from the last change, as in Kahan's sum.
    const view lost = q.scratch(RAPT_FLOAT32, {heads, dim, dim_v});
    const view q_rows = buffer(), k_rows = buffer(), v_rows = buffer(), a = buffer(), b = buffer(),
               c = buffer();

    const auto advance = [&](int64_t outer, int64_t first, int64_t count, bool compensates) {
        const auto tokens = [&](const view &x) { return x[outer].slice(0, first, count).transposed(0, 1); };
        const auto rows = [&](const view &x, int64_t columns) { return x.reshaped({heads, count, columns}); };
        const view queries = rows(q_rows, dim), keys = rows(k_rows, dim), values = rows(v_rows, dim_v);
        q.copy(queries, tokens(job.q));
        q.copy(keys, tokens(job.k));
        q.copy(values, tokens(job.v));

        q.matmul(rows(a, count), queries, keys.transposed(1, 2));
        q.multiply(rows(b, count), rows(a, count), within.slice(1, 0, count).slice(2, 0, count));
        q.matmul(rows(c, dim_v), rows(b, count), values);
        q.multiply(rows(a, dim), queries, from_start.slice(1, 0, count));
        q.matmul(rows(b, dim_v), rows(a, dim), state);
        q.add(rows(a, dim_v), rows(b, dim_v), rows(c, dim_v));
        q.copy(tokens(job.out), rows(a, dim_v));

        const view added = b.reshaped(state.sizes()), kept = c.reshaped(state.sizes()),
                   change = a.reshaped(state.sizes());
        q.multiply(rows(a, dim), keys, to_end.slice(1, chunk - count, count));
        q.matmul(added, rows(a, dim).transposed(1, 2), values);
        q.multiply(kept, state, rest.slice(1, count - 1, 1));
        q.add(change, added, kept);
        if (compensates) {
            q.multiply(kept, lost, whole.slice(1, count - 1, 1));
            q.add(added, change, kept);
        }
        q.multiply(kept, state, whole.slice(1, count - 1, 1));
        q.add(state, compensates ? added : change, kept);
        if (compensates) {
            q.multiply(lost, state, minus_one);
            q.add(change, kept, lost);
            q.add(lost, change, added);
        }
    };

    for (int64_t i = 0; i < job.request_count; i++) {
        const rapt_recurrence &request = job.requests[i];
        if (request.source < 0)
            q.fill(state, false);
        else
            q.copy(state, pool[request.source]);
        const bool compensates = request.length > chunk;
        if (compensates)
            q.fill(lost, false);
        for (int64_t done = 0; done < request.length; done += chunk)
            advance(request.outer, request.start + done, std::min(chunk, request.length - done), compensates);
        if (request.destination >= 0)
            q.copy(pool[request.destination], state);
    }
}
