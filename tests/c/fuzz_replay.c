/* Runs the fuzz target without libFuzzer, on seeded inputs. Usage: test_fuzz [inputs] */
#include "check.h"
#include "fuzz.h"

enum { INPUTS = 1500, BYTES = 1024 };

int main(int argc, char **argv) {
    const long inputs = argc > 1 ? strtol(argv[1], NULL, 10) : INPUTS;
    for (long i = 0; i < inputs; i++) {
        uint8_t data[BYTES];
        for (int at = 0; at < BYTES; at++)
            data[at] = (uint8_t)random_int(0, 255);
        LLVMFuzzerTestOneInput(data, sizeof data);
    }
    printf("%ld of %ld calls ran\n", fuzz_accepted, inputs);
    CHECK(fuzz_accepted > inputs / 5 && fuzz_accepted < inputs * 4 / 5);
    return 0;
}
