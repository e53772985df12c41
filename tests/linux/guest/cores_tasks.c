/*
 * Holds still in states whose host tasks a test counts or kills. A byte of input, or its end, leads to the next.
 *
 * cores_tasks lockstep  has two threads that spin for each other's steps. One core would need a tick for each.
 * cores_tasks single    computes in one thread.
 * cores_tasks shifts    has 40 threads that compute, then sleep, and then compute again.
 * cores_tasks threads   computes in several threads, and has a child that sleeps.
 * cores_tasks signals   does the same, and prints how many real-time signals it has had.
 * cores_tasks child     has one thread, and a child that computes in several.
 * cores_tasks waiting   does the same, and prints how the child ends.
 */
#include "cores.h"

enum { CROWD = 40, STEPS = 200000 };

static volatile int counter, resting, signals;
static pthread_barrier_t rest;

static void *work_in_shifts(void *unused)
{
    for (;;) {
        counter++;
        if (resting) {
            pthread_barrier_wait(&rest);
            pthread_barrier_wait(&rest);
        }
    }
    return unused;
}

static void shifts(void)
{
    pthread_barrier_init(&rest, NULL, CROWD + 1);
    for (int i = 0; i < CROWD; i++)
        start_thread(work_in_shifts, NULL);
    watch_it_count(&counter);
    say_and_wait("computing");
    resting = 1;
    pthread_barrier_wait(&rest);
    say_and_wait("resting");
    resting = 0;
    pthread_barrier_wait(&rest);
    watch_it_count(&counter);
    say_and_wait("computing");
}

static void *take_steps(void *first)
{
    for (int step = (long)first; step < STEPS; step += 2, counter++)
        while (counter != step)
            continue;
    return NULL;
}

static void count_signal(int number)
{
    __atomic_fetch_add(&signals, number != 0, __ATOMIC_RELAXED);
}

static void single(void)
{
    while (clock() < CLOCKS_PER_SEC / 5)
        for (int i = 0; i < 100000; i++)
            counter++;
    say_and_wait("computed");
}

int main(int count, char **words)
{
    MUST(count == 2);
    if (!strcmp(words[1], "lockstep")) {
        pthread_t other = start_thread(take_steps, (void *)1);
        take_steps(NULL);
        join_thread(other);
    } else if (!strcmp(words[1], "single")) {
        single();
    } else if (!strcmp(words[1], "shifts")) {
        shifts();
    } else if (!strcmp(words[1], "threads")) {
        CHILD(pause());
        start_counting(&counter, 3);
        say_and_wait("computing");
        watch_it_count(&counter);
        return 3;
    } else if (!strcmp(words[1], "signals")) {
        signal(SIGRTMAX - 1, count_signal);
        CHILD(pause());
        start_counting(&counter, 3);
        say_and_wait("computing");
        while (signals == 0)
            continue;
        for (clock_t end = clock() + CLOCKS_PER_SEC / 5; clock() < end;)
            watch_it_count(&counter);
        dprintf(1, "%d\n", signals);
    } else if (!strcmp(words[1], "child")) {
        counting_child(shared_words());
        say_and_wait("computing");
        return 3;
    } else {
        volatile int *shared = shared_words();
        pid_t child = counting_child(shared);
        dprintf(1, "computing\n");
        SHOW(status_of(child, 0));
        SHOW(stands_still(shared));
        say_and_wait("alone");
    }
    return 0;
}
