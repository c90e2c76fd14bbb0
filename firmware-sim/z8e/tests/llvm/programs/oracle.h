/* emit() prints a result on the host, and appends it to an array on LANai. */
#include <stdint.h>

#define NOINLINE __attribute__((noinline))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#ifdef __lanai__
#include "runtime.h"

uint32_t results[16384], result_count;

NOINLINE void emit(uint32_t value) { results[result_count++] = value; }
#else
#include <stdio.h>

void emit(uint32_t value) { printf("%u\n", value); }
#endif

static inline uint64_t join_words(uint32_t high, uint32_t low) { return (uint64_t)high << 32 | low; }
