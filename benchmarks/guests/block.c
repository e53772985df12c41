/*
 * Loads the device `storage`, checks the data, and prints how many requests it made in how long.
 *
 *   idle | (read|write|ping) (sequential|random) SIZE DEPTH MILLISECONDS
 *
 * Depth 0 means the calls that wait; with PLAIN_SOLO5 defined there are no others.
 * The first and last word of each sector hold its offset. A write puts the run's own mark in the second.
 */
#include "../../tests/guests/console.h"
#ifndef PLAIN_SOLO5
#include <solo5_nabla.h>
#endif

enum { SECTOR = 512, SECTOR_WORDS = SECTOR / 8, MAX_SIZE = 4096, MAX_DEPTH = 128 };
/* Reading the clock for each request would show in the fastest rows. */
enum { REQUESTS_PER_CLOCK = 256 };
enum { WRITES_CHECKED = 4096 };

static solo5_handle_t disk;
static bool is_write, is_ping, is_random;
static uint64_t size, blocks, mark;
static _Alignas(4096) uint64_t buffers[MAX_DEPTH][MAX_SIZE / 8];
static solo5_time_t deadline, last_clock, longest_gap;

/* SplitMix64, so that the nth offset can be had again. */
static uint64_t offset_of(uint64_t request)
{
    if (!is_random)
        return (request & (blocks - 1)) * size;
    uint64_t x = mark + request * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return ((x ^ x >> 31) & (blocks - 1)) * size;
}

static void stamp(uint64_t *words, uint64_t offset)
{
    for (uint64_t at = offset; at < offset + size; at += SECTOR, words += SECTOR_WORDS) {
        words[0] = words[SECTOR_WORDS - 1] = at;
        words[1] = mark;
    }
}

static void check(const uint64_t *words, uint64_t offset)
{
    for (uint64_t at = offset; at < offset + size; at += SECTOR, words += SECTOR_WORDS)
        EXPECT(words[0] == at && words[SECTOR_WORDS - 1] == at && (!is_write || words[1] == mark));
}

static bool is_time_up(uint64_t requests)
{
    if (requests % REQUESTS_PER_CLOCK == 0) {
        solo5_time_t now = solo5_clock_monotonic();
        if (now - last_clock > longest_gap)
            longest_gap = now - last_clock;
        last_clock = now;
    }
    return last_clock >= deadline;
}

static void read_and_check(uint64_t offset)
{
    EXPECT(solo5_block_read(disk, offset, (uint8_t *)buffers[0], size) == SOLO5_R_OK);
    check(buffers[0], offset);
}

static uint64_t run_waiting(void)
{
    uint64_t requests = 0;
    EXPECT(!is_write && !is_ping);
    do
        read_and_check(offset_of(requests));
    while (!is_time_up(++requests));
    return requests;
}

static uint64_t run_queued(size_t depth)
{
#ifdef PLAIN_SOLO5
    (void)depth, (void)stamp;
    solo5_abort();
#else
    static struct solo5_block_request batch[MAX_DEPTH];
    static struct solo5_block_completion done[MAX_DEPTH];
    static uint64_t offsets[MAX_DEPTH];
    uint32_t operation = is_ping ? SOLO5_BLOCK_PING : is_write ? SOLO5_BLOCK_WRITE : SOLO5_BLOCK_READ;
    uint64_t submitted = 0, completed = 0;
    size_t count = depth, taken;
    for (size_t slot = 0; slot < depth; slot++)
        done[slot].tag = slot;
    for (;;) {
        size_t length = 0;
        for (; length < count && !is_time_up(submitted); length++) {
            uint64_t slot = done[length].tag, offset = offsets[slot] = offset_of(submitted++);
            if (is_write)
                stamp(buffers[slot], offset);
            batch[length] = (struct solo5_block_request){slot, offset, buffers[slot], size, operation, 0};
        }
        EXPECT(length == 0 || solo5_block_submit(disk, batch, length, &taken) == SOLO5_R_OK);
        if (completed == submitted)
            return completed;
        while (solo5_block_collect(disk, done, depth, &count) == SOLO5_R_OK && count == 0)
            solo5_yield(UINT64_MAX, NULL);
        EXPECT(count > 0);
        for (size_t i = 0; i < count; i++) {
            EXPECT(done[i].result == SOLO5_R_OK);
            if (operation == SOLO5_BLOCK_READ)
                check(buffers[done[i].tag], offsets[done[i].tag]);
        }
        completed += count;
    }
#endif
}

int solo5_app_main(const struct solo5_start_info *info)
{
    const char *line = info->cmdline;
    struct solo5_block_info device;
    EXPECT(solo5_block_acquire("storage", &disk, &device) == SOLO5_R_OK);
    print("ready\n");
    if (take_word(&line, "idle"))
        for (;;)
            solo5_yield(UINT64_MAX, NULL);

    EXPECT((is_write = take_word(&line, "write")) || (is_ping = take_word(&line, "ping")) || take_word(&line, "read"));
    EXPECT((is_random = take_word(&line, "random")) || take_word(&line, "sequential"));
    size = take_number(&line);
    uint64_t depth = take_number(&line), milliseconds = take_number(&line);
    EXPECT(size >= SECTOR && size <= MAX_SIZE && depth <= MAX_DEPTH);
    blocks = device.capacity / size;
    EXPECT((blocks & (blocks - 1)) == 0);
    mark = solo5_clock_wall();

    solo5_time_t start = last_clock = solo5_clock_monotonic();
    deadline = start + milliseconds * 1000000;
    uint64_t requests = depth ? run_queued(depth) : run_waiting();
    solo5_time_t end = solo5_clock_monotonic();

    for (uint64_t request = 0; is_write && request < requests; request += requests / WRITES_CHECKED + 1)
        read_and_check(offset_of(request));
    report("requests", requests);
    report("nanoseconds", end - start);
    report("longest-gap", longest_gap);
    return SOLO5_EXIT_SUCCESS;
}
