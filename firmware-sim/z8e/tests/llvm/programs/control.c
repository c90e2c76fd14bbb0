/* Recursion, indirect calls and jumps, variable arguments and frames of variable size. */
#include <stdarg.h>

#include "oracle.h"

NOINLINE uint32_t compute_ackermann(uint32_t m, uint32_t n)
{
    return m == 0 ? n + 1 : compute_ackermann(m - 1, n == 0 ? 1 : compute_ackermann(m, n - 1));
}

NOINLINE uint32_t compute_gcd(uint32_t a, uint32_t b) { return b == 0 ? a : compute_gcd(b, a % b); }

NOINLINE uint32_t count_collatz_steps(uint32_t start, uint32_t offset)
{
    uint32_t count = 0;
    for (uint32_t value = 7 * start + offset + 1; value != 1; count++)
        value = value & 1 ? 3 * value + 1 : value / 2;
    return count;
}

uint32_t (*volatile functions[])(uint32_t, uint32_t) = {compute_ackermann, compute_gcd, count_collatz_steps};

NOINLINE uint32_t hash_arguments(int count, ...)
{
    va_list arguments;
    uint32_t hash = 0;
    va_start(arguments, count);
    while (count-- > 0)
        hash = hash * 33 + va_arg(arguments, uint32_t);
    va_end(arguments);
    return hash;
}

NOINLINE uint32_t count_primes(uint32_t limit)
{
    uint8_t is_composite[limit];
    uint32_t count = 0;
    __builtin_memset(is_composite, 0, limit);
    for (uint32_t factor = 2; factor < limit; factor++) {
        count += !is_composite[factor];
        for (uint32_t multiple = 2 * factor; multiple < limit; multiple += factor)
            is_composite[multiple] = 1;
    }
    return count;
}

NOINLINE uint32_t interpret_digits(const char *program, uint32_t value)
{
    static void *const handlers[] = {&&stop, &&increment, &&shift, &&invert};
#define DISPATCH goto *handlers[*program++ - '0']
    DISPATCH;
increment: value++; DISPATCH;
shift: value <<= 3; DISPATCH;
invert: value = ~value; DISPATCH;
stop: return value;
}

int main(void)
{
    for (uint32_t i = 0; i < 4; i++) {
        for (uint32_t j = 0; j < 5; j++) {
            for (unsigned index = 0; index < COUNT_OF(functions); index++)
                emit(functions[index](i, j));
            emit(hash_arguments(i + j, i, j, 3, 4, 5, i << 20, ~j));
            emit(count_primes(2 + 100 * i + j));
            emit(interpret_digits(&"12311213210"[i], j));
        }
    }
}
