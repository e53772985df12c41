/*
 * Protection domains: parts of a guest that have their own key, data, stack and
 * heap. A fault in one returns an error to the main program. See docs/domains.md.
 */
#ifndef SOLO5_DOMAIN_H
#define SOLO5_DOMAIN_H

#include "solo5.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The crate solo5-abi documents the fields. An application reads name and faults, and writes none. */
struct solo5_domain {
    uint64_t rights, stack_top, thread_pointer;
    uint64_t faults;
    int64_t data_start, data_end;
    uint64_t stack_size, heap_size;
    struct {
        uint64_t rights, stack, heap, template_data;
    } placement;
    char name[40];
};

struct solo5_domain_entry {
    void (*function)(void);
    struct solo5_domain *domain;
};

/* Defines `struct solo5_domain name`, at file scope. The sizes are in bytes. */
#define SOLO5_DOMAIN(name, stack_size, heap_size)                                                                      \
    __attribute__((used)) static void solo5_define_##name(void)                                                        \
    {                                                                                                                  \
        (void)sizeof(struct { int the_name_has_over_39_characters : sizeof #name <= 40; });                            \
        __asm__(".pushsection .solo5.domain." #name ".0, \"aw\"\n.balign 4096\n1: .byte 0\n.popsection\n"              \
                ".pushsection .solo5.domain." #name ".2, \"aw\"\n.balign 4096\n2:\n.popsection\n"                      \
                ".pushsection .solo5.domains, \"aw\"\n.balign 8\n.globl " #name "\n.hidden " #name "\n" #name ":\n"    \
                "3: .quad 0, 0, 0, 0, 1b - 3b, 2b - 3b, %c0, %c1, 0, 0, 0, 0\n"                                        \
                ".ascii \"" #name "\"\n.org 3b + 136\n.popsection"                                                     \
                :                                                                                                      \
                : "i"(stack_size), "i"(heap_size));                                                                    \
    }                                                                                                                  \
    extern __attribute__((visibility("hidden"))) struct solo5_domain name

/* Goes before a variable that belongs to the domain. */
#define SOLO5_DOMAIN_DATA(domain) __attribute__((section(".solo5.domain." #domain ".1")))

/*
 * Goes before a function's body, and defines `const struct solo5_domain_entry name`.
 * The function takes up to four integers or pointers (or void), and returns a uint64_t.
 */
#define SOLO5_DOMAIN_ENTRY(domain, name, ...)                                                                          \
    static uint64_t name##_inside(__VA_ARGS__);                                                                        \
    extern const struct solo5_domain_entry name;                                                                       \
    __attribute__((section(".solo5.entries"))) const struct solo5_domain_entry name = {                                \
        (void (*)(void))name##_inside, &domain};                                                                       \
    static uint64_t name##_inside(__VA_ARGS__)

enum solo5_domain_status {
    SOLO5_DOMAIN_OK = 0,
    /* The domain faulted. All that it owned is gone, and it is now stopped. */
    SOLO5_DOMAIN_FAULTED = 1,
    /* It faulted earlier, and hasn't been restarted. */
    SOLO5_DOMAIN_STOPPED = 2,
    /* SOLO5_DOMAIN_ENTRY didn't define the entry. */
    SOLO5_DOMAIN_UNDECLARED = 3,
    /* The buffers don't fit the domain's heap. */
    SOLO5_DOMAIN_TOO_LARGE = 4
};

struct solo5_domain_result {
    enum solo5_domain_status status;
    uint64_t value; /* What the function returned, which a hostile domain chooses; else 0. */
};

/*
 * For the main program.
 */

/* struct solo5_domain_result solo5_domain_call(&entry, up to four arguments) */
#define solo5_domain_call(...) SOLO5_DOMAIN_CALL_(__VA_ARGS__, 0, 0, 0, 0, 0)

enum solo5_loan_kind {
    SOLO5_LOAN_READ = 1,  /* The domain sees the bytes, and can't change them. */
    SOLO5_LOAN_WRITE = 2, /* It sees zeroes, and what it writes is kept if the call succeeds. */
    SOLO5_LOAN_READ_WRITE = 3
};

struct solo5_loan {
    void *data;
    size_t size;
    enum solo5_loan_kind kind;
};

/*
 * Lends buffers for one call of a function (const struct solo5_loan *loans,
 * uint64_t a, uint64_t b). Its loans point at copies.
 */
struct solo5_domain_result solo5_domain_lend(const struct solo5_domain_entry *entry, const struct solo5_loan *loans,
                                             size_t count, uint64_t a, uint64_t b);

/* The same, but it calls again after a fault, up to `retries` times, and always leaves the domain restarted. */
struct solo5_domain_result solo5_domain_retry(unsigned retries, const struct solo5_domain_entry *entry,
                                              const struct solo5_loan *loans, size_t count, uint64_t a, uint64_t b);

/* Moves bytes to the domain's heap and zeroes them here. The value is their new address, for the domain to free. */
struct solo5_domain_result solo5_domain_move(struct solo5_domain *domain, void *data, size_t size);

/* Puts the domain back as it was when the guest started, whether it is stopped or not. */
void solo5_domain_restart(struct solo5_domain *domain);

/*
 * For code in a domain.
 */

/* The domain that is running; NULL in the main program. */
struct solo5_domain *solo5_domain_current(void);

/* The C library's functions, on the running domain's heap. In the main program they allocate nothing. */
void *solo5_domain_malloc(size_t size);
void *solo5_domain_calloc(size_t count, size_t size);
void *solo5_domain_realloc(void *memory, size_t size);
void *solo5_domain_aligned_alloc(size_t alignment, size_t size);
void solo5_domain_free(void *memory);

/*
 * What solo5_domain_call() is made of.
 */

struct solo5_domain_table {
    uint64_t version, gate;
    uint8_t *exchange;
    uint64_t exchange_size;
};

extern __attribute__((visibility("hidden"))) struct solo5_domain_table solo5_domain_table;

/* Says why a call failed, and after a fault stops and empties the domain. */
enum solo5_domain_status solo5_domain_failed(const struct solo5_domain_entry *entry);

#define SOLO5_DOMAIN_CALL_(entry, a, b, c, d, ...)                                                                     \
    solo5_domain_enter(entry, (uint64_t)(a), (uint64_t)(b), (uint64_t)(c), (uint64_t)(d))

/* A function that gets AVX-512 from a target attribute, not from the command line, must not make the call itself. */
#ifdef __AVX512F__
#define SOLO5_DOMAIN_AVX512_                                                                                           \
    "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26", "xmm27",        \
        "xmm28", "xmm29", "xmm30", "xmm31", "k0", "k1", "k2", "k3", "k4", "k5", "k6", "k7",
#else
#define SOLO5_DOMAIN_AVX512_
#endif

/* The gate keeps few registers, so that the compiler saves only those that are in use. */
static inline struct solo5_domain_result solo5_domain_enter(const struct solo5_domain_entry *entry, uint64_t a,
                                                            uint64_t b, uint64_t c, uint64_t d)
{
    register uint64_t r8 __asm__("r8") = c, r9 __asm__("r9") = d, r10 __asm__("r10") = (uint64_t)entry;
    __asm__ volatile("call *%5"
                     : "+D"(a), "+S"(b), "+r"(r8), "+r"(r9), "+r"(r10)
                     : "m"(solo5_domain_table.gate)
                     : "rax", "rbx", "rcx", "rdx", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2", "xmm3",
                       "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14",
                       "xmm15", SOLO5_DOMAIN_AVX512_ "st", "st(1)", "st(2)", "st(3)", "st(4)", "st(5)", "st(6)",
                       "st(7)", "cc", "memory");
    struct solo5_domain_result result = {SOLO5_DOMAIN_OK, r8};
    if (__builtin_expect((uint32_t)b != 0, 0)) {
        result.status = solo5_domain_failed(entry);
        result.value = 0;
        /* A true call, not a jump, keeps the compiler's variables out of the red zone that the one above overwrites. */
        __asm__ volatile("");
    }
    return result;
}

#ifdef __cplusplus
}
#endif

#endif
