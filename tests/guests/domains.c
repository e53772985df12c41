/* Protection domains in C, as an author uses them. The command line names the check. */
#include <solo5_domain.h>
#include <solo5_nabla.h>

#include "console.h"

enum { HEAP = 1 << 20 };

SOLO5_DOMAIN(worker, 64 << 10, HEAP);
SOLO5_DOMAIN(other, 16 << 10, 100);

static SOLO5_DOMAIN_DATA(worker) uint64_t calls = 100;
static SOLO5_DOMAIN_DATA(worker) const char *volatile greeting = "hello from inside\n";
static SOLO5_DOMAIN_DATA(other) uint64_t other_calls;
static __thread volatile uint64_t per_thread = 7;

SOLO5_DOMAIN_ENTRY(worker, count, void)
{
    return calls++;
}

SOLO5_DOMAIN_ENTRY(other, count_other, void)
{
    return other_calls++;
}

SOLO5_DOMAIN_ENTRY(worker, weigh, uint64_t a, uint64_t b, uint64_t c, uint64_t d)
{
    return a + 10 * b + 100 * c + 1000 * d;
}

SOLO5_DOMAIN_ENTRY(worker, use_services, void)
{
    uint64_t random = 0;
    print(greeting);
    EXPECT(solo5_entropy(&random, sizeof random) == SOLO5_R_OK && random != 0);
    EXPECT(solo5_domain_current() == &worker && per_thread++ == 7);
    return solo5_clock_monotonic();
}

SOLO5_DOMAIN_ENTRY(worker, allocate, size_t size)
{
    return (uintptr_t)solo5_domain_malloc(size);
}

SOLO5_DOMAIN_ENTRY(worker, load, const volatile uint64_t *address)
{
    return *address;
}

SOLO5_DOMAIN_ENTRY(worker, store, volatile uint64_t *address, uint64_t value)
{
    return *address = value; /* The line that explain finds. */
}

/* Adds the first loan to the other two, spoils the first, and faults until the domain has done so that often. */
SOLO5_DOMAIN_ENTRY(worker, add, struct solo5_loan *loans, uint64_t faults)
{
    for (size_t i = 0; i < loans[0].size; i++) {
        uint8_t *from = (uint8_t *)loans[0].data + i;
        ((uint8_t *)loans[1].data)[i] += *from;
        ((uint8_t *)loans[2].data)[i] += *from;
        *from = 0;
    }
    if (worker.faults < faults)
        solo5_abort();
    /* The caller must not believe these. */
    loans[1] = loans[2] = (struct solo5_loan){&worker, SIZE_MAX, SOLO5_LOAN_WRITE};
    return calls++;
}

/* Random allocations, each filled with its own byte. When all are freed, the heap is whole again. */
SOLO5_DOMAIN_ENTRY(worker, churn, void)
{
    struct {
        uint8_t *bytes;
        size_t size;
    } slots[64] = {0};
    uint64_t state = 1;
    for (int turn = 0; turn < 4000; turn++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        size_t at = state >> 58, size = (state >> 20) % 3000, alignment = (size_t)1 << (state >> 40) % 12;
        for (size_t i = 0; i < slots[at].size; i++)
            EXPECT(slots[at].bytes[i] == at);
        if (state >> 57 & 1) {
            slots[at].bytes = solo5_domain_realloc(slots[at].bytes, size);
            EXPECT(!size || !slots[at].size || slots[at].bytes[0] == at);
        } else {
            solo5_domain_free(slots[at].bytes);
            slots[at].bytes = solo5_domain_aligned_alloc(alignment, size);
            EXPECT((uintptr_t)slots[at].bytes % alignment == 0);
        }
        EXPECT(slots[at].bytes && (uintptr_t)slots[at].bytes % 16 == 0);
        __builtin_memset(slots[at].bytes, (int)at, slots[at].size = size);
    }
    for (size_t at = 0; at < 64; at++)
        solo5_domain_free(slots[at].bytes);
    EXPECT(!solo5_domain_malloc(HEAP) && !solo5_domain_malloc(SIZE_MAX) && !solo5_domain_calloc(SIZE_MAX / 2 + 2, 2));
    uint8_t *whole = solo5_domain_calloc(HEAP - 32, 1);
    for (size_t i = 0; i < HEAP - 32; i++)
        EXPECT(whole[i] == 0);
    return 1;
}

static uint64_t descend(volatile uint64_t depth)
{
    return depth ? descend(depth + 1) + depth : 0;
}

SOLO5_DOMAIN_ENTRY(worker, fail, uint64_t way)
{
    volatile uint64_t zero = 0;
    char small[8], *volatile at = small;
    switch (way) {
    case 0: return *(volatile uint64_t *)zero;
    case 1: return 7 / zero;
    case 2: return descend(1);
    case 3: solo5_exit(0);
    case 4: __asm__ volatile("syscall" : : "a"(39) : "rcx", "r11"); break;
    case 5: return solo5_domain_call(&count_other).status;
    case 6: for (at = solo5_domain_malloc(1);;) *at++ = 1;
    case 7: __builtin_memset(at, 1, 24); break;
    case 8: at = solo5_domain_malloc(1), solo5_domain_free(at), solo5_domain_free(at); break;
    }
    return 0;
}

