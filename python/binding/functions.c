/* The functions that rapt/_native.py loads. An operator takes the thread's lane, the provider, and then its own
 * arguments. It returns None, or the message of an earlier call's fault. Or it runs nothing, and returns True
 * if the lane needs a workspace, or False if the call needs a guide. */
#include "arguments.h"
#include "aten.h"

#include <string.h>
#include <tvm/ffi/extra/c_env_api.h>

/* Where a thread's calls run. Python owns it, and mirrors this layout. */
typedef struct lane {
    int64_t device;
    void *stream;
    uint64_t capture;
    void *workspace; /* for that device, stream and capture */
    int64_t workspace_bytes;
    int64_t querying; /* calls fill in `plan` and run nothing */
    rapt_plan plan;
    int64_t sm_margin;
    const guide *guide;
} lane;

typedef struct call {
    reader r;
    lane *lane;
    rapt_exec exec;
    TVMFFIAny *result;
} call;

#define FUNCTION(name)                                                                                         \
    static int name(call *c);                                                                                  \
    TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void *self, const TVMFFIAny *args, int32_t count,                  \
                                            TVMFFIAny *result) {                                               \
        (void)self;                                                                                            \
        call c = {                                                                                             \
            .r = {.next = args, .end = args + count}, .exec = {.size = sizeof c.exec}, .result = result};      \
        return name(&c);                                                                                       \
    }                                                                                                          \
    static int name(call *c)

static int return_string(call *c, const char *text) {
    const TVMFFIByteArray bytes = {text, strlen(text)};
    return TVMFFIStringFromByteArray(&bytes, c->result);
}

static reader *begin_operator(call *c) {
    c->lane = (lane *)(intptr_t)read_integer(&c->r, "lane"); // a ctypes address
    c->exec.provider = read_provider(&c->r);
    c->exec.sm_margin = c->lane->sm_margin;
    c->r.other_device_type = c->lane->guide ? c->lane->guide->device_type : RAPT_OTHER_DEVICE;
    return &c->r;
}

static bool answer(call *c, bool value) {
    *c->result = (TVMFFIAny){.type_index = kTVMFFIBool, .v_int64 = value};
    return false;
}

/* Completes the call's rapt_exec. Returns false if the call ends here, with `*code` to return. */
static bool prepare(call *c, rapt_device device, bool needs_workspace, int *code) {
    lane *l = c->lane;
    *code = c->r.failed ? -1 : 0;
    if (c->r.failed)
        return false;
    if (l->querying) {
        l->plan.size = sizeof l->plan;
        c->exec.query = &l->plan;
    }
    if (l->guide)
        c->exec.stream = l->guide->stream;
    else if (device.type == RAPT_OTHER_DEVICE)
        return answer(c, false);
    follow_guide(l->guide);
    if (l->querying || device.type != RAPT_CUDA)
        return true;
    c->exec.stream = TVMFFIEnvGetStream(kDLCUDA, (int32_t)device.index);
    /* Without NVIDIA's driver there is no workspace; the provider then says so, or does not need one. */
    uint64_t capture = 0;
    if (needs_workspace && !l->guide && rapt_capture_id(device, c->exec.stream, &capture) == RAPT_OK) {
        if (!l->workspace || l->device != device.index || l->stream != c->exec.stream ||
            l->capture != capture) {
            *l = (lane){.device = device.index,
                        .stream = c->exec.stream,
                        .capture = capture,
                        .sm_margin = l->sm_margin};
            *code = raise_status(rapt_workspace_size(device, &l->workspace_bytes));
            return answer(c, true);
        }
        c->exec.workspace = l->workspace;
        c->exec.workspace_bytes = l->workspace_bytes;
        c->exec.workspace_ready = 1;
    }
    if (rapt_peek(device) != RAPT_OK)
        *code = return_string(c, rapt_last_error());
    return !*code;
}

static int finish(call *c, rapt_status status) {
    if (status && c->result->type_index >= kTVMFFIStaticObjectBegin)
        TVMFFIObjectDecRef(c->result->v_obj);
    if (drop_guide())
        return answer(c, false);
    return raise_status(status);
}

static rapt_softmax read_softmax(reader *r) {
    rapt_softmax s = {.size = sizeof s, .has_scale = !next_is_none(r), .has_window = 1};
    s.scale = read_float(r, "softmax_scale");
    s.causal = read_integer(r, "causal");
    s.window_left = read_integer(r, "window_size[0]");
    s.window_right = read_integer(r, "window_size[1]");
    s.softcap = read_float(r, "softcap");
    s.alibi_slopes = read_tensor(r, "alibi_slopes");
    if (r->next == r->end) /* the usual call leaves out the serving keywords */
        return s;
    s.sinks = read_tensor(r, "sinks");
    s.k_descale = read_tensor(r, "k_descale");
    s.v_descale = read_tensor(r, "v_descale");
    s.attention_chunk = read_integer(r, "attention_chunk");
    s.tree_mask = read_tensor(r, "tree_mask");
    s.batch_invariant = read_integer(r, "batch_invariant");
    return s;
}

