/* Threads keep their vector registers, MXCSR, FS and GS while they move between cores, in calls and at ticks. */
#include "cores.h"
#include <asm/prctl.h>
#include <sys/auxv.h>
#include <sys/syscall.h>

#define EACH(numbers, text) ".irp n," numbers "\n" text "\n.endr\n"
#define LOW "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define ALL LOW ",16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"

enum { THREADS = 5, MOVES = 20, HAS_FSGSBASE = 2 };

struct state {
    unsigned char vectors[32][64];
    unsigned long at_fs, at_gs;
    unsigned mxcsr;
};

/* Loads `in`, sets the affinity, spins, and stores `out`. */
#define ROUND_TRIP(move, kind, numbers)                                                                                \
    __asm__ volatile("ldmxcsr 2064(%[in])\n" EACH(numbers, move " 64*\\n(%[in]), %%" kind "\\n")                       \
                     "syscall; mov %[spins], %%rcx; 1: dec %%rcx; jnz 1b\n"                                            \
                     EACH(numbers, move " %%" kind "\\n, 64*\\n(%[out])") "stmxcsr 2064(%[out])\n"                     \
                     "mov %%fs:0, %%rcx; mov %%rcx, 2048(%[out]); mov %%gs:0, %%rcx; mov %%rcx, 2056(%[out])"          \
                     : "+a"(result)                                                                                    \
                     : "D"(0), "S"(sizeof *cpus), "d"(cpus), [in] "r"(in), [out] "r"(out), [spins] "r"(spins)          \
                     : "rcx", "r11", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",   \
                       "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc")

static cpu_set_t all;
static volatile int counter;

static void round_trip(const struct state *in, struct state *out, const cpu_set_t *cpus, long spins)
{
    long result = SYS_sched_setaffinity;
    if (__builtin_cpu_supports("avx512f"))
        ROUND_TRIP("vmovdqu64", "zmm", ALL);
    else if (__builtin_cpu_supports("avx"))
        ROUND_TRIP("vmovdqu", "ymm", LOW);
    else
        ROUND_TRIP("movdqu", "xmm", LOW);
    MUST(result == 0);
}

static int current_cpu(void)
{
    unsigned cpu;
    MUST(syscall(SYS_getcpu, &cpu, NULL, NULL) == 0);
    return cpu;
}

static void set_gs(unsigned long *base, int by_instruction)
{
    if (by_instruction && getauxval(AT_HWCAP2) & HAS_FSGSBASE)
        __asm__ volatile("wrgsbase %0" : : "r"(base) : "memory");
    else
        MUST(syscall(SYS_arch_prctl, ARCH_SET_GS, base) == 0);
}

static void *wander(void *number)
{
    unsigned seed = (long)number;
    size_t width = __builtin_cpu_supports("avx512f") ? 64 : __builtin_cpu_supports("avx") ? 32 : 16;
    struct state in = {.at_fs = (unsigned long)pthread_self(), .at_gs = 1000 + seed}, out;
    set_gs(&in.at_gs, seed % 2);
    for (int round = 0, moves = 0; moves < MOVES; round++) {
        for (size_t i = 0; i < (width == 64 ? 32 : 16) * width; i++)
            in.vectors[i / width][i % width] = rand_r(&seed);
        in.mxcsr = 0x1f80 | (rand_r(&seed) & 0xe000);
        memset(&out, 0, sizeof out);
        /* In odd rounds the call must move it. In even ones it is free, and may be taken by another core at a tick. */
        cpu_set_t cpus = all;
        int before = current_cpu();
        if (round % 2)
            CPU_CLR(before, &cpus);
        round_trip(&in, &out, &cpus, round % 2 ? 1 : 3000000);
        MUST(memcmp(in.vectors, out.vectors, sizeof in.vectors) == 0);
        MUST(in.mxcsr == out.mxcsr && in.at_fs == out.at_fs && in.at_gs == out.at_gs);
        moves += current_cpu() != before;
    }
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    MUST(sched_getaffinity(0, sizeof all, &all) == 0 && CPU_COUNT(&all) > 1);
    start_counting(&counter, 1);
    for (long i = 0; i < THREADS; i++)
        threads[i] = start_thread(wander, (void *)i);
    for (int i = 0; i < THREADS; i++)
        join_thread(threads[i]);
    puts("kept");
}
