/* A hostile Linux program whose every move the test chooses. tests/framework/puppet.py is the other end. */
#include <errno.h>
#include <pthread.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../../guests/jump.h"

enum { INFO, LOAD, STORE, SYSTEM_CALL, JUMP, READ_CLOCK, FORK, SECOND_CORE, SELECTORS };

static _Alignas(4096) char room[64 << 10];

static volatile int where = -1, first_core, others_core;

/* As the library OS keeps it, for up to 64. */
static int own_core(void)
{
    int es, ds;
    __asm__ volatile("mov %%es, %0; mov %%ds, %1" : "=r"(es), "=r"(ds));
    return es << 8 | ds;
}

/* Says where it runs until the first thread has had enough, and then sleeps or computes. */
static void *keep_busy(void *computes)
{
    while (where != -2)
        __sync_bool_compare_and_swap(&where, -1, own_core());
    for (where = -3; *(void *volatile *)&computes;)
        ;
    pause();
    return 0;
}

/* Returns whether the process has got another core. */
static int start_second_core(uint64_t computes)
{
    pthread_t thread;
    int is_beside = 0;
    where = -1;
    pthread_create(&thread, 0, keep_busy, (void *)computes);
    for (int ticks = 0; ticks < 50 && !is_beside; ticks++) {
        for (where = -1; where == -1;)
            ;
        is_beside = (others_core = where) != (first_core = own_core());
    }
    for (where = -2; where == -2;)
        ;
    return is_beside;
}

/* The order has woken the other core too. If that is awake when it is passed for, it may die with the kernel lock. */
static void let_other_core_fall_asleep(void)
{
    struct timespec start, now;
    clock_gettime(CLOCK_MONOTONIC, &start);
    do
        clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - start.tv_sec) * 1000 + (now.tv_nsec - start.tv_nsec) / 1000000 < 200);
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
        /* Passes for the other of the two cores. */
        case SELECTORS:
            let_other_core_fall_asleep();
            /* This thread may have moved there since. */
            if (own_core() == others_core)
                others_core = first_core;
            __asm__ volatile("mov %0, %%es; mov %1, %%ds" : : "r"(others_core >> 8), "r"(others_core & 255));
            break;
        }
        write(1, reply, sizeof reply);
    }
}
