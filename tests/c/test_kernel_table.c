/* The manual's tables of which kernel takes which feature are the kernels' declarations. With the page's path
 * this checks that it has them, and without it prints them. */
#include "check.h"
#include "plan/features.h"
#include "plan/route/kernels.h"

#include <string.h>

static const struct {
    rapt_features bit;
    const char *name;
} traits[] = {
    {RAPT_TRAIT_FLOAT32, "fp32"},
    {RAPT_TRAIT_UNALIGNED, "rows that are not whole, aligned vectors of 16 bytes"},
    {RAPT_TRAIT_WIDE, "sizes past those of the tensor-core kernels"},
    {RAPT_TRAIT_LATENT, "a latent cache"},
    {RAPT_TRAIT_NO_TMA, "strides of 2^40 bytes or more"},
    {RAPT_TRAIT_UNEVEN_ROPE, "rotary with values smaller than the keys"},
    {RAPT_TRAIT_TINY_SCALE, "a scale below 1e-30"},
    {RAPT_TRAIT_KEY_OFFSETS, "`cu_seqlens_k`"},
    {RAPT_TRAIT_MANY_TOKENS, "requests of many tokens"},
    {RAPT_TRAIT_UNALIGNED_POOL, "a pool whose rows are not aligned vectors of 4"},
    {RAPT_TRAIT_ODD_SCALES, "groups of scales of any size"},
    {RAPT_TRAIT_FINE_SCALES, "chosen keys with groups of scales under 128"},
    {RAPT_TRAIT_PLACED_TREE, "trees under a window, chunks or ALiBi"},
    {RAPT_TRAIT_MIXED_TYPES, "K and V of two types"},
    {RAPT_TRAIT_UNUSUAL_CACHE, "small caches of unusual formats or sizes"},
    {RAPT_TRAIT_SAME_BITS, "`batch_invariant`"},
    {RAPT_TRAIT_ODD_BLOCKS, "blocks of any size"},
};

static char page[1 << 16], tables[1 << 15];
#define PRINT(...) snprintf(tables + strlen(tables), sizeof tables - strlen(tables), __VA_ARGS__)

/* With k for each of that operator's own. */
#define FOR_EACH_KERNEL(op)                                                                                    \
    for (const rapt_kernel_spec *k = rapt_kernel_table; k->name; k++)                                          \
        if (operator_of(k) == (op))

static uint64_t operator_of(const rapt_kernel_spec *k) {
    return k->features & RAPT_FEATURE_GATED_DELTA_RULE ? RAPT_FEATURE_GATED_DELTA_RULE
                                                       : (uint64_t)k->features & RAPT_OPERATOR_FEATURES;
}

static void print_feature(rapt_features bit) {
    for (size_t i = 0; i < sizeof traits / sizeof traits[0]; i++)
        if (traits[i].bit == bit) {
            PRINT("%s", traits[i].name);
            return;
        }
    CHECK(bit < RAPT_TRAIT(0));
    PRINT("`%s`", rapt_feature_name((uint64_t)bit));
}

static void print_table(const char *title, uint64_t op) {
    rapt_features any = 0, all = ~any;
    PRINT("\n## %s\n\n| |", title);
    FOR_EACH_KERNEL(op) PRINT(" %s |", k->name), any |= k->features, all &= k->features;
    PRINT("\n|---|");
    FOR_EACH_KERNEL(op) PRINT("---|");
    PRINT("\n| GPUs |");
    FOR_EACH_KERNEL(op) PRINT(" %s |", k->needs_wgmma ? "Hopper" : "all");
    PRINT("\n| head sizes up to |");
    FOR_EACH_KERNEL(op) {
        const int32_t *dim = k->dims;
        while (dim[1])
            dim++;
        PRINT(" %d |", *dim);
    }
    for (rapt_features bit = 1; bit; bit <<= 1) {
        if (!(any & ~all & bit))
            continue;
        PRINT("\n| "), print_feature(bit), PRINT(" |");
        FOR_EACH_KERNEL(op) PRINT("%s |", k->features & bit ? " yes" : "");
    }
    PRINT("\n\nAll of them take");
    for (rapt_features bit = 1; bit; bit <<= 1)
        if (all & bit)
            PRINT(" "), print_feature(bit), PRINT("%s", all / bit > 1 ? "," : ".\n");
}

int main(int count, char **arguments) {
    print_table("Softmax attention", RAPT_FEATURE_SOFTMAX);
    print_table("Choosing keys", RAPT_FEATURE_SELECT_KEYS);
    print_table("The delta rule", RAPT_FEATURE_GATED_DELTA_RULE);
    print_table("Lightning attention", RAPT_FEATURE_LIGHTNING);
    if (count < 2)
        return fputs(tables, stdout) < 0;
    FILE *file = fopen(arguments[1], "r");
    CHECK(file && fread(page, 1, sizeof page - 1, file) && !fclose(file));
    CHECK(strstr(page, tables));
    return 0;
}
