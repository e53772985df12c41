/* Solo5's spt ABI. */
#include "bindings.h"

#define TIMER_EVENT 0xfffffffeull

/* One function for each call, as the ABI has it. */
#define SYSTEM_CALL(name, number, parameters, fourth, ...)                                                   \
    __attribute__((noinline, aligned(16))) long name parameters                                              \
    {                                                                                                        \
        long result;                                                                                         \
        fourth;                                                                                              \
        __asm__ volatile("syscall" : "=a"(result) : "a"(number), __VA_ARGS__ : "rcx", "r11", "memory");      \
        return result;                                                                                       \
    }
#define CALL2(name, number) SYSTEM_CALL(name, number, (long a, long b), , "D"(a), "S"(b))
#define CALL3(name, number) SYSTEM_CALL(name, number, (long a, long b, long c), , "D"(a), "S"(b), "d"(c))
#define CALL4(name, number)                                                                                  \
    SYSTEM_CALL(name, number, (long a, long b, long c, long d), register long r10 __asm__("r10") = d, "D"(a), \
                "S"(b), "d"(c), "r"(r10))

/* The rest of this file would otherwise rely on which registers these leave alone. */
#pragma weak sys_read
#pragma weak sys_write
#pragma weak sys_pread64
#pragma weak sys_pwrite64
#pragma weak sys_arch_prctl
#pragma weak sys_clock_gettime
#pragma weak sys_exit_group
#pragma weak sys_timerfd_settime
#pragma weak sys_epoll_pwait
CALL3(sys_read, 0L)
CALL3(sys_write, 1L)
CALL4(sys_pread64, 17L)
CALL4(sys_pwrite64, 18L)
CALL2(sys_arch_prctl, 158L)
CALL2(sys_clock_gettime, 228L)
CALL2(sys_exit_group, 231L)
CALL4(sys_timerfd_settime, 286L)
SYSTEM_CALL(sys_epoll_pwait, 281L, (long a, long b, long c, long d, long mask), register long r10 __asm__("r10") = d;
            register long r8 __asm__("r8") = mask, "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8))

struct boot_info {
    uint64_t memory_end, image_end;
    const char *command_line;
    const struct nabla_manifest *manifest;
    int32_t epoll, timer;
};

static const struct boot_info *boot;

void _start(const struct boot_info *info)
{
    boot = info;
    manifest = info->manifest;
    solo5_set_tls_base(0);
    run_application(info->command_line, info->memory_end);
}

void solo5_exit(int status)
{
    for (;;)
        sys_exit_group(status, 0);
}

void solo5_console_write(const char *text, size_t size)
{
    sys_write(1, (long)text, (long)size);
}

static solo5_time_t read_clock(long clock)
{
    uint64_t time[2];
    if (sys_clock_gettime(clock, (long)time) != 0)
        solo5_abort();
    return time[0] * 1000000000 + time[1];
}

solo5_time_t solo5_clock_wall(void)
{
    return read_clock(0);
}

solo5_time_t solo5_clock_monotonic(void)
{
    return read_clock(1);
}

/* Version 1 passes a deadline of 0 on as it is, which to Linux means never. */
void solo5_yield(solo5_time_t deadline, solo5_handle_set_t *ready_set)
{
    uint64_t timer[4] = {0, 0, deadline / 1000000000, deadline % 1000000000 | (VERSION > 1)};
    struct __attribute__((packed)) {
        uint32_t events;
        uint64_t data;
    } events[64];
    if (sys_timerfd_settime(boot->timer, 1, (long)timer, 0) != 0)
        solo5_abort();
    long count = sys_epoll_pwait(boot->epoll, (long)events, 64, -1, 0);
    if (count < 1)
        solo5_abort();
    solo5_handle_set_t ready = 0;
    while (count--)
        ready |= events[count].data == TIMER_EVENT ? 0 : 1ull << events[count].data;
    if (ready_set)
        *ready_set = ready;
}

solo5_result_t solo5_set_tls_base(uintptr_t base)
{
    return sys_arch_prctl(0x1002, (long)base) == 0 ? SOLO5_R_OK : SOLO5_R_EINVAL;
}

solo5_result_t solo5_net_read(solo5_handle_t handle, uint8_t *frame, size_t size, size_t *read_size)
{
    long result = sys_read(find_device(handle, NABLA_DEVICE_NET)->token, (long)frame, (long)size);
    *read_size = (size_t)result;
    return result >= 0 ? SOLO5_R_OK : result == -11 ? SOLO5_R_AGAIN : SOLO5_R_EUNSPEC;
}

solo5_result_t solo5_net_write(solo5_handle_t handle, const uint8_t *frame, size_t size)
{
    long result = sys_write(find_device(handle, NABLA_DEVICE_NET)->token, (long)frame, (long)size);
    return result == (long)size ? SOLO5_R_OK : SOLO5_R_EUNSPEC;
}

static solo5_result_t transfer(long (*call)(long, long, long, long), solo5_handle_t handle, solo5_off_t offset,
                               const uint8_t *bytes, size_t size)
{
    const struct nabla_device *disk = find_device(handle, NABLA_DEVICE_BLOCK);
    if (offset >= disk->properties.block.capacity)
        return SOLO5_R_EINVAL;
    return call(disk->token, (long)bytes, (long)size, (long)offset) == (long)size ? SOLO5_R_OK : SOLO5_R_EUNSPEC;
}

solo5_result_t solo5_block_read(solo5_handle_t handle, solo5_off_t offset, uint8_t *bytes, size_t size)
{
    return transfer(sys_pread64, handle, offset, bytes, size);
}

solo5_result_t solo5_block_write(solo5_handle_t handle, solo5_off_t offset, const uint8_t *bytes, size_t size)
{
    return transfer(sys_pwrite64, handle, offset, bytes, size);
}
