/* The calls that need no device. The first argument picks one behaviour. */
#include "console.h"
#include <solo5_nabla.h>

void *memcpy(void *, const void *, size_t);
void *memmove(void *, const void *, size_t);
void *memset(void *, int, size_t);
int memcmp(const void *, const void *, size_t);
extern uintptr_t __stack_chk_guard;

static __thread volatile long counter = 7;
static __thread _Alignas(256) volatile char zeroed[300];

/* Out of line, because a compiler may keep the thread pointer for the length of a function. */
__attribute__((noinline)) static void use_thread_locals(long expected)
{
    volatile uintptr_t address = (uintptr_t)zeroed;
    EXPECT(address % 256 == 0);
    EXPECT(counter == expected && zeroed[299] == expected - 7);
    counter++, zeroed[299]++;
}

static void tls(char *heap)
{
    size_t size = solo5_tls_size();
    uintptr_t first = (uintptr_t)heap + 1, second = first + size;
    memset(heap, 0x55, 2 * size + 2);
    EXPECT(solo5_tls_init(0) == SOLO5_R_EINVAL);
    EXPECT(solo5_tls_init(first) == SOLO5_R_OK && solo5_tls_init(second) == SOLO5_R_OK);
    for (int turn = 0; turn < 6; turn++) {
        EXPECT(solo5_set_tls_base(solo5_tls_tp_offset(turn % 2 ? first : second)) == SOLO5_R_OK);
        solo5_yield(0, NULL);
        use_thread_locals(7 + turn / 2);
    }
    EXPECT(heap[0] == 0x55 && heap[2 * size + 1] == 0x55);
    EXPECT(solo5_set_tls_base(1ull << 62) == SOLO5_R_EINVAL);
    use_thread_locals(10);
}

static void time(void)
{
    solo5_handle_set_t ready = 1;
    solo5_yield(0, &ready);
    EXPECT(ready == 0);
    solo5_time_t deadline = solo5_clock_monotonic() + 30000000;
    solo5_yield(deadline, NULL);
    EXPECT(solo5_clock_monotonic() >= deadline);
    report("wall", solo5_clock_wall());
}

static void entropy(uint8_t *heap)
{
    enum { SIZE = 100001 };
    unsigned counts[256] = {0};
    EXPECT(solo5_entropy(heap + 1, SIZE) == SOLO5_R_OK && heap[0] == 0 && heap[SIZE + 1] == 0);
    for (int i = 1; i <= SIZE; i++)
        counts[heap[i]]++;
    for (int byte = 0; byte < 256; byte++)
        EXPECT(counts[byte] > 200 && counts[byte] < 600);
}

/* Every size across each change of method, at overlaps in both directions, against loops over bytes. */
static void memory(uint8_t *bytes)
{
    enum { FROM = 700, SPAN = 2000 };
    static const int shifts[] = {-650, -17, -16, -3, -1, 0, 1, 3, 16, 17, 650};
    volatile uint8_t *seen = bytes;
    for (int size = 0; size < 600; size += size < 70 ? 1 : 17) {
        for (size_t s = 0; s < sizeof shifts / sizeof *shifts; s++) {
            int shift = shifts[s], to = FROM + shift;
            for (int i = 0; i < SPAN; i++)
                seen[i] = i % 251;
            bool is_apart = shift == 650;
            EXPECT((is_apart ? memcpy : memmove)(bytes + to, bytes + FROM, size) == bytes + to);
            for (int i = 0; i < SPAN; i++)
                EXPECT(seen[i] == (i >= to && i < to + size ? i - shift : i) % 251);
        }
        uint8_t *original = bytes + FROM, *copy = original + 650;
        EXPECT(memcmp(original, copy, size) == 0);
        for (int i = 0; i < size; i++) {
            copy[i] = 255;
            EXPECT(memcmp(original, copy, size) < 0 && memcmp(copy, original, size) > 0);
            copy[i] = original[i];
        }
        EXPECT(memset(bytes + 3, 254, size) == bytes + 3);
        for (int i = 0; i < FROM; i++)
            EXPECT((seen[i] == 254) == (i >= 3 && i < 3 + size));
    }
}

__attribute__((noinline)) static void overrun(size_t size)
{
    char buffer[16];
    memset(buffer, 'x', size);
    solo5_console_write(buffer, 0);
}

static const char *volatile relocated[] = {"relocated\n"};

int solo5_app_main(const struct solo5_start_info *info)
{
    const char *line = info->cmdline;
    void *heap = (void *)info->heap_start;
    if (take_word(&line, "tls"))
        tls(heap);
    else if (take_word(&line, "time"))
        time();
    else if (take_word(&line, "entropy"))
        entropy(heap);
    else if (take_word(&line, "memory"))
        memory(heap);
    else if (take_word(&line, "overrun"))
        overrun(take_number(&line));
    else if (take_word(&line, "canary"))
        report("canary", __stack_chk_guard);
    else if (take_word(&line, "address"))
        print(relocated[0]), report("code", (uintptr_t)solo5_app_main);
    else if (take_word(&line, "exit"))
        solo5_exit(take_number(&line));
    else if (take_word(&line, "return"))
        return take_number(&line);
    else
        solo5_abort();
    return SOLO5_EXIT_SUCCESS;
}
