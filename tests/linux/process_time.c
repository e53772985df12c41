/* Processor time: whose it is, of which kind, and which thread its timers interrupt. */
#include "children.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>

static __thread int is_worker;
static volatile int samples[2], is_over;

static void sample(int signal)
{
    (void)signal;
    samples[is_worker]++;
}

static void *compute_until_sampled(void *unused)
{
    is_worker = 1;
    while (samples[0] + samples[1] < 5) {}
    return unused;
}

static void count_samples(void)
{
    pthread_t worker;
    pthread_create(&worker, NULL, compute_until_sampled, NULL);
    pthread_join(worker, NULL);
    SHOW(samples[1] > samples[0]);
}

static void profile(int which, int number)
{
    signal(number, sample);
    setitimer(which, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL);
    count_samples();
}

static void profile_by_clock(void)
{
    timer_t timer;
    signal(SIGALRM, sample);
    timer_create(CLOCK_PROCESS_CPUTIME_ID, NULL, &timer);
    timer_settime(timer, 0, &(struct itimerspec){{0, 10000000}, {0, 10000000}}, NULL);
    count_samples();
}

static void watch_a_child(void)
{
    timer_t timer;
    clockid_t clock;
    pid_t child = CHILD(for (;;) {});
    block_signal(SIGALRM);
    clock_getcpuclockid(child, &clock);
    SHOW(timer_create(clock, NULL, &timer));
    timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 20000000}}, NULL);
    SHOW(take_signal(SIGALRM).si_code);
    kill(child, SIGKILL);
    wait(NULL);
}

static long microseconds(struct timeval time)
{
    return time.tv_sec * 1000000 + time.tv_usec;
}

static void compute(void)
{
    for (volatile int step = 0; step < 1000000; step++) {}
}

static void make_calls(void)
{
    static char buffer[1 << 20];
    syscall(SYS_getrandom, buffer, sizeof buffer, 0);
}

static int is_mostly_in_the_program(void (*work)(void))
{
    struct rusage usage;
    wait4(CHILD(while (clock() < CLOCKS_PER_SEC / 10) work()), NULL, 0, &usage);
    return microseconds(usage.ru_utime) > microseconds(usage.ru_stime);
}

static void *compute_nicely(void *used)
{
    setpriority(PRIO_PROCESS, 0, 19);
    while (!is_over) {}
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, used);
    SHOW(getpriority(PRIO_PROCESS, 0));
    return NULL;
}

static void share_one_processor(void)
{
    struct timespec own, other;
    pthread_t thread;
    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    int before = getpriority(PRIO_PROCESS, 0);
    pthread_create(&thread, NULL, compute_nicely, &other);
    do {
        compute();
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &own);
    } while (own.tv_nsec < 150000000);
    is_over = 1;
    pthread_join(thread, NULL);
    SHOW(getpriority(PRIO_PROCESS, 0) == before);
    SHOW(other.tv_sec == 0 && other.tv_nsec < own.tv_nsec / 2);
}

int main(void)
{
    struct rusage usage;
    timer_t timer;
    SHOW(status_of(CHILD(profile(ITIMER_PROF, SIGPROF)), 0));
    SHOW(status_of(CHILD(profile(ITIMER_VIRTUAL, SIGVTALRM)), 0));
    SHOW(status_of(CHILD(profile_by_clock()), 0));
    SHOW(status_of(CHILD(watch_a_child()), 0));
    SHOW(is_mostly_in_the_program(compute));
    SHOW(is_mostly_in_the_program(make_calls));
    SHOW(status_of(CHILD(share_one_processor()), 0));
    getrusage(RUSAGE_SELF, &usage);
    SHOW(usage.ru_nvcsw > 0);
    SHOW(clock_settime(CLOCK_PROCESS_CPUTIME_ID, &(struct timespec){1, 0}));
    SHOW(timer_create(CLOCK_MONOTONIC_COARSE, NULL, &timer));
    SHOW(clock_nanosleep(CLOCK_MONOTONIC_RAW, 0, &(struct timespec){0, 1}, NULL));
    return 0;
}
