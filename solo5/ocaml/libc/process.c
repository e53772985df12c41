/* A process of one thread, which has clocks and can end. */
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "shim.h"

enum { NANOSECONDS = 1000000000 };

int clock_gettime(clockid_t clock, struct timespec *time)
{
    if (clock != CLOCK_REALTIME && clock != CLOCK_MONOTONIC)
        return fail_with(EINVAL);
    solo5_time_t now = clock == CLOCK_REALTIME ? solo5_clock_wall() : solo5_clock_monotonic();
    *time = (struct timespec){.tv_sec = now / NANOSECONDS, .tv_nsec = now % NANOSECONDS};
    return 0;
}

ALSO_NAMED(clock_gettime, __clock_gettime);

/* Sys.time reads this and ignores errors. Solo5 counts no processor time, so it gets the time since the start. */
int getrusage(int who, struct rusage *usage)
{
    solo5_time_t spent = who == RUSAGE_SELF ? solo5_clock_monotonic() - shim_start_time : 0;
    *usage = (struct rusage){.ru_utime = {.tv_sec = spent / NANOSECONDS, .tv_usec = spent % NANOSECONDS / 1000}};
    return 0;
}

pid_t getpid(void)
{
    return 1;
}

pid_t getppid(void)
{
    return 0;
}

void _Exit(int status)
{
    solo5_exit(status);
}

void abort(void)
{
    solo5_abort();
}

/* musl's locks, with nobody to keep out. */

void __lock(void *lock)
{
    (void)lock;
}

ALSO_NAMED(__lock, __unlock);
ALSO_NAMED(__lock, __unlockfile);

int __lockfile(void *stream)
{
    (void)stream;
    return 0;
}
