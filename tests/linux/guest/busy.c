/*
 * Uses 0.4 s of processor time as its argument says, and prints that time and the clock's, in milliseconds.
 * With `forever` it fills 64 MiB, and two threads compute until the guest is killed.
 */
#include "../children.h"
#include <pthread.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <time.h>

static long enough = 400;

static long milliseconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static long used(void)
{
    struct rusage children;
    struct timeval both;
    getrusage(RUSAGE_CHILDREN, &children);
    timeradd(&children.ru_utime, &children.ru_stime, &both);
    return milliseconds(CLOCK_PROCESS_CPUTIME_ID) + both.tv_sec * 1000 + both.tv_usec / 1000;
}

static void step(void)
{
    for (volatile int turn = 0; turn < 500000; turn++) {
    }
}

static void *compute(void *nothing)
{
    while (used() < enough)
        step();
    return nothing;
}

static void ignore(int signal)
{
    (void)signal;
}

int main(int count, char **words)
{
    const char *way = words[count - 1];
    long start = milliseconds(CLOCK_MONOTONIC);
    pthread_t thread;
    if (strcmp(way, "forever") == 0) {
        static void *volatile memory;
        memset(memory = malloc(64 << 20), 1, 64 << 20);
        enough = 1L << 60;
        puts("ready");
        fflush(stdout);
    }
    if (strcmp(way, "threads") == 0 || strcmp(way, "forever") == 0)
        pthread_create(&thread, NULL, compute, NULL);
    if (strcmp(way, "signals") == 0) {
        signal(SIGALRM, ignore);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    }
    if (strcmp(way, "processes") == 0) {
        enough /= 2;
        pid_t child = CHILD(compute(NULL));
        compute(NULL);
        status_of(child, 0);
    }
    while (strcmp(way, "forks") == 0 && used() < enough)
        status_of(CHILD(step()), 0);
    compute(NULL);
    printf("%ld %ld\n", used(), milliseconds(CLOCK_MONOTONIC) - start);
}
