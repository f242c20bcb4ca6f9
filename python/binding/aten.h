/* The `aten` provider's side in C. Python does its work, on the tensors that the caller passed. */
#ifndef RAPT_BINDING_ATEN_H
#define RAPT_BINDING_ATEN_H

#include <rapt/provider.h>
#include <stdbool.h>

/* What only Python knows about a call. The usual call does not pay for one: if it turns out to need it, it
 * fails before it writes anything, and Python makes it again. rapt/aten/guide.py mirrors this layout. */
typedef struct guide {
    int64_t device_type;
    void *stream;
    rapt_status (*fetch)(const rapt_tensor *from, void *to);
    rapt_status (*run)(const rapt_job *job);
} guide;

rapt_status add_aten_provider(bool has_torch);

/* Around each of a thread's calls. `g` may be null; dropping it says whether `aten` then missed it. */
void follow_guide(const guide *g);
bool drop_guide(void);

#endif
