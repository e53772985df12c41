/* Clocks and sleep. */
#include "bindings.h"

static solo5_time_t read_clock(enum nabla_clock clock)
{
    struct nabla_timespec time;
    if (nabla_clock_gettime && nabla_clock_gettime(clock, &time) == 0)
        return (solo5_time_t)time.seconds * 1000000000 + (solo5_time_t)time.nanoseconds;
    return hypercall(NABLA_CLOCK, clock, 0, 0, 0).value;
}

solo5_time_t solo5_clock_monotonic(void)
{
    return read_clock(NABLA_CLOCK_MONOTONIC);
}

solo5_time_t solo5_clock_wall(void)
{
    return read_clock(NABLA_CLOCK_WALL);
}

void solo5_yield(solo5_time_t deadline, solo5_handle_set_t *ready_set)
{
    solo5_time_t now = solo5_clock_monotonic();
    struct nabla_reply ready;
    /* A poll may come back early with nothing. */
    do {
        ready = hypercall(NABLA_POLL, deadline > now ? deadline - now : 0, 0, 0, 0);
        if (ready.status != SOLO5_R_OK)
            nabla_abort("the tender can't wait for its devices");
    } while (ready.value == 0 && (now = solo5_clock_monotonic()) < deadline);
    if (ready_set)
        *ready_set = ready.value;
}
