// What every plug-in here shares. A vendor defines the four functions below, which report failure by throwing;
// plugin.cpp joins them with the declaration that `rapt plugin` writes from the vendor's vendor.toml.
#pragma once

#include <rapt/provider.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace vendor {

void open();
void supports(const rapt_needs &needs, rapt_plan &plan);
void fetch(void *stream, const rapt_tensor &from, void *to);
void run(const rapt_job &job);

} // namespace vendor

// A legal call that the provider cannot run. Any other exception is a failure.
struct refusal : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline int64_t element_bytes(int64_t dtype) {
    return dtype == RAPT_INT64                               ? 8
           : dtype == RAPT_FLOAT8_E4M3                       ? 1
           : dtype == RAPT_FLOAT16 || dtype == RAPT_BFLOAT16 ? 2
                                                             : 4;
}

// Some neighbouring spans of a job.
struct span_range {
    const rapt_job &job;
    int64_t first, count;

    explicit span_range(const rapt_job &all) : job(all), first(0), count(all.span_count) {}
    span_range(const rapt_job &all, int64_t only) : job(all), first(only), count(1) {}

    const rapt_span *begin() const { return job.spans + first; }
    const rapt_span *end() const { return begin() + count; }
    const int32_t *pages(const rapt_span &span) const { return job.pages + (&span - job.spans) * job.columns; }

    template <typename Test>
    bool all(Test test) const {
        for (const rapt_span &span : *this)
            if (!test(span))
                return false;
        return true;
    }

    bool is_uniform() const {
        return all([this](const rapt_span &span) { return span.q_len == begin()->q_len; });
    }

    // A vendor's kernel reads a row of the cache from its start, and lets NaN through from the keys that it
    // hides.
    bool starts_at_zero() const {
        return all([](const rapt_span &span) { return span.k_start == 0; });
    }

    // A span holds only visible keys, so single queries need no mask; some kernels would ignore it.
    bool needs_mask() const {
        return (job.window_left >= 0 || job.window_right >= 0) &&
               !all([](const rapt_span &span) { return span.q_len == 1; });
    }

    // 0, and then the running sum of a length.
    std::vector<int64_t> offsets(int64_t rapt_span::*length) const {
        std::vector<int64_t> sums = {0};
        for (const rapt_span &span : *this)
            sums.push_back(sums.back() + span.*length);
        return sums;
    }

    std::vector<int64_t> each(int64_t rapt_span::*field) const {
        std::vector<int64_t> values;
        for (const rapt_span &span : *this)
            values.push_back(span.*field);
        return values;
    }

    // Calls visit(page, offset, count) for the span's keys in order.
    template <typename Visit>
    void for_each_run(const rapt_span &span, Visit visit) const {
        const int64_t page_size = job.k.shape[1], end = span.k_start + span.k_len;
        for (int64_t position = span.k_start, length = 0; position < end; position += length) {
            length = std::min(end - position, page_size - position % page_size);
            visit(pages(span)[position / page_size], position % page_size, length);
        }
    }
};
