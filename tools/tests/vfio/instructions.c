// Runs each emulated instruction on ordinary memory and on a trapped page, and compares the results.
#include "fixture.h"

// The flags that an instruction defines.
#define ALL_FLAGS 0x8d5
#define LOGIC_FLAGS 0x8c5
#define CARRY_AND_OVERFLOW 0x801
#define CARRY 1

struct machine {
    uint64_t rax, flags, rsi, rdi, rcx;
    _Alignas(64) uint8_t vector[64];
};

// Defines a function that runs `code` with the memory operand at rbx, and with ymm1 or zmm17 loaded from `vector`.
#define DEFINE_WITH(name, load, code, store)                                                          \
    static void name(struct machine *state, volatile void *memory) {                                  \
        __asm__ volatile(load "; push %1; popf; " code "; pushf; pop %1; " store                      \
                         : "+a"(state->rax), "+r"(state->flags), "+S"(state->rsi), "+D"(state->rdi),  \
                           "+c"(state->rcx)                                                           \
                         : "b"(memory), "d"(state->vector)                                            \
                         : "memory", "cc", "xmm1");                                                   \
    }
#define LIST_INTEGER(X)                                                                                        \
    X(store8_high, "mov %%ah, 1(%%rbx)", ALL_FLAGS) X(load8_high, "mov 3(%%rbx), %%ah", ALL_FLAGS)             \
    X(load16, "mov (%%rbx), %%ax", ALL_FLAGS) X(load32, "mov 4(%%rbx), %%eax", ALL_FLAGS)                      \
    X(store_immediate, "movq $-2, (%%rbx)", ALL_FLAGS) X(store_nontemporal, "movnti %%eax, (%%rbx)", ALL_FLAGS) \
    X(zero_extend, "movzwl (%%rbx), %%eax", ALL_FLAGS) X(sign_extend8, "movsbl (%%rbx), %%eax", ALL_FLAGS)     \
    X(sign_extend32, "movslq -12(%%rbx,%%rcx,4), %%rax", ALL_FLAGS) X(exchange, "xchg %%eax, (%%rbx)", ALL_FLAGS) \
    X(add32, "add %%eax, (%%rbx)", ALL_FLAGS) X(add_carry8, "adc (%%rbx), %%al", ALL_FLAGS)                    \
    X(subtract64, "sub (%%rbx), %%rax", ALL_FLAGS) X(subtract_borrow16, "sbb %%ax, (%%rbx)", ALL_FLAGS)        \
    X(compare, "cmpl $-1, (%%rbx)", ALL_FLAGS) X(negate, "negl (%%rbx)", ALL_FLAGS)                            \
    X(increment, "incb (%%rbx)", ALL_FLAGS) X(decrement, "decl (%%rbx)", ALL_FLAGS)                            \
    X(invert, "notw (%%rbx)", ALL_FLAGS) X(test32, "testl $0x80000001, (%%rbx)", LOGIC_FLAGS)                  \
    X(and32, "and (%%rbx), %%eax", LOGIC_FLAGS) X(or32, "orl $-128, (%%rbx)", LOGIC_FLAGS)                     \
    X(xor64, "xor %%rax, (%%rbx)", LOGIC_FLAGS) X(multiply, "imul (%%rbx), %%eax", CARRY_AND_OVERFLOW)         \
    X(multiply_immediate, "imul $-3, (%%rbx), %%rax", CARRY_AND_OVERFLOW) X(test_bit, "btl $31, (%%rbx)", CARRY) \
    X(set_bit, "btsl $33, (%%rbx)", CARRY) X(reset_bit, "btrq $63, (%%rbx)", CARRY)                            \
    X(complement_bit, "btcw $7, (%%rbx)", CARRY)                                                               \
    X(fill_string, "mov %%rbx, %%rdi; rep stosl; sub %%rbx, %%rdi", 0)                                         \
    X(read_string, "mov %%rbx, %%rsi; mov %%rdx, %%rdi; rep movsb; sub %%rbx, %%rsi; sub %%rdx, %%rdi", 0)     \
    X(write_string_descending,                                                                                 \
      "lea 24(%%rdx), %%rsi; lea 24(%%rbx), %%rdi; std; rep movsq; cld; sub %%rdx, %%rsi; sub %%rbx, %%rdi", 0)
