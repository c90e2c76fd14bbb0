/* Loads and stores of each width with every addressing mode, structures, and initialised pointers. */
#include "oracle.h"

static uint32_t random_state = 1;

NOINLINE uint32_t generate_number(void) { return (random_state = random_state * 1664525 + 1013904223) >> 7 ^ random_state; }

/* Sorts by insertion, which walks pointers in both directions. */
#define DEFINE_SORT_TEST(type)                                              \
    type array_##type[40];                                                  \
    NOINLINE void test_##type(void)                                         \
    {                                                                       \
        type *start = array_##type, *end = start + COUNT_OF(array_##type);  \
        for (type *next = start; next != end; next++) {                     \
            type value = generate_number(), *slot = next;                   \
            for (; slot != start && slot[-1] > value; slot--)               \
                *slot = slot[-1];                                           \
            *slot = value;                                                  \
        }                                                                   \
        while (end != start)                                                \
            emit(*--end);                                                   \
        emit(start[generate_number() % 40]);                                \
    }
DEFINE_SORT_TEST(int8_t)
DEFINE_SORT_TEST(uint8_t)
DEFINE_SORT_TEST(int16_t)
DEFINE_SORT_TEST(uint16_t)
DEFINE_SORT_TEST(int32_t)

/* The padding puts the last members beyond the reach of a 10-bit offset. */
struct record {
    int8_t small;
    int16_t medium;
    signed low_bits : 5;
    unsigned high_bits : 13;
    uint8_t padding[700];
    int16_t distant;
    const char *name;
    struct record *next;
};
struct record last = {-3, -300, -7, 8000, {1, 2}, -30000, "last", 0}, first = {5, 500, 9, 77, {3}, 9, "first" + 2, &last};

NOINLINE struct record update_record(struct record record)
{
    record.low_bits += record.small;
    record.high_bits ^= record.medium;
    record.distant -= record.padding[1];
    return record;
}

NOINLINE uint32_t compute_crc(const char *text)
{
    uint32_t crc = ~0u;
    while (*text != 0) {
        crc ^= (uint8_t)*text++;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
    }
    return ~crc;
}

/* Every variable after this one has an address above 64 KiB. */
uint32_t large_array[40000];

int main(void)
{
    test_int8_t();
    test_uint8_t();
    test_int16_t();
    test_uint16_t();
    test_int32_t();
    for (struct record *record = &first; record != 0; record = record->next) {
        *record = update_record(*record);
        emit(record->low_bits);
        emit(record->high_bits);
        emit(record->distant);
        emit(compute_crc(record->name));
    }
    for (uint32_t index = 999; index < COUNT_OF(large_array); index += 1000)
        large_array[index] = generate_number();
    emit(large_array[39999] + large_array[19999] + large_array[20000]);
}
