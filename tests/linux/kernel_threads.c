#include "check.h"
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turned = PTHREAD_COND_INITIALIZER;
static _Thread_local long own;
static long total, turn;
static volatile int flag;
static int ends[2];
static sem_t semaphore;
static pthread_t first;

static pthread_t start(void *(*work)(void *), void *argument)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, argument))
        abort();
    return thread;
}

static long join(pthread_t thread)
{
    void *result;
    pthread_join(thread, &result);
    return (long)result;
}

static void *take_turns(void *place)
{
    for (int round = 0; round < 20; round++) {
        pthread_mutex_lock(&mutex);
        while (turn % 50 != (long)place)
            pthread_cond_wait(&turned, &mutex);
        turn++, own += (long)place;
        pthread_cond_broadcast(&turned);
        pthread_mutex_unlock(&mutex);
    }
    return (void *)own;
}

static void *spin(void *reads_clock)
{
    struct timespec now;
    for (flag = 1; flag == 1;)
        if (reads_clock)
            clock_gettime(CLOCK_MONOTONIC, &now);
    return NULL;
}

static void *lock_and_end(void *lock)
{
    return (void *)(long)pthread_mutex_lock(lock);
}

static void *add_under(void *lock)
{
    for (int i = 0; i < 100; i++) {
        pthread_mutex_lock(lock);
        long before = total;
        sched_yield();
        total = before + 1;
        pthread_mutex_unlock(lock);
    }
    return NULL;
}

static void clean_up(void *unused)
{
    (void)unused;
    flag = 42;
}

static void *read_for_ever(void *unused)
{
    char byte;
    pthread_cleanup_push(clean_up, NULL);
    while (read(ends[0], &byte, 1) == 1)
        sem_post(&semaphore);
    pthread_cleanup_pop(0);
    return unused;
}

static void note_thread(int signal)
{
    (void)signal;
    flag = pthread_equal(pthread_self(), first) ? 1 : 2;
    sem_post(&semaphore);
}

static void *wait_on_word(void *word)
{
    return (void *)syscall(SYS_futex, word, 0, 0, NULL);
}

static void *outlive(void *unused)
{
    SHOW(join(first));
    start(spin, NULL);
    exit(0);
    return unused;
}

static void locks(void)
{
    pthread_mutexattr_t kind;
    pthread_mutex_t lock;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT);
    SHOW(pthread_mutex_init(&lock, &kind));
    total = 0;
    pthread_t other = start(add_under, &lock);
    add_under(&lock);
    join(other);
    SHOW(total);

    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&lock, &kind);
    join(start(lock_and_end, &lock));
    SHOW(pthread_mutex_lock(&lock) == EOWNERDEAD);
    SHOW(pthread_mutex_consistent(&lock) + pthread_mutex_unlock(&lock));
    SHOW(sem_timedwait(&semaphore, &(struct timespec){1, 0}));

    int file = memfd_create("words", 0);
    ftruncate(file, 4096);
    int *here = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    int *there = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    SHOW(syscall(SYS_futex, here, 0, 1, NULL));
    SHOW(syscall(SYS_futex, here, 0, 0, &(struct timespec){0, 1000}));
    other = start(wait_on_word, here);
    while (syscall(SYS_futex, there, 1, 1) == 0)
        sched_yield();
    SHOW(join(other));
}

int main(void)
{
    first = pthread_self();
    sem_init(&semaphore, 0, 0);
    pthread_t threads[50];
    for (long i = 0; i < 50; i++)
        threads[i] = start(take_turns, (void *)i);
    for (int i = 0; i < 50; i++)
        total += join(threads[i]);
    SHOW(total);
    for (long reads_clock = 0; reads_clock < 2; reads_clock++) {
        pthread_t spinner = start(spin, (void *)reads_clock);
        while (flag != 1)
            ;
        flag = 0;
        SHOW(join(spinner));
    }
    locks();

    /* One reader sleeps in the call while the other makes its site hot. */
    pipe(ends);
    pthread_t reader = start(read_for_ever, NULL);
    usleep(1000);
    for (int i = 0; i < 200; i++)
        read(-1, &total, 1);
    SHOW(write(ends[1], "x", 1) + sem_wait(&semaphore));
    signal(SIGUSR1, note_thread);
    SHOW(pthread_kill(reader, SIGUSR1) + sem_wait(&semaphore) + flag);
    /* Any thread that doesn't block it may take a signal to the process, so only the reader is left to. */
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    flag = 0;
    SHOW(kill(getpid(), SIGUSR1) + sem_wait(&semaphore) + flag);
    SHOW(pthread_cancel(reader) + (join(reader) == (long)PTHREAD_CANCELED));
    SHOW(flag);

    start(outlive, NULL);
    pthread_exit((void *)5);
}
