/* Queued block I/O on a blank disk of 4 MiB. The argument picks one behaviour. */
#include "console.h"
#include <solo5_nabla.h>

enum { DEPTH = SOLO5_BLOCK_QUEUE_DEPTH, PAGE = 4096 };

static solo5_handle_t disk;
static struct solo5_block_info device;
static uint8_t pages[DEPTH + 1][PAGE];
static struct solo5_block_request requests[DEPTH + 1];

/* Request n moves page n, and has tag n. */
static void prepare(enum solo5_block_operation operation)
{
    for (size_t n = 0; n <= DEPTH; n++)
        requests[n] = (struct solo5_block_request){n, n * PAGE, pages[n], PAGE, operation, 0};
}

static void submit(size_t count, solo5_result_t expected, size_t expected_taken)
{
    size_t taken = ~0ul;
    EXPECT(solo5_block_submit(disk, requests, count, &taken) == expected && taken == expected_taken);
}

/* Sleeps until tags 0 to count - 1 have each succeeded, once. */
static void collect(size_t count)
{
    bool is_done[DEPTH] = {false};
    struct solo5_block_completion done[5];
    solo5_handle_set_t ready;
    size_t collected;
    for (size_t left = count; left > 0; left -= collected) {
        solo5_yield(UINT64_MAX, &ready);
        EXPECT(ready == 1u << disk);
        EXPECT(solo5_block_collect(disk, done, 5, &collected) == SOLO5_R_OK && collected >= 1 && collected <= 5);
        for (size_t i = 0; i < collected; i++) {
            EXPECT(done[i].result == SOLO5_R_OK && done[i].tag < count && !is_done[done[i].tag]);
            is_done[done[i].tag] = true;
        }
    }
    solo5_yield(0, &ready);
    EXPECT(ready == 0 && solo5_block_collect(disk, done, 5, &collected) == SOLO5_R_OK && collected == 0);
}

static void run(enum solo5_block_operation operation, size_t count)
{
    prepare(operation);
    submit(count, SOLO5_R_OK, count);
    collect(count);
}

static void write_numbered_pages(void)
{
    for (int n = 0; n < DEPTH; n++)
        __builtin_memset(pages[n], n + 1, PAGE);
    run(SOLO5_BLOCK_WRITE, DEPTH);
    __builtin_memset(pages, 0xff, sizeof pages);
}

/* Of the pages, the first `discarded` may be zero. */
static void read_numbered_pages(int discarded)
{
    run(SOLO5_BLOCK_READ, DEPTH);
    for (int n = 0; n < DEPTH; n++)
        for (int i = 0; i < PAGE; i++)
            EXPECT(pages[n][i] == n + 1 || (n < discarded && pages[n][i] == 0));
}

static void batch(void)
{
    write_numbered_pages();
    run(SOLO5_BLOCK_FLUSH, 1);
    run(SOLO5_BLOCK_PING, 3);
    read_numbered_pages(0);
}

static void discard(void)
{
    write_numbered_pages();
    run(SOLO5_BLOCK_DISCARD, 10);
    read_numbered_pages(10);
}

static void full_queue(void)
{
    prepare(SOLO5_BLOCK_READ);
    submit(DEPTH + 1, SOLO5_R_AGAIN, DEPTH);
    submit(1, SOLO5_R_AGAIN, 0);
    /* The calls that wait don't need room in the queue. */
    EXPECT(solo5_block_read(disk, 0, pages[DEPTH], PAGE) == SOLO5_R_OK);
    collect(DEPTH);
    run(SOLO5_BLOCK_READ, DEPTH);
}

static void bad_requests(void *heap)
{
    const struct solo5_block_request bad[] = {
        {.offset = 1, .buf = heap, .size = PAGE},
        {.buf = heap, .size = PAGE - 1},
        {.buf = heap, .size = 0},
        {.offset = device.capacity, .buf = heap, .size = PAGE},
        {.offset = -(uint64_t)PAGE, .buf = heap, .size = 2 * PAGE},
        {.buf = heap, .size = SOLO5_BLOCK_MAX_QUEUED_SIZE + PAGE},
        {.buf = NULL, .size = PAGE},
        {.buf = (void *)bad_requests, .size = 512},
        {.buf = heap, .size = PAGE, .operation = 99},
        {.buf = heap, .size = PAGE, .reserved = 1},
        {.offset = device.capacity, .size = PAGE, .operation = SOLO5_BLOCK_DISCARD},
    };
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        prepare(SOLO5_BLOCK_READ);
        requests[2] = bad[i];
        submit(4, SOLO5_R_EINVAL, 2);
        collect(2);
    }
    size_t count = 1;
    EXPECT(solo5_block_submit(disk + 1, requests, 1, &count) == SOLO5_R_EINVAL && count == 0);
    EXPECT(solo5_block_submit(disk, NULL, 1, &count) == SOLO5_R_EINVAL && count == 0);
    EXPECT(solo5_block_collect(disk, NULL, 1, &count) == SOLO5_R_EINVAL && count == 0);
}

int solo5_app_main(const struct solo5_start_info *info)
{
    const char *line = info->cmdline;
    EXPECT(solo5_block_acquire("storage", &disk, &device) == SOLO5_R_OK);
    if (take_word(&line, "batch"))
        batch();
    else if (take_word(&line, "discard"))
        discard();
    else if (take_word(&line, "full-queue"))
        full_queue();
    else if (take_word(&line, "bad-requests"))
        bad_requests((void *)info->heap_start);
    else
        solo5_abort();
    return SOLO5_EXIT_SUCCESS;
}
