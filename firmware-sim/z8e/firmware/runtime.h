/* The functions that clang calls for operations that the processor lacks. Include this in one source file. */
#ifndef LANAI_RUNTIME_H
#define LANAI_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

/* Keeps the optimiser from turning a loop back into a call to the function that contains it. */
#define RUNTIME_FUNCTION __attribute__((no_builtin, noinline))

RUNTIME_FUNCTION void *memcpy(void *destination, const void *source, size_t len)
{
    for (size_t index = 0; index < len; index++)
        ((uint8_t *)destination)[index] = ((const uint8_t *)source)[index];
    return destination;
}

RUNTIME_FUNCTION void *memset(void *destination, int value, size_t len)
{
    for (size_t index = 0; index < len; index++)
        ((uint8_t *)destination)[index] = (uint8_t)value;
    return destination;
}

RUNTIME_FUNCTION uint32_t __mulsi3(uint32_t left, uint32_t right)
{
    uint32_t product = 0;
    for (; right != 0; left <<= 1, right >>= 1)
        if (right & 1)
            product += left;
    return product;
}

/* clang also calls this for a division by a constant. */
RUNTIME_FUNCTION uint64_t __muldi3(uint64_t left, uint64_t right)
{
    uint64_t product = 0;
    for (; right != 0; left <<= 1, right >>= 1)
        if (right & 1)
            product += left;
    return product;
}

RUNTIME_FUNCTION uint32_t __udivsi3(uint32_t dividend, uint32_t divisor)
{
    uint32_t quotient = 0;
    for (int shift = 31; shift >= 0; shift--) {
        if (dividend >> shift >= divisor) {
            dividend -= divisor << shift;
            quotient |= 1u << shift;
        }
    }
    return quotient;
}

RUNTIME_FUNCTION uint32_t __umodsi3(uint32_t dividend, uint32_t divisor)
{
    return dividend - __udivsi3(dividend, divisor) * divisor;
}

RUNTIME_FUNCTION int32_t __divsi3(int32_t dividend, int32_t divisor)
{
    uint32_t quotient = __udivsi3(dividend < 0 ? -(uint32_t)dividend : (uint32_t)dividend,
                                  divisor < 0 ? -(uint32_t)divisor : (uint32_t)divisor);
    return (int32_t)((dividend ^ divisor) < 0 ? -quotient : quotient);
}

RUNTIME_FUNCTION int32_t __modsi3(int32_t dividend, int32_t divisor)
{
    return dividend - __divsi3(dividend, divisor) * divisor;
}

#endif
