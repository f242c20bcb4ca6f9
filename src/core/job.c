#include "core/job.h"

#include "base/error.h"

#include <inttypes.h>
#include <stdlib.h>

void *rapt_job_array(rapt_job_builder *b, int64_t count, size_t size) {
    void *array = b->status ? NULL : calloc((size_t)count + 1, size);
    if (array)
        b->arrays[b->array_count++] = array;
    else if (!b->status)
        b->status =
            rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate host memory for %" PRId64 " indices", count);
    return array;
}

/* Copies everything from the first element to the last. */
char *rapt_fetch_strided(rapt_job_builder *b, const char *data, int dtype, int ndim, const int64_t *shape,
                         const int64_t *strides) {
    const int width = rapt_dtype_bytes(dtype);
    int64_t first = 0, count = 1;
    for (int i = 0; i < ndim; i++) {
        if (!data || !shape[i])
            return (char *)data;
        first += strides[i] < 0 ? (shape[i] - 1) * strides[i] : 0;
        count += (shape[i] - 1) * llabs(strides[i]) / width;
    }
    const rapt_tensor run =
        rapt_contiguous((char *)data + first, (rapt_dtype)dtype, b->problem.device, 1, &count);
    char *copy = rapt_job_array(b, count, (size_t)width);
    if (!copy)
        return NULL;
    rapt_reason why = {""};
    b->status = rapt_fail_reason(b->plugin->fetch(b->job.stream, &run, copy, &why), &why);
    return copy - first;
}

void rapt_fetch(rapt_job_builder *b, rapt_indices *x, int64_t rows, int64_t columns, rapt_dtype dtype) {
    dtype = dtype ? dtype : x->width == 8 ? RAPT_INT64 : RAPT_INT32;
    x->data = rapt_fetch_strided(b, x->data, dtype, 2, (const int64_t[]){rows, columns},
                                 (const int64_t[]){x->row, x->column});
}

rapt_tensor rapt_job_rows(const rapt_job_builder *b, rapt_view view, int outer, int tokens, int heads,
                          int dim) {
    const int bytes = rapt_dtype_bytes(view.dtype);
    const rapt_tensor rows = {view.data,
                              view.dtype,
                              b->problem.device,
                              dim ? 4 : 3,
                              {outer, tokens, heads, dim},
                              {view.outer / bytes, view.token / bytes, view.head / bytes, dim != 0}};
    return dim || view.data ? rows : (rapt_tensor){0};
}

rapt_tensor rapt_job_matrix(const rapt_job_builder *b, const char *data, int dtype, int rows, int columns,
                            int64_t down, int64_t across) {
    const int bytes = rapt_dtype_bytes(dtype);
    const rapt_tensor matrix = {
        (char *)data, dtype, b->problem.device, 2, {rows, columns}, {down / bytes, across / bytes}};
    return data ? matrix : (rapt_tensor){0};
}

static rapt_tensor job_scales(const rapt_job_builder *b, const rapt_cache *c, const rapt_scales *scales,
                              int dim) {
    if (!scales->width)
        return (rapt_tensor){0};
    rapt_tensor t =
        rapt_job_rows(b, scales->rows, c->pages, c->page_size, c->kv_heads, rapt_ceil_div(dim, scales->width));
    t.strides[3] = scales->step / (int64_t)sizeof(float);
    return t;
}

void rapt_job_cache(rapt_job_builder *b, const rapt_cache *c, int descale_rows) {
    b->job.k_scales = job_scales(b, c, &c->k.scales, c->dim);
    b->job.v_scales = job_scales(b, c, &c->v.scales, c->dim_v);
    b->job.v_scale_width = c->v.scales.width;
    b->job.k = rapt_job_rows(b, c->k.rows, c->pages, c->page_size, c->kv_heads, c->dim);
    b->job.v = rapt_job_rows(b, c->v.rows, c->pages, c->page_size, c->kv_heads, c->dim_v);
    b->job.k_descale = rapt_job_matrix(b, c->k.descale.data, RAPT_FLOAT32, descale_rows, c->kv_heads,
                                       c->k.descale.outer, c->k.descale.head);
    b->job.v_descale = rapt_job_matrix(b, c->v.descale.data, RAPT_FLOAT32, descale_rows, c->kv_heads,
                                       c->v.descale.outer, c->v.descale.head);
}

void rapt_job_new_rows(rapt_job_builder *b, const rapt_cache *c, rapt_view k, rapt_view v, int outer,
                       int tokens) {
    b->job.new_k = rapt_job_rows(b, k, outer, tokens, c->kv_heads, c->dim);
    if (!c->latent)
        b->job.new_v = rapt_job_rows(b, v, outer, tokens, c->kv_heads, c->dim_v);
}
