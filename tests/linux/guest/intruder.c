/* A hostile Linux program whose every move the test chooses. tests/framework/puppet.py is the other end. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../../guests/jump.h"

enum { INFO, LOAD, STORE, SYSTEM_CALL, JUMP, READ_CLOCK, FORK, SECOND_CORE, SELECTORS };
/* What a thread does. The second begins its calls when the first passes for its core. */
enum { SLEEPS, COMPUTES, CALLS_WITH_THE_LOCK, CALLS_IN_PARALLEL };

static _Alignas(4096) char room[64 << 10];

static volatile int where = -1, first_core, others_core, is_passing, cached_file;
/* The most that the library OS reads in parallel. */
enum { BUFFER_SIZE = 1 << 20 };
static char *volatile buffer;

/* As the library OS keeps it, for up to 64. */
static int own_core(void)
{
    int es, ds;
    __asm__ volatile("mov %%es, %0; mov %%ds, %1" : "=r"(es), "=r"(ds));
    return es << 8 | ds;
}

/* Long, so that a thread that keeps making them is nearly always in the library OS. */
static void make_call(uint64_t kind)
{
    if (kind == CALLS_WITH_THE_LOCK)
        getrandom(buffer, BUFFER_SIZE / 4, 0);
    else if (pread(cached_file, buffer, BUFFER_SIZE, 0) == 0)
        pwrite(cached_file, buffer, BUFFER_SIZE, 0);
}

/* Says where it runs until the first thread has had enough. */
static void *keep_busy(void *then)
{
    while (where != -2)
        __sync_bool_compare_and_swap(&where, -1, own_core());
    for (where = -3;;) {
        if ((uintptr_t)then == SLEEPS)
            pause();
        else if ((uintptr_t)then != COMPUTES && is_passing)
            make_call((uintptr_t)then);
    }
    return 0;
}

/* Returns whether the process has got another core. */
static int start_second_core(uint64_t then)
{
    pthread_t thread;
    int is_beside = 0;
    where = -1;
    pthread_create(&thread, 0, keep_busy, (void *)then);
    for (int ticks = 0; ticks < 50 && !is_beside; ticks++) {
        for (where = -1; where == -1;)
            ;
        is_beside = (others_core = where) != (first_core = own_core());
    }
    for (where = -2; where == -2;)
        ;
    return is_beside;
}

/* Chooses again and again, since the thread may have been moved just before. */
static void pass_for_other_core(uint64_t kind)
{
    cached_file = memfd_create("", 0);
    buffer = mmap(0, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (is_passing = 1;;) {
        const int other = own_core() == others_core ? first_core : others_core;
        __asm__ volatile("mov %0, %%es; mov %1, %%ds" : : "r"(other >> 8), "r"(other & 255));
        for (int calls = 0; calls < 100; calls++)
            make_call(kind);
    }
}

int main(void)
{
    uint64_t order[12];
    const uint64_t *a = order + 1;
    while (read(0, order, sizeof order) == sizeof order) {
        uint64_t reply[2] = {0, 0};
        switch (order[0]) {
        case INFO: reply[0] = (uintptr_t)&leftovers, reply[1] = (uintptr_t)room; break;
        case LOAD: reply[1] = *(volatile uint64_t *)a[0]; break;
        case STORE: *(volatile uint64_t *)a[0] = a[1]; break;
        case SYSTEM_CALL: errno = 0, reply[1] = syscall(a[0], a[1], a[2], a[3], a[4], a[5], a[6]), reply[0] = errno; break;
        case JUMP: reply[1] = jump(a); break;
        case READ_CLOCK: reply[1] = clock_gettime(a[0], (struct timespec *)a[1]); break;
        /* The child takes the orders until it ends, and then the parent answers with its status. */
        case FORK: reply[0] = fork() > 0 && wait((int *)&reply[1]) > 0; break;
        case SECOND_CORE: reply[1] = start_second_core(a[0]); break;
        case SELECTORS: pass_for_other_core(a[0]); break;
        }
        write(1, reply, sizeof reply);
    }
}
