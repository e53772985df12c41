/*
 * For programs whose threads race. Each race lasts for a time and not for a count, so it also ends on one core.
 * What is printed is how often something happened that must not.
 */
#include "children.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define PAGE 4096
#define READ_WRITE (PROT_READ | PROT_WRITE)

static atomic_int is_over;
static atomic_long wrong;

static inline long milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static inline void compute(long length)
{
    for (long end = milliseconds() + length; milliseconds() < end;)
        for (volatile int i = 0; i < 1000; i++) {
        }
}

static inline void *anonymous(size_t size, int rights)
{
    return mmap(0, size, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static inline void *repeat(void *step)
{
    while (!is_over)
        ((void (*)(void))step)();
    return 0;
}

/* Starts a thread that repeats `step`. A guest gives it a core of its own once both threads have computed. */
static inline pthread_t start_rival(void (*step)(void))
{
    pthread_t thread;
    is_over = 0;
    if (pthread_create(&thread, 0, repeat, step) != 0)
        abort();
    compute(40);
    return thread;
}

static inline void end_rival(pthread_t thread)
{
    is_over = 1;
    pthread_join(thread, 0);
}

/* Repeats both steps at once, and returns how often they have found something wrong. */
static inline long race(void (*ours)(void), void (*theirs)(void))
{
    wrong = 0;
    pthread_t rival = start_rival(theirs);
    for (long end = milliseconds() + 200; milliseconds() < end;)
        ours();
    end_rival(rival);
    return wrong;
}

static atomic_long *_Atomic asked_for;
static long asked_value, asked_delay;

/* Has `store_when_asked` store a new value there, each time after another number of turns of a loop. */
static inline long ask_for_store(atomic_long *place, long longest_delay)
{
    asked_delay = ++asked_value * 7919 % longest_delay;
    asked_for = place;
    return asked_value;
}

static inline void store_when_asked(void)
{
    if (!asked_for)
        return;
    for (volatile long turns = asked_delay; turns > 0; turns--) {
    }
    *asked_for = asked_value;
    asked_for = 0;
}

static inline void wait_for_store(void)
{
    while (asked_for) {
    }
}