#define LIST_MOVBE(X) X(load_swapped, "movbe (%%rbx), %%eax", ALL_FLAGS) X(store_swapped, "movbe %%ax, (%%rbx)", ALL_FLAGS)
#define LIST_AVX(X)                                                                                            \
    X(load_sse, "movdqu (%%rbx), %%xmm1", ALL_FLAGS) X(store_sse, "movaps %%xmm1, (%%rbx)", ALL_FLAGS)         \
    X(load_scalar, "movsd (%%rbx), %%xmm1", ALL_FLAGS) X(load_vex, "vmovd (%%rbx), %%xmm1", ALL_FLAGS)         \
    X(load_avx, "vzeroall; vmovdqu (%%rbx), %%ymm1", ALL_FLAGS) X(store_avx, "vmovntdq %%ymm1, (%%rbx)", ALL_FLAGS) \
    X(store_zeroed, "vzeroupper; vmovups %%ymm1, (%%rbx)", ALL_FLAGS)
#define LIST_AVX512(X)                                                                                         \
    X(load_evex, "vmovdqu64 (%%rbx), %%ymm17", ALL_FLAGS) X(store_evex, "vmovdqu64 %%zmm17, (%%rbx)", ALL_FLAGS) \
    X(load_low_zmm, "vmovups (%%rbx), %%zmm1; vmovaps %%zmm1, %%zmm17", ALL_FLAGS)

#define DEFINE_INTEGER(name, code, flags) DEFINE_WITH(name, "", code, "")
#define DEFINE_AVX(name, code, flags) DEFINE_WITH(name, "vmovdqu (%%rdx), %%ymm1", code, "vmovdqu %%ymm1, (%%rdx)")
#define DEFINE_AVX512(name, code, flags) DEFINE_WITH(name, "vmovdqu64 (%%rdx), %%zmm17", code, "vmovdqu64 %%zmm17, (%%rdx)")
LIST_INTEGER(DEFINE_INTEGER) LIST_MOVBE(DEFINE_INTEGER) LIST_AVX(DEFINE_AVX) LIST_AVX512(DEFINE_AVX512)

static void compare_results(const char *name, void (*run)(struct machine *, volatile void *), uint64_t flags,
                            volatile uint64_t *trapped, int word_count) {
    const uint64_t operands[][2] = {
        {0, 0}, {1, UINT64_MAX}, {0x7fffffff7fff7f7f, 1}, {0x8000000080008080, 0x8000000080008080},
        {0x0123456789abcdef, 0xfedcba9876543218},
    };
    for (size_t index = 0; index < sizeof operands / sizeof *operands; index++) {
        _Alignas(64) uint64_t plain[8];
        struct machine expected = {.rax = operands[index][0], .flags = index % 2 ? ALL_FLAGS : 0, .rcx = 3};
        for (int byte = 0; byte < 64; byte++) expected.vector[byte] = byte + 1;
        for (int word = 0; word < word_count; word++) trapped[word] = plain[word] = operands[index][1] + word;
        struct machine actual = expected;
        run(&expected, plain);
        run(&actual, trapped);
        int is_equal = actual.rax == expected.rax && !((actual.flags ^ expected.flags) & flags) &&
                       actual.rsi == expected.rsi && actual.rdi == expected.rdi && actual.rcx == expected.rcx &&
                       !memcmp(actual.vector, expected.vector, sizeof actual.vector);
        for (int word = 0; word < word_count; word++) is_equal &= trapped[word] == plain[word];
        if (!is_equal) fprintf(stderr, "%s differs for the operands with index %zu\n", name, index);
        CHECK(is_equal);
    }
}

void emulated_instructions_match_processor(void) {
    volatile uint64_t *trapped = map_bar(open_vfio(VFIO_TYPE1_IOMMU).device, 2);
    int word_count = 4;
#define COMPARE(name, code, flags) compare_results(#name, name, flags, trapped, word_count);
    LIST_INTEGER(COMPARE)
    if (__builtin_cpu_supports("avx2")) { LIST_MOVBE(COMPARE) LIST_AVX(COMPARE) }
    word_count = 8;
    if (__builtin_cpu_supports("avx512vl")) { LIST_AVX512(COMPARE) }
}

void execute_unsupported_instruction(void) {
    __asm__ volatile("fldl (%0)" : : "r"(map_bar(open_vfio(VFIO_TYPE1_IOMMU).device, 2)));
}
