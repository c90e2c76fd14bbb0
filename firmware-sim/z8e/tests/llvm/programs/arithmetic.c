/* Every operator and comparison on each pair of boundary values. */
#include "oracle.h"

volatile uint32_t values[] = {0, 1, 2, 31, 0x7fff, 0x8000, 0xffff, 0x10000, 0x12345678, 0x7fffffff, 0x80000000,
                              0x80000001, 0xffff0000, 0xfffffffe, 0xffffffff};

#define COMPARE_ALL(a, b) ((a < b) | (a <= b) << 1 | (a == b) << 2 | (a != b) << 3 | (a >= b) << 4 | (a > b) << 5)

NOINLINE void test_words(uint32_t a, uint32_t b)
{
    int32_t signed_a = a, signed_b = b, sum;
    uint32_t results[] = {a + b, a - b, a * b, a & b, a | b, a ^ b, a << b % 32, a >> b % 32, signed_a >> b % 32,
                          a & 0xffff00ff, a & 0x00ffffff, a + 0x30000, a - 0xffff, a ^ 0x80000000, signed_a >> 31,
                          COMPARE_ALL(a, b), COMPARE_ALL(signed_a, signed_b), a < b ? a : b,
                          signed_a < signed_b ? a : b, __builtin_popcount(a), __builtin_bswap32(a),
                          a ? __builtin_clz(a) : 32, a ? __builtin_ctz(a) : 32,
                          __builtin_add_overflow(signed_a, signed_b, &sum),
                          __builtin_sub_overflow(signed_a, signed_b, &sum)};
    for (unsigned index = 0; index < COUNT_OF(results); index++)
        emit(results[index]);
    if (b != 0) {
        emit(a / b);
        emit(a % b);
    }
    if (b != 0 && !(signed_a == INT32_MIN && signed_b == -1)) {
        emit(signed_a / signed_b);
        emit(signed_a % signed_b);
    }
}

NOINLINE void test_double_words(uint64_t a, uint64_t b)
{
    int64_t signed_a = a, signed_b = b;
    uint64_t results[] = {a + b, a - b, -a, a << b % 64, a >> b % 64, signed_a >> 13,
                          COMPARE_ALL(a, b) << 8 | COMPARE_ALL(signed_a, signed_b)};
    for (unsigned index = 0; index < COUNT_OF(results); index++) {
        emit(results[index] >> 32);
        emit(results[index]);
    }
}

int main(void)
{
    for (unsigned i = 0; i < COUNT_OF(values); i++) {
        for (unsigned j = 0; j < COUNT_OF(values); j++) {
            test_words(values[i], values[j]);
            test_double_words(join_words(values[i / 2 * 2], values[j]), join_words(values[j / 2 * 2], values[i]));
        }
    }
}
