/* Reads a tvm_ffi call's arguments in order. The first failure raises, and the later reads give zeros. */
#ifndef RAPT_BINDING_ARGUMENTS_H
#define RAPT_BINDING_ARGUMENTS_H

#include <rapt/rapt.h>
#include <stdbool.h>
#include <tvm/ffi/c_api.h>

typedef struct reader {
    const TVMFFIAny *next, *end;
    bool failed;
    char provider[64];
    int64_t other_device_type; /* DLPack does not tell the vendors' devices apart */
} reader;

bool next_is_none(const reader *r);

/* None leaves a tensor as it is, and is 0 and the default provider. */
void read_tensor(reader *r, const char *name, rapt_tensor *t);
int64_t read_integer(reader *r, const char *name);
double read_float(reader *r, const char *name);
const char *read_provider(reader *r);

/* Raises the library's last error unless the status is RAPT_OK, and returns what a tvm_ffi function returns. */
int raise_status(rapt_status status);

#endif
