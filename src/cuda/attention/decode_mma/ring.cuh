// The ring of stages through which a split's tiles pass.
#pragma once

#include "cuda/attention/decode/scheduler.cuh"
#include "cuda/attention/decode_mma/products.cuh"

template <typename F>
struct split_ring : split_products<F> {
    using base = split_products<F>;
    using base::d, base::e, base::j, base::warp, base::KEYS, base::step_keys, base::steps_ahead,
        base::loads_late;

    slots_ahead &slots;

    // The ordered form also runs behind the append kernel.
    METHOD bool appends() const { return !F::IS_ORDERED || d.new_rows_at; }

    // Fills the ring. Loads return in order, so a step's page ids are asked for before the copies of the step
    // before it.
    METHOD void start(bool has_guess, bool waits) const {
        cache_slot(&steps)[MAX_STAGES] = slots.steps;
        if (!F::IS_CROWDED && has_guess && d.schedule.splits && !e.keys.begin &&
            !(F::TAKES_PROMPTS && e.work.first_tile) && !e.s.k_start && e.s.row == e.s.index &&
            !d.a.p.tree.width && (!F::IS_ORDERED || j.first_key == static_block_of(d).split * F::SPLIT_KEYS)) {
#pragma unroll
            for (int step = 0; step < MAX_STAGES; step++)
                if (j.first_key + key_distance<F>(d, offset_of_lane<F>(step)) >= e.keys.end)
                    steps[step].offset = -1;
        } else {
#pragma unroll
            for (int step = 0; step < MAX_STAGES; step++)
                steps[step] = this->find(step);
        }
        if (waits) {
#pragma unroll 1
            for (int step = 0; step < 2; step++)
                prefetch_keys<F>(d.a, step ? steps[1] : steps[0], j.kv_head);
            pdl_wait_and_launch_dependents();
        }
        slots.bad.offset = -1;
#pragma unroll 1
        for (int step = 0; step < steps_ahead(); step++) {
            if (step == 0)
                this->load_queries();
            if constexpr (F::APPENDS) {
                if (step == 0 && appends())
                    this->added().load(warp);
            }
            if (step == 0 && (F::APPENDS || F::IS_QUANTISED))
                cp_async_commit();
            this->load(step, step, this->checked(steps[0], slots.bad));
            cp_async_commit();
            steps[0] = steps[1], steps[1] = steps[2];
        }
        if ((int)threadIdx.x < ((j.rows + 15) & ~15))
            this->describe_row((int)threadIdx.x);
    }

    // While the first keys are on their way.
    METHOD void change_rows_once_loaded() const {
        if (F::IS_QUANTISED || (F::APPENDS && appends()))
            steps_ahead() == 1 ? cp_async_wait<1>() : cp_async_wait<2>();
        if constexpr (F::APPENDS) {
            if (appends())
                this->change_rows();
        }
        if constexpr (F::IS_QUANTISED)
            this->prepare_queries();
    }

    // Starts the copies that go ahead of a step.
    METHOD void refill(int step, int stage) const {
        const cache_slot slot = this->checked(slots.steps[0], slots.bad);
        slots.steps[0] = this->find(step + steps_ahead() + 1);
        this->load(step + steps_ahead(), stage, slot);
        cp_async_commit();
    }

    // take(step, stage) is called once all of the step's tiles are there.
    template <typename Take>
    METHOD void for_each_step(Take take) const {
#pragma unroll 1
        for (int step = 0, stage = 0, refilled = steps_ahead(); step * step_keys() < j.keys; step++) {
#pragma unroll 1
            for (int phase = 0; phase < 2; phase++) {
                if (phase == loads_late()) {
                    this->stages() == MAX_STAGES ? cp_async_wait<MAX_STAGES - 2>() : cp_async_wait<0>();
                    __syncthreads(); // all wait for this step's copies and the last step's readers
                } else {
                    refill(step, refilled);
                }
            }
            if constexpr (F::APPENDS) {
                if (this->needed && appends() &&
                    __any_sync(FULL_WARP,
                               (step + 1) * step_keys() > j.keys - 2 * KEYS && this->added().tokens()))
                    this->put_new_keys(step * step_keys(), stage);
            }
            take(step, stage);
            stage = stage + 1 == this->stages() ? 0 : stage + 1;
            refilled = refilled + 1 == this->stages() ? 0 : refilled + 1;
        }
    }
};
