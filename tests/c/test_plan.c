/* The logic that the GPU kernels share with the CPU, tested where there is no GPU. */
#include "plan/divide.h"
#include "random_batch.h"

static void division(void) {
    const int d = random_int(1, ONE_OF(300, 70000, INT32_MAX)), whole = random_int(0, INT32_MAX / d) * d;
    const int numbers[] = {0, whole, rapt_max(whole - 1, 0), INT32_MAX, INT32_MAX / d * d - 1};
    for (int i = 0; i < 5; i++)
        CHECK(rapt_divide(numbers[i], rapt_divisor_of(d)) == numbers[i] / d);
}

static void masks(const rapt_attention *p) {
    const rapt_sequence s = sequence(p, 0);
    for (int j = -2; s.q_len && j < s.k_len + 2; j++) {
        bool any = false;
        for (int i = 0; i < s.q_len; i++) {
            CHECK(holds(rapt_visible(p, &s, i, i), j) == sees(p, &s, i, j));
            any |= sees(p, &s, i, j);
        }
        CHECK(holds(rapt_visible(p, &s, 0, s.q_len - 1), j) == any);
    }
}

static void trees(void) {
    const int start = random_int(-5, 9), begin = random_int(0, start + 63), end = random_int(begin, start + 64);
    uint64_t bits = UINT64_C(1) << random_int(0, 63);
    bits |= UINT64_C(1) << random_int(0, 63);
    bool any = false;
    for (int key = begin; key < end; key++)
        any |= rapt_tree_shows(start, bits, key);
    CHECK(rapt_tree_shows_any(start, bits, begin, end) == any);
}

int main(void) {
    for (int round = 0; round < 500; round++) {
        const rapt_attention p = random_problem();
        for (int i = 0; i < 100; i++) {
            division();
            trees();
        }
        masks(&p);
    }
    return 0;
}
