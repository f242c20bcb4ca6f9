/* The conversions, on every value and at every midpoint. */
#include "check.h"
#include "plan/format.h"

static float widen(int dtype, int bits) {
    return rapt_decode((uint16_t[2]){(uint16_t)bits}, dtype, 0);
}

static int narrow(int dtype, float x) {
    uint16_t row[2] = {0};
    rapt_encode(row, dtype, 0, x);
    return row[0];
}

static void check_type(int dtype, int fraction_bits, int bias) {
    const int one = 1 << fraction_bits, infinity = 0x8000 - one;
    for (int bits = 0; bits < infinity; bits++) {
        const int exponent = bits >> fraction_bits;
        const double step = ldexp(1, rapt_max(exponent, 1) - bias - fraction_bits);
        const float x = (float)((bits % one + (exponent ? one : 0)) * step), middle = (float)(x + step / 2);
        CHECK(widen(dtype, bits) == x && widen(dtype, bits | 0x8000) == -x);
        CHECK(narrow(dtype, x) == bits && narrow(dtype, -x) == (bits | 0x8000));
        CHECK(narrow(dtype, middle) == bits + bits % 2);
        CHECK(narrow(dtype, nextafterf(middle, 0)) == bits &&
              narrow(dtype, nextafterf(middle, INFINITY)) == bits + 1);
    }
    CHECK(widen(dtype, infinity) == INFINITY && narrow(dtype, INFINITY) == infinity);
    CHECK(isnan(widen(dtype, narrow(dtype, rapt_from_bits(0x7f800001)))));
}

static void check_fp8(void) {
    enum { FP8 = RAPT_FLOAT8_E4M3 };
    for (int bits = 0; bits < 0x7f; bits++) {
        const float step = ldexpf(1, rapt_max(bits >> 3, 1) - 10),
                    x = (float)(bits % 8 + (bits >= 8 ? 8 : 0)) * step;
        CHECK(widen(FP8, bits) == x && widen(FP8, bits | 0x80) == -x);
        CHECK(narrow(FP8, x) == bits && narrow(FP8, -x) == (bits | 0x80));
        CHECK(narrow(FP8, x + step / 2) == bits + bits % 2 && narrow(FP8, nextafterf(x + step / 2, 0)) == bits);
    }
    CHECK(narrow(FP8, INFINITY) == 0x7e && isnan(widen(FP8, narrow(FP8, NAN))));
}

int main(void) {
    check_fp8();
    check_type(RAPT_FLOAT16, 10, 15);
    check_type(RAPT_BFLOAT16, 7, 127);
    return 0;
}
