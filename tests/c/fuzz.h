#ifndef RAPT_TESTS_FUZZ_H
#define RAPT_TESTS_FUZZ_H

#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Calls that ran, and were not refused. */
extern long fuzz_accepted;

#endif
