#include "check.h"
#include <limits.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>

enum { MILLISECOND = 1000000 };

static long nanoseconds(struct timespec time)
{
    return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

static long now(clockid_t clock)
{
    struct timespec time;
    syscall(SYS_clock_gettime, clock, &time);
    return nanoseconds(time);
}

static void clocks(void)
{
    struct timespec exact;
    struct timeval rough;
    long before = now(CLOCK_REALTIME);
    clock_gettime(CLOCK_REALTIME, &exact);
    gettimeofday(&rough, NULL);
    long seconds = time(NULL), after = now(CLOCK_REALTIME), microseconds = rough.tv_sec * 1000000 + rough.tv_usec;
    SHOW(before <= nanoseconds(exact) && nanoseconds(exact) / 1000 <= microseconds && microseconds <= after / 1000);
    SHOW(exact.tv_sec - 1 <= seconds && seconds <= after / 1000 / MILLISECOND);
    for (clockid_t clock = 0; clock < 8; clock++)
        SHOW(clock_gettime(clock, &exact) + clock_getres(clock, &exact));
    SHOW(clock_gettime(99, &exact));

    before = now(CLOCK_MONOTONIC);
    long busy = now(CLOCK_PROCESS_CPUTIME_ID);
    SHOW(nanosleep(&(struct timespec){0, 50 * MILLISECOND}, NULL));
    busy = now(CLOCK_PROCESS_CPUTIME_ID) - busy;
    SHOW(now(CLOCK_MONOTONIC) - before >= 50 * MILLISECOND);
    SHOW(busy < (now(CLOCK_MONOTONIC) - before) / 2);
    SHOW(nanosleep(&(struct timespec){0, 1000 * MILLISECOND}, NULL));
    SHOW(clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &(struct timespec){1, 0}, NULL));
}

/* A clock that only moves at the host's ticks gives one reading many times over. */
static void processor_time_moves_between_ticks(void)
{
    int moves = 0;
    for (long i = 0, last = now(CLOCK_PROCESS_CPUTIME_ID); i < 100; i++) {
        long reading = now(CLOCK_PROCESS_CPUTIME_ID);
        moves += reading > last;
        last = reading;
    }
    SHOW(moves > 50);
}

static void timers(void)
{
    sigset_t set;
    siginfo_t info;
    timer_t timer;
    struct itimerspec setting;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    sigprocmask(SIG_BLOCK, &set, NULL);
    struct sigevent notice = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1, .sigev_value.sival_int = 77};
    SHOW(timer_create(CLOCK_MONOTONIC, &notice, &timer));
    SHOW(timer_settime(timer, 0, &(struct itimerspec){{0, MILLISECOND}, {0, MILLISECOND}}, NULL));
    usleep(20000);
    SHOW(sigwaitinfo(&set, &info));
    SHOW(info.si_code == SI_TIMER && info.si_value.sival_int == 77 && timer_getoverrun(timer) >= 10);
    SHOW(timer_gettime(timer, &setting) + setting.it_interval.tv_nsec);
    SHOW(timer_delete(timer));
    SHOW(alarm(1000));
    SHOW(alarm(0) > 900);
}

static void overruns_stop_at_their_limit(void)
{
    sigset_t set;
    timer_t timer;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR2);
    sigprocmask(SIG_BLOCK, &set, NULL);
    struct sigevent notice = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR2};
    struct itimerspec each_nanosecond_since_1970 = {{0, 1}, {0, 1}};
    SHOW(timer_create(CLOCK_REALTIME, &notice, &timer));
    for (int i = 0; i < 16; i++)
        SHOW(timer_settime(timer, TIMER_ABSTIME, &each_nanosecond_since_1970, NULL));
    usleep(20000); /* Until the last setting has expired too. */
    SHOW(sigwaitinfo(&set, NULL));
    SHOW(timer_getoverrun(timer) == INT_MAX);
    SHOW(timer_delete(timer));
}

int main(void)
{
    clocks();
    processor_time_moves_between_ticks();
    timers();
    overruns_stop_at_their_limit();
}
