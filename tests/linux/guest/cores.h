/* For programs whose threads compute on several cores. */
#include "../children.h"
#include <pthread.h>
#include <sched.h>
#include <time.h>

#define MUST(...) \
    ((__VA_ARGS__) ? (void)0 : (dprintf(2, "line %d: %s (%m)\n", __LINE__, #__VA_ARGS__), _exit(99)))

static inline pthread_t start_thread(void *(*body)(void *), void *argument)
{
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, body, argument) == 0);
    return thread;
}

static inline void *join_thread(pthread_t thread)
{
    void *result;
    MUST(pthread_join(thread, &result) == 0);
    return result;
}

static inline void *count_for_ever(void *counter)
{
    for (;;)
        __atomic_fetch_add((int *)counter, 1, __ATOMIC_RELAXED);
    return NULL;
}

static inline long nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/*
 * Computes until another thread is seen to run at the same time. A busy host may keep both on one of its cores, so many
 * ticks of waiting do as well.
 */
static inline void watch_it_count(volatile int *counter)
{
    long end = nanoseconds() + 100000000;
    for (int changes = 0; changes < 10000 && (changes < 3 || nanoseconds() < end); changes++)
        for (int before = *counter; *counter == before;)
            continue;
}

static inline void start_counting(volatile int *counter, int threads)
{
    while (threads--)
        start_thread(count_for_ever, (void *)counter);
    watch_it_count(counter);
}

/* Returns once the child's threads count on several cores. */
static inline pid_t counting_child(volatile int *shared)
{
    int ready[2];
    MUST(pipe(ready) == 0);
    pid_t child = CHILD(start_counting(shared, 3), write(ready[1], "", 1), pause());
    MUST(read(ready[0], &(char){0}, 1) == 1);
    return child;
}

/* For several ticks. */
static inline int stands_still(volatile int *counter)
{
    int before = *counter;
    usleep(20000);
    return *counter == before;
}

static inline void say_and_wait(const char *word)
{
    dprintf(1, "%s\n", word);
    read(0, &(char){0}, 1);
}
