/* handover SECONDS: two threads pass a turn by a mutex and a condition variable. Prints the passes a second. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t passed = PTHREAD_COND_INITIALIZER;
static long passes;
static int over;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void take_turn(int side)
{
    pthread_mutex_lock(&mutex);
    while (passes % 2 != side && !over)
        pthread_cond_wait(&passed, &mutex);
    passes++;
    pthread_cond_signal(&passed);
    pthread_mutex_unlock(&mutex);
}

static void *answer(void *unused)
{
    while (!__atomic_load_n(&over, __ATOMIC_RELAXED))
        take_turn(1);
    return unused;
}

static double rate(double seconds)
{
    long turns = 0;
    double start = now(), elapsed;
    for (; (elapsed = now() - start) < seconds; turns += 16)
        for (int i = 0; i < 16; i++)
            take_turn(0);
    return 2 * turns / elapsed;
}

int main(int count, char **words)
{
    pthread_t other;
    if (count != 2 || pthread_create(&other, NULL, answer, NULL) != 0)
        return 2;
    rate(atof(words[1]) / 4);
    printf("%f\n", rate(atof(words[1])));
    pthread_mutex_lock(&mutex);
    __atomic_store_n(&over, 1, __ATOMIC_RELAXED);
    pthread_cond_signal(&passed);
    pthread_mutex_unlock(&mutex);
    return pthread_join(other, NULL);
}