static uint64_t value_of(struct solo5_domain_result result)
{
    EXPECT(result.status == SOLO5_DOMAIN_OK);
    return result.value;
}

#define CALL(...) value_of(solo5_domain_call(__VA_ARGS__))

static void check_calls(void)
{
    EXPECT(CALL(&count) == 100 && CALL(&count) == 101 && CALL(&count_other) == 0);
    EXPECT(CALL(&weigh, 1, 2, 3, 4) == 4321 && CALL(&weigh, 5) == 5);
    solo5_time_t before = solo5_clock_monotonic(), inside = CALL(&use_services);
    EXPECT(before <= inside && inside <= solo5_clock_monotonic());
    EXPECT(!solo5_domain_current() && !solo5_domain_malloc(1) && CALL(&churn) == 1);
}

static void check_buffers(const struct solo5_start_info *info)
{
    uint8_t from[] = {1, 2, 3}, fresh[] = {10, 10, 10}, kept[] = {10, 10, 10};
    struct solo5_loan loans[] = {
        {from, 3, SOLO5_LOAN_READ}, {fresh, 3, SOLO5_LOAN_WRITE}, {kept, 3, SOLO5_LOAN_READ_WRITE}};
    EXPECT(value_of(solo5_domain_lend(&add, loans, 3, 0, 0)) == 100);
    EXPECT(from[2] == 3 && fresh[2] == 3 && kept[2] == 13);
    for (size_t i = 0; i < 256; i++)
        EXPECT(solo5_domain_table.exchange[i] == 0);
    EXPECT(solo5_domain_lend(&add, loans, 3, 1, 0).status == SOLO5_DOMAIN_FAULTED && kept[2] == 13);
    EXPECT(value_of(solo5_domain_retry(2, &add, loans, 3, 3, 0)) == 100 && kept[2] == 16 && worker.faults == 3);
    EXPECT(solo5_domain_retry(2, &add, loans, 3, 7, 0).status == SOLO5_DOMAIN_FAULTED && worker.faults == 6);
    EXPECT(CALL(&count) == 100);

    loans[1] = (struct solo5_loan){(void *)info->heap_start, HEAP, SOLO5_LOAN_READ};
    EXPECT(solo5_domain_lend(&add, loans, 3, 0, 0).status == SOLO5_DOMAIN_TOO_LARGE);
    loans[1].size = SIZE_MAX;
    EXPECT(solo5_domain_lend(&add, loans, 3, 0, 0).status == SOLO5_DOMAIN_TOO_LARGE);

    uint64_t key = 42, moved = value_of(solo5_domain_move(&worker, &key, sizeof key));
    EXPECT(key == 0 && CALL(&load, moved) == 42 && solo5_domain_table.exchange[0] == 0);
    EXPECT(solo5_domain_move(&worker, loans[1].data, HEAP).status == SOLO5_DOMAIN_TOO_LARGE);
}

static void check_recovery(uint64_t way)
{
    uint64_t *block = (uint64_t *)CALL(&allocate, HEAP * 3 / 4), *deep = (uint64_t *)worker.placement.stack;
    EXPECT(block && !CALL(&allocate, HEAP * 3 / 4) && CALL(&count) == 100 && CALL(&count_other) == 0);
    CALL(&store, block + 1000, 5), CALL(&store, deep, 5), CALL(&use_services);

    EXPECT(solo5_domain_call(&fail, way).status == SOLO5_DOMAIN_FAULTED && worker.faults == 1);
    EXPECT(solo5_domain_call(&count).status == SOLO5_DOMAIN_STOPPED && CALL(&count_other) == 1);

    solo5_domain_restart(&worker);
    EXPECT(CALL(&load, block + 1000) == 0 && CALL(&load, deep) == 0);
    EXPECT(CALL(&allocate, HEAP * 3 / 4) && CALL(&count) == 100 && CALL(&use_services));
    solo5_domain_restart(&worker);
    EXPECT(CALL(&count) == 100 && worker.faults == 1);
}

int solo5_app_main(const struct solo5_start_info *info)
{
    const char *line = info->cmdline;
    if (take_word(&line, "calls"))
        check_calls();
    else if (take_word(&line, "buffers"))
        check_buffers(info);
    else if (take_word(&line, "recovery"))
        check_recovery(take_number(&line));
    else if (take_word(&line, "stray"))
        report("status", solo5_domain_call(&store, info->heap_start, 0x1234).status);
    else if (take_word(&line, "pry"))
        report("read", *(volatile uint64_t *)&calls);
    else
        return SOLO5_EXIT_FAILURE;
    return SOLO5_EXIT_SUCCESS;
}
