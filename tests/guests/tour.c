/*
 * Uses nothing but solo5.h, so it is linked for every ABI that the tender
 * runs. The first word of its command line says what it does.
 */
#include "console.h"

#define SECOND 1000000000ull

static uint8_t buffer[32768];

static solo5_handle_t disk(const char *name, struct solo5_block_info *info)
{
    solo5_handle_t handle;
    EXPECT(solo5_block_acquire(name, &handle, info) == SOLO5_R_OK);
    return handle;
}

static void clocks(void)
{
    solo5_time_t start = solo5_clock_monotonic(), wall = solo5_clock_wall();
    solo5_handle_set_t ready = 1;
    solo5_yield(0, &ready);
    EXPECT(ready == 0);
    solo5_yield(start + SECOND / 5, NULL);
    report("slept", solo5_clock_monotonic() - start);
    report("slept_by_the_wall", solo5_clock_wall() - wall);
    report("wall", wall);
}

static void thread_local_storage(void)
{
    static uint64_t blocks[2] = {11, 22};
    for (int turn = 0; turn < 4; turn++) {
        uint64_t seen;
        EXPECT(solo5_set_tls_base((uintptr_t)&blocks[turn % 2]) == SOLO5_R_OK);
        solo5_clock_wall();
        __asm__ volatile("mov %%fs:0, %0" : "=r"(seen));
        EXPECT(seen == blocks[turn % 2]);
    }
}

/* Adds 1 to each byte of every seventh sector, and of the last. */
static void increment(const char *name)
{
    struct solo5_block_info info;
    solo5_handle_t handle = disk(name, &info);
    for (solo5_off_t at = 0; at < info.capacity; at += info.block_size) {
        if (at / info.block_size % 7 && at + info.block_size < info.capacity)
            continue;
        EXPECT(solo5_block_read(handle, at, buffer, info.block_size) == SOLO5_R_OK);
        for (size_t i = 0; i < info.block_size; i++)
            buffer[i]++;
        EXPECT(solo5_block_write(handle, at, buffer, info.block_size) == SOLO5_R_OK);
    }
    EXPECT(solo5_block_read(handle, info.capacity, buffer, info.block_size) != SOLO5_R_OK);
    EXPECT(solo5_block_write(handle, info.capacity, buffer, info.block_size) != SOLO5_R_OK);
}

/* Reads the disk a sector at a time, and adds up the first word of each. */
static void sum(uint64_t passes)
{
    struct solo5_block_info info;
    solo5_handle_t handle = disk("storage", &info);
    uint64_t total = 0, start = solo5_clock_monotonic();
    for (uint64_t pass = 0; pass < passes; pass++) {
        for (solo5_off_t at = 0; at < info.capacity; at += info.block_size) {
            uint32_t word;
            EXPECT(solo5_block_read(handle, at, buffer, info.block_size) == SOLO5_R_OK);
            __builtin_memcpy(&word, buffer, sizeof word);
            total += word;
        }
    }
    report("nanoseconds", solo5_clock_monotonic() - start);
    report("sum", total);
}

/* Sends each frame back, until one starts with a zero. */
static void echo(void)
{
    solo5_handle_t handle;
    struct solo5_net_info info;
    EXPECT(solo5_net_acquire("service", &handle, &info) == SOLO5_R_OK);
    report("mtu", info.mtu);
    report("mac", (uint64_t)info.mac_address[0] << 8 | info.mac_address[5]);
    for (;;) {
        solo5_handle_set_t ready;
        size_t size;
        solo5_yield(solo5_clock_monotonic() + 1000 * SECOND, &ready);
        EXPECT(ready == 1ull << handle);
        EXPECT(solo5_net_read(handle, buffer, sizeof buffer, &size) == SOLO5_R_OK);
        if (buffer[0] == 0)
            break;
        EXPECT(solo5_net_write(handle, buffer, size) == SOLO5_R_OK);
    }
    size_t none;
    EXPECT(solo5_net_read(handle, buffer, sizeof buffer, &none) == SOLO5_R_AGAIN);
}

/* Repeats a call that does next to nothing: a reading of the clock, or a write of no bytes. */
static void repeat(bool clock, uint64_t times)
{
    uint64_t start = solo5_clock_monotonic();
    for (uint64_t i = 0; i < times; i++) {
        if (clock)
            solo5_clock_monotonic();
        else
            solo5_console_write("", 0);
    }
    report("nanoseconds", solo5_clock_monotonic() - start);
}

static void layout(const struct solo5_start_info *start)
{
    report("code", (uintptr_t)layout);
    report("heap", start->heap_start);
    report("heap_size", start->heap_size);
    report("stack", (uintptr_t)__builtin_frame_address(0));
    ((volatile char *)start->heap_start)[0] = 1;
    ((volatile char *)start->heap_start)[start->heap_size / 8 * 7] = 1;
}

static void many_disks(void)
{
    for (int number = 1; number <= 63; number++) {
        char name[] = {'d', (char)('0' + number / 10), (char)('0' + number % 10), 0};
        increment(name);
    }
}

int solo5_app_main(const struct solo5_start_info *start)
{
    const char *line = start->cmdline;
    while (*line) {
        if (take_word(&line, "say")) {
            print(line);
            break;
        } else if (take_word(&line, "exit")) {
            return (int)take_number(&line);
        } else if (take_word(&line, "idle")) {
            print("ready\n");
            for (;;)
                solo5_yield(solo5_clock_monotonic() + 1000 * SECOND, NULL);
        } else if (take_word(&line, "crash")) {
            *(volatile char *)take_number(&line) = 1;
        } else if (take_word(&line, "dup")) {
            __asm__ volatile("mov $32, %%eax; syscall" : : "D"(1) : "rax", "rcx", "r11");
        } else if (take_word(&line, "clocks")) {
            clocks();
        } else if (take_word(&line, "tls")) {
            thread_local_storage();
        } else if (take_word(&line, "increment")) {
            increment("storage");
        } else if (take_word(&line, "many-disks")) {
            many_disks();
        } else if (take_word(&line, "sum")) {
            sum(take_number(&line));
        } else if (take_word(&line, "echo")) {
            echo();
        } else if (take_word(&line, "repeat-clock")) {
            repeat(true, take_number(&line));
        } else if (take_word(&line, "repeat-hypercall")) {
            repeat(false, take_number(&line));
        } else {
            EXPECT(take_word(&line, "layout"));
            layout(start);
        }
    }
    return SOLO5_EXIT_SUCCESS;
}