FUNCTION(kvcache) {
    reader *r = begin_operator(c);
    rapt_kvcache_args a = {.size = sizeof a};
    a.q = read_tensor(r, "q");
    a.k_cache = read_tensor(r, "k_cache");
    a.v_cache = read_tensor(r, "v_cache");
    a.out = read_tensor(r, "out");
    a.softmax_lse = read_tensor(r, "softmax_lse");
    a.k = read_tensor(r, "k");
    a.v = read_tensor(r, "v");
    a.rotary_cos = read_tensor(r, "rotary_cos");
    a.rotary_sin = read_tensor(r, "rotary_sin");
    a.rotary_interleaved = read_integer(r, "rotary_interleaved");
    a.has_cache_seqlen = next_is_integer(r);
    if (a.has_cache_seqlen)
        a.cache_seqlen = read_integer(r, "cache_seqlens");
    else
        a.cache_seqlens = read_tensor(r, "cache_seqlens");
    a.cache_batch_idx = read_tensor(r, "cache_batch_idx");
    a.cache_leftpad = read_tensor(r, "cache_leftpad");
    a.block_table = read_tensor(r, "block_table");
    a.cu_seqlens_q = read_tensor(r, "cu_seqlens_q");
    a.cu_seqlens_k_new = read_tensor(r, "cu_seqlens_k_new");
    a.max_seqlen_q = next_is_none(r) ? RAPT_MAX_SIZE : 0;
    a.max_seqlen_q += read_integer(r, "max_seqlen_q");
    const rapt_softmax softmax = read_softmax(r);
    int code;
    return prepare(c, a.q.device, true, &code) ? finish(c, rapt_kvcache(&a, &softmax, &c->exec)) : code;
}

FUNCTION(varlen) {
    reader *r = begin_operator(c);
    rapt_varlen_args a = {.size = sizeof a};
    a.q = read_tensor(r, "q");
    a.k = read_tensor(r, "k");
    a.v = read_tensor(r, "v");
    a.out = read_tensor(r, "out");
    a.softmax_lse = read_tensor(r, "softmax_lse");
    a.cu_seqlens_q = read_tensor(r, "cu_seqlens_q");
    a.cu_seqlens_k = read_tensor(r, "cu_seqlens_k");
    a.max_seqlen_q = read_integer(r, "max_seqlen_q");
    a.seqused_k = read_tensor(r, "seqused_k");
    a.block_table = read_tensor(r, "block_table");
    const rapt_softmax softmax = read_softmax(r);
    int code;
    return prepare(c, a.q.device, true, &code) ? finish(c, rapt_varlen(&a, &softmax, &c->exec)) : code;
}

FUNCTION(dense) {
    reader *r = begin_operator(c);
    rapt_dense_args a = {.size = sizeof a};
    a.q = read_tensor(r, "q");
    a.k = read_tensor(r, "k");
    a.v = read_tensor(r, "v");
    a.out = read_tensor(r, "out");
    a.softmax_lse = read_tensor(r, "softmax_lse");
    const rapt_softmax softmax = read_softmax(r);
    int code;
    return prepare(c, a.q.device, true, &code) ? finish(c, rapt_dense(&a, &softmax, &c->exec)) : code;
}

FUNCTION(merge) {
    reader *r = begin_operator(c);
    rapt_merge_args a = {.size = sizeof a};
    a.out_a = read_tensor(r, "out_a");
    a.lse_a = read_tensor(r, "lse_a");
    a.out_b = read_tensor(r, "out_b");
    a.lse_b = read_tensor(r, "lse_b");
    a.out = read_tensor(r, "out");
    a.lse = read_tensor(r, "lse");
    int code;
    return prepare(c, a.out_a.device, false, &code) ? finish(c, rapt_merge(&a, &c->exec)) : code;
}

FUNCTION(write_cache) {
    reader *r = begin_operator(c);
    rapt_write_cache_args a = {.size = sizeof a};
    a.k_cache = read_tensor(r, "k_cache");
    a.v_cache = read_tensor(r, "v_cache");
    a.k = read_tensor(r, "k");
    a.v = read_tensor(r, "v");
    a.slots = read_tensor(r, "slots");
    a.k_descale = read_tensor(r, "k_descale");
    a.v_descale = read_tensor(r, "v_descale");
    int code;
    return prepare(c, a.k_cache.device, false, &code) ? finish(c, rapt_write_cache(&a, &c->exec)) : code;
}

FUNCTION(lightning) {
    reader *r = begin_operator(c);
    rapt_lightning_args a = {.size = sizeof a, .has_scale = 1};
    a.q = read_tensor(r, "q");
    a.k = read_tensor(r, "k");
    a.v = read_tensor(r, "v");
    a.out = read_tensor(r, "out");
    a.slope = read_tensor(r, "slope");
    a.state = read_tensor(r, "state");
    a.initial_state_indices = read_tensor(r, "initial_state_indices");
    a.final_state_indices = read_tensor(r, "final_state_indices");
    a.cu_seqlens = read_tensor(r, "cu_seqlens");
    a.scale = read_float(r, "scale");
    int code;
    return prepare(c, a.q.device, true, &code) ? finish(c, rapt_lightning(&a, &c->exec)) : code;
}

/* Clears a buffer for use as the lane's workspace, and returns its address. */
FUNCTION(init_workspace) {
    const rapt_tensor buffer = read_tensor(begin_operator(c), "workspace");
    if (c->r.failed)
        return -1;
    c->exec.stream = c->lane->stream;
    c->exec.workspace = buffer.data;
    c->exec.workspace_bytes = buffer.shape[0] * (int64_t)sizeof(float);
    *c->result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (intptr_t)buffer.data};
    return raise_status(rapt_workspace_init(buffer.device, &c->exec));
}

FUNCTION(check) {
    const rapt_device device = {RAPT_CUDA, read_integer(&c->r, "device")};
    const bool wait = read_integer(&c->r, "wait") != 0;
    return c->r.failed ? -1 : raise_status(rapt_check(device, wait));
}

FUNCTION(add_aten) {
    return raise_status(add_aten_provider(read_integer(&c->r, "has_torch") != 0));
}

FUNCTION(version) {
    return return_string(c, rapt_version());
}
