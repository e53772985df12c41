/* A call, a signal and a change of thread leave every register as it was, before and after the site is patched. */
#include "check.h"
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/time.h>

#define EACH(numbers, text) ".irp n," numbers "\n" text "\n.endr\n"
#define VECTORS "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define GENERAL "8,9,10,12,13,14,15"

struct state {
    unsigned long vectors[16][4], general[16], red_zone, flags;
    unsigned mxcsr;
};

/* Loads `in`, runs `middle`, and stores `out`. */
#define ROUND_TRIP(middle, in, out)                                                                                    \
    __asm__ volatile("sub $256, %%rsp; ldmxcsr 656(%0); mov 640(%0), %%rax; mov %%rax, -16(%%rsp)\n"                   \
                     EACH(VECTORS, "vmovdqu 32*\\n(%0), %%ymm\\n") EACH(GENERAL, "mov 512+8*\\n(%0), %%r\\n")          \
                     "push 648(%0); popf\n" middle "\npushf; pop 648(%1); andq $0xcd5, 648(%1); cld\n"                 \
                     EACH(VECTORS, "vmovdqu %%ymm\\n, 32*\\n(%1)") EACH(GENERAL, "mov %%r\\n, 512+8*\\n(%1)")          \
                     "stmxcsr 656(%1); mov -16(%%rsp), %%rax; mov %%rax, 640(%1); add $256, %%rsp"                     \
                     :                                                                                                 \
                     : "D"(in), "S"(out)                                                                               \
                     : "rax", "rcx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",     \
                       "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13",     \
                       "xmm14", "xmm15", "memory", "cc")

static void scramble(int signal)
{
    (void)signal;
    __asm__ volatile("vzeroall");
}

static void *count_changes(void *seed)
{
    long changes = 0;
    unsigned state = (long)seed;
    for (int round = 0; round < 300; round++) {
        struct state in, out;
        for (size_t i = 0; i < sizeof in; i++)
            ((char *)&in)[i] = rand_r(&state);
        in.flags &= 0xcd5;
        in.mxcsr = 0x1f80 | (in.mxcsr & 0x6000);
        memcpy(&out, &in, sizeof in);
        memset(out.vectors, 0, sizeof out.vectors);
        if (round % 10)
            ROUND_TRIP("mov $24, %%eax; syscall", &in, &out);
        else
            ROUND_TRIP("mov $500000, %%ecx; 1: loop 1b", &in, &out);
        changes += memcmp(&in, &out, sizeof in) != 0;
    }
    return (void *)changes;
}

/* The call's `cmp` can also be reached by a jump, so its site must stay as it is. */
static long call_or_jump(long jumps)
{
    long result = SYS_sched_yield;
    __asm__ volatile("test %1, %1; jnz 1f; syscall; 1: cmp $-4096, %%rax" : "+a"(result) : "D"(jumps) : "rcx", "r11");
    return result;
}

int main(void)
{
    long sum = 0;
    for (int i = 0; i < 300; i++)
        sum += call_or_jump(i % 2);
    SHOW(sum);
    if (!SHOW(__builtin_cpu_supports("avx") != 0))
        return 0;
    signal(SIGALRM, scramble);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    pthread_t other;
    void *changes;
    pthread_create(&other, NULL, count_changes, (void *)1);
    long own_changes = (long)count_changes((void *)2);
    pthread_join(other, &changes);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
    SHOW(own_changes);
    SHOW(changes);
}
