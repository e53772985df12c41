/* Solo5's hvt ABI. */
#include "bindings.h"

enum { WALL_TIME = 1, CONSOLE, POLL, BLOCK_WRITE, BLOCK_READ, NET_WRITE, NET_READ, HALT };

struct boot_info {
    uint64_t memory_end, image_end, tsc_frequency;
    const char *command_line;
    const struct nabla_manifest *manifest;
};

static uint64_t tsc_frequency;

/* Solo5's bindings load the port just before they write to it, but no compiler has to. */
#ifdef UNRECOGNISED
#define BETWEEN "nop;"
#else
#define BETWEEN
#endif
#define hypercall(number, ...)                                                                               \
    __asm__ volatile("mov %1, %%edx;" BETWEEN "out %0, %%dx"                                                 \
                     :                                                                                       \
                     : "a"((uint32_t)(uintptr_t)(__VA_ARGS__)), "i"(0x500 + (number))                        \
                     : "rdx", "memory")

/* What an image does to the processor as it starts, in several of the encodings that a compiler may choose. */
static void set_up_processor(void)
{
    static uint16_t table[5];
    __asm__ volatile("lgdt (%0)\n"
                     "lgdt %1\n"
                     "mov %0, %%r12\n lidt (%%r12)\n"
                     "mov %0, %%r13\n lidt (%%r13)\n"
                     "lidt 0x1000(%0,%0,2)\n"
                     "sub $128, %%rsp\n push $8\n lea 1f(%%rip), %%rax\n push %%rax\n lretq\n ud2\n"
                     "1: add $128, %%rsp\n"
                     "mov $0x10, %%eax\n mov %%eax, %%ss\n mov %%eax, %%ds\n mov %%eax, %%es\n"
                     "mov $0x18, %%r13d\n ltr %%r13w\n"
                     :
                     : "b"(table), "m"(table)
                     : "rax", "r12", "r13");
}

void _start(const struct boot_info *info)
{
    manifest = info->manifest;
    tsc_frequency = info->tsc_frequency;
    solo5_set_tls_base(0);
    set_up_processor();
    run_application(info->command_line, info->memory_end);
}

void solo5_exit(int status)
{
    for (;;)
        hypercall(HALT, (volatile uint64_t[]){0, (uint32_t)status});
}

void solo5_console_write(const char *text, size_t size)
{
    hypercall(CONSOLE, (volatile uint64_t[]){(uintptr_t)text, size});
}

solo5_time_t solo5_clock_wall(void)
{
    volatile uint64_t now;
    hypercall(WALL_TIME, &now);
    return now;
}

solo5_time_t solo5_clock_monotonic(void)
{
    uint64_t cycles = __builtin_ia32_rdtsc();
    return cycles / tsc_frequency * 1000000000 + cycles % tsc_frequency * 1000000000 / tsc_frequency;
}

void solo5_yield(solo5_time_t deadline, solo5_handle_set_t *ready_set)
{
    volatile uint64_t block[3];
    do {
        solo5_time_t now = solo5_clock_monotonic();
        block[0] = deadline > now ? deadline - now : 0;
        hypercall(POLL, block);
    } while ((uint32_t)block[2] == 0 && solo5_clock_monotonic() < deadline);
    if (ready_set)
        *ready_set = block[1];
}

solo5_result_t solo5_set_tls_base(uintptr_t base)
{
    __asm__ volatile("wrmsr" : : "c"(0xc0000100), "a"((uint32_t)base), "d"((uint32_t)(base >> 32)) : "memory");
    return SOLO5_R_OK;
}

solo5_result_t solo5_net_read(solo5_handle_t handle, uint8_t *frame, size_t size, size_t *read_size)
{
    volatile uint64_t block[4] = {handle, (uintptr_t)frame, size};
    hypercall(NET_READ, block);
    *read_size = block[2];
    return (solo5_result_t)block[3];
}

solo5_result_t solo5_net_write(solo5_handle_t handle, const uint8_t *frame, size_t size)
{
    volatile uint64_t block[4] = {handle, (uintptr_t)frame, size};
    hypercall(NET_WRITE, block);
    return (solo5_result_t)block[3];
}

static solo5_result_t transfer(int number, solo5_handle_t handle, solo5_off_t offset, const uint8_t *bytes, size_t size)
{
    volatile uint64_t block[5] = {handle, offset, (uintptr_t)bytes, size};
    if (number == BLOCK_READ)
        hypercall(BLOCK_READ, block);
    else
        hypercall(BLOCK_WRITE, block);
    return (solo5_result_t)block[4];
}

solo5_result_t solo5_block_read(solo5_handle_t handle, solo5_off_t offset, uint8_t *bytes, size_t size)
{
    return transfer(BLOCK_READ, handle, offset, bytes, size);
}

solo5_result_t solo5_block_write(solo5_handle_t handle, solo5_off_t offset, const uint8_t *bytes, size_t size)
{
    return transfer(BLOCK_WRITE, handle, offset, bytes, size);
}
