#include "base/error.h"

#include "plan/element.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[768];

const char *rapt_last_error(void) {
    return message;
}

const char *rapt_dtype_name(int64_t dtype) {
    static const char *const names[] = {"absent", "float16", "bfloat16",         "float32",
                                        "int32",  "int64",   "float8_e4m3fn",    "bool",
                                        "int8",   "uint8",   "float4_e2m1fn_x2", "float8_e8m0fnu"};
    return dtype >= 0 && dtype < (int64_t)(sizeof names / sizeof *names) ? names[dtype] : "of an unknown type";
}

const char *rapt_feature_name(uint64_t feature) {
#define OPERATOR_NAME(name, FEATURE)                                                                           \
    if (feature == RAPT_FEATURE_##FEATURE)                                                                     \
        return #name;
    RAPT_OPERATORS(OPERATOR_NAME)
    /* In the order of their bits. */
    static const char *const options[] = {"graph",
                                          "paged",
                                          "varlen",
                                          "append",
                                          "rotary",
                                          "cache_batch_idx",
                                          "cache_leftpad",
                                          "causal",
                                          "window",
                                          "softcap",
                                          "alibi",
                                          "lse",
                                          "value_size",
                                          "sinks",
                                          "fp8_cache",
                                          "attention_chunk",
                                          "tree_mask",
                                          "batch_invariant",
                                          "shared_prefix",
                                          "fp8_queries",
                                          "qv",
                                          "token_scales",
                                          NULL,
                                          "checkpoints",
                                          "transposed_state",
                                          NULL,
                                          "key_indices",
                                          NULL,
                                          "tree_positions",
                                          "bias",
                                          "int8_cache",
                                          "int4_cache",
                                          "fp4_cache",
                                          "byte_scales",
                                          "copy_scales",
                                          NULL,
                                          "qk_norm",
                                          "rotary_positions",
                                          "out_gate",
                                          NULL,
                                          NULL,
                                          "gated_norm",
                                          "recent",
                                          NULL,
                                          NULL,
                                          "key_ratio",
                                          "prior",
                                          "rope_cache",
                                          "select_blocks",
                                          "select_by_head",
                                          "select_formats",
                                          "window_cache"};
    for (size_t i = 0; i < sizeof options / sizeof *options; i++)
        if (feature == (uint64_t)RAPT_FEATURE_GRAPH << i)
            return options[i];
    return NULL;
}

rapt_status rapt_vfail(rapt_status status, const char *format, va_list args) {
    vsnprintf(message, sizeof message, format, args);
    return status;
}

rapt_status rapt_fail(rapt_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    rapt_vfail(status, format, args);
    va_end(args);
    return status;
}

rapt_status rapt_fail_reason(rapt_status status, const rapt_reason *why) {
    if (!status)
        return RAPT_OK;
    return rapt_fail((unsigned)status <= RAPT_ERROR_RUNTIME ? status : RAPT_ERROR_RUNTIME, "%.*s",
                     (int)sizeof why->text,
                     *why->text ? why->text : "the provider failed, and gives no reason");
}

void rapt_fail_more(const char *format, ...) {
    const size_t used = strlen(message);
    va_list args;
    va_start(args, format);
    vsnprintf(message + used, sizeof message - used, format, args);
    va_end(args);
}

static rapt_status fail_layer_fault(const rapt_fault *f) {
    switch (f->kind) {
    case RAPT_FAULT_RATE:
        return rapt_fail(RAPT_ERROR_VALUE, "A: head %d has %g, expected 0 or less", f->sequence,
                         rapt_from_bits((uint32_t)f->value));
    case RAPT_FAULT_RECORD:
        return rapt_fail(RAPT_ERROR_VALUE,
                         "recent: request %d has slot %" PRId64
                         ", expected one of zeros or one that Rapt wrote with these sizes, types and drafts",
                         f->sequence, f->value);
    case RAPT_FAULT_KEPT:
        return rapt_fail(RAPT_ERROR_VALUE,
                         "kept: request %d has %" PRId64
                         ", expected the bits of the first of its slot's %" PRId64
                         " provisional tokens, or in a tree of one path from a root",
                         f->sequence, f->value, f->high);
    case RAPT_FAULT_TREE:
        return rapt_fail(RAPT_ERROR_VALUE,
                         "tree_mask: request %d has %" PRId64 " for token %" PRId64
                         ", expected its own bit with the mask of an earlier token, or alone",
                         f->sequence, f->value, f->low);
    case RAPT_FAULT_LONG_TREE:
        return rapt_fail(RAPT_ERROR_VALUE,
                         "tree_mask: request %d has %" PRId64 " for token %" PRId64
                         ", expected -1, since it has more than drafts + 1 = %" PRId64 " tokens",
                         f->sequence, f->value, f->low, f->high);
    default:
        return rapt_fail(RAPT_ERROR_VALUE,
                         "slots: entries %d and %" PRId64 " both have slot %" PRId64
                         ", expected each slot once",
                         f->sequence, f->low, f->value);
    }
}

rapt_status rapt_fail_fault(const rapt_fault *fault) {
    static const struct {
        const char *argument, *owner, *what;
    } words[RAPT_FAULT_KINDS] = {
        [RAPT_FAULT_QUERY_OFFSETS] = {"cu_seqlens_q", "sequence", "has offset"},
        [RAPT_FAULT_QUERY_LENGTH] = {"max_seqlen_q", "sequence", "has query length"},
        [RAPT_FAULT_BIAS_WIDTH] = {"bias", "sequence", "has length"},
        [RAPT_FAULT_KEY_OFFSETS] = {"cu_seqlens_k", "sequence", "has offset"},
        [RAPT_FAULT_APPEND_OFFSETS] = {"cu_seqlens_k_new", "sequence", "has offset"},
        [RAPT_FAULT_CACHE_LENGTH] = {"cache_seqlens", "sequence", "has length"},
        [RAPT_FAULT_USED_LENGTH] = {"seqused_k", "sequence", "has length"},
        [RAPT_FAULT_OFFSET_LENGTH] = {"cu_seqlens_k", "sequence", "has length"},
        [RAPT_FAULT_APPEND] = {"cache_seqlens", "sequence", "appends past the cache's capacity, to length"},
        [RAPT_FAULT_ROW] = {"cache_batch_idx", "sequence", "has row"},
        [RAPT_FAULT_LEFTPAD] = {"cache_leftpad", "sequence", "has padding"},
        [RAPT_FAULT_ROTARY] = {"rotary_cos", "sequence", "needs position"},
        [RAPT_FAULT_ROTARY_ROW] = {"rotary_positions", "sequence", "has position"},
        [RAPT_FAULT_ROTARY_COUNT] = {"cu_seqlens_k_new", "sequence",
                                     "appends, with rotary_positions, a count of"},
        [RAPT_FAULT_PAGE] = {"block_table", "sequence", "has page id"},
        [RAPT_FAULT_KEY_INDEX] = {"key_indices", "sequence", "has entry"},
        [RAPT_FAULT_SLOT] = {"slots", "token", "has slot"},
        [RAPT_FAULT_COPY_SOURCE] = {"sources", "pair", "has slot"},
        [RAPT_FAULT_COPY_DESTINATION] = {"destinations", "pair", "has slot"},
        [RAPT_FAULT_TOKEN_OFFSETS] = {"cu_seqlens", "request", "has offset"},
        [RAPT_FAULT_SOURCE] = {"initial_state_indices", "request", "has slot"},
        [RAPT_FAULT_DESTINATION] = {"final_state_indices", "request", "has slot"},
        [RAPT_FAULT_CHECKPOINT] = {"checkpoint_indices", "request", "has slot"},
        [RAPT_FAULT_SETTLED_SLOT] = {"slots", "entry", "has slot"},
        [RAPT_FAULT_GROUP_SLOT] = {"state_indices", "sequence", "has slot"},
        [RAPT_FAULT_GROUP_COUNT] = {"k_cache", "sequence", "needs a capacity of"},
    };
    if (fault->kind == RAPT_FAULT_SHARED_GROUP_SLOT)
        return rapt_fail(RAPT_ERROR_VALUE,
                         "state_indices: sequences %d and %" PRId64 " both have slot %" PRId64
                         ", expected one each",
                         fault->sequence, fault->low, fault->value);
    if (fault->kind > RAPT_FAULT_SLOPE && !words[fault->kind].argument)
        return fail_layer_fault(fault);
    if (fault->kind == RAPT_FAULT_SHARED_SLOT || fault->kind == RAPT_FAULT_SHARED_CHECKPOINT)
        return rapt_fail(RAPT_ERROR_VALUE,
                         "%s: request %d has slot %" PRId64 ", which request %" PRId64
                         " also names, expected a slot of its own",
                         fault->kind == RAPT_FAULT_SHARED_SLOT ? "final_state_indices" : "checkpoint_indices",
                         fault->sequence, fault->value, fault->low);
    if (fault->kind == RAPT_FAULT_SLOPE)
        return rapt_fail(RAPT_ERROR_VALUE, "slope: head %d has %g, expected 0 or more", fault->sequence,
                         rapt_from_bits((uint32_t)fault->value));
    return rapt_fail(RAPT_ERROR_VALUE, "%s: %s %d %s %" PRId64 ", expected %" PRId64 " to %" PRId64,
                     words[fault->kind].argument, words[fault->kind].owner, fault->sequence,
                     words[fault->kind].what, fault->value, fault->low, fault->high);
}
