/* A second core for the puppet, where it stands in for the library OS. solo5/abi/src/cores.rs has the contract. */
#include <solo5.h>
#include <solo5_nabla_abi.h>

enum { PROTECT = 33, SHARE = 55, START = 56, DECLINE = 57 };
enum { TRAP_STACK_SIZE = 64 << 10, TICK = 26, CORES_IN_BOOT_INFO = 144 };
/* What the second core does, with the words `at`, `first` and `second` of its task. */
enum { NAP, SLEEP_IN_THE_GATE, FLIP_A_WORD, OPEN_AND_WRITE, KEEP_WRITING, KEEP_CALLING, END };

/* The test reads and writes this. */
volatile struct {
    uint64_t kind, at, first, second;
    /* The hypercalls that the first core has been ordered to make, the second's turns, and the kind of its last. */
    uint64_t calls, turns, begun;
    /* If set, the next report of a fault is never made: the puppet answers, and goes on taking orders. */
    uint64_t takes_over_report;
    void (*code)(void);
} task;

static struct nabla_reply (*cores_gate)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
static struct { uint64_t token, entry, handler, trap_stacks, gate; } sharing;
static _Alignas(64) char trap_stacks[2][TRAP_STACK_SIZE];

static struct nabla_reply call_as(uint64_t core, uint64_t call, uint64_t a, uint64_t b, uint64_t c, uint64_t d)
{
    return cores_gate(core << 32 | call, a, b, c, d, sharing.token);
}

static struct nabla_reply first_cores_gate(uint64_t call, uint64_t a, uint64_t b, uint64_t c, uint64_t d)
{
    return call_as(0, call, a, b, c, d);
}

static uint64_t core_count;

static struct nabla_reply reporters_gate(uint64_t call, uint64_t a, uint64_t b, uint64_t c, uint64_t d)
{
    if (task.takes_over_report) {
        task.takes_over_report = 0;
        ((struct nabla_boot_info *)solo5_nabla_boot_info())->gate = reporters_gate;
        reporters_gate(NABLA_CONSOLE_WRITE, (uintptr_t) "I am the report.", 16, 0, 0);
        solo5_app_main(0);
    }
    return call_as(core_count, call, a, b, c, d);
}

_Noreturn static void run_second_core(void)
{
    for (;; task.turns++) {
        const uint64_t kind = task.kind, calls = task.calls;
        volatile uint64_t *word = (uint64_t *)task.at;
        switch (task.begun = kind) {
        case NAP: call_as(1, NABLA_POLL, 1000000, -1, 0, 0); break;
        case SLEEP_IN_THE_GATE: call_as(1, NABLA_POLL, -1, -1, 0, 0); break;
        case FLIP_A_WORD: *word = task.turns & 1 ? task.first : task.second; break;
        case KEEP_WRITING: *word = task.first; break;
        case END: call_as(1, NABLA_EXIT, 0, 0, 0, 0); break;
        case KEEP_CALLING:
            if (call_as(1, NABLA_ENTROPY, task.at, 8, 0, 0).status != SOLO5_R_OK)
                solo5_abort();
            break;
        /* A little after the first core has begun its next hypercall. */
        case OPEN_AND_WRITE:
            while (calls == task.calls)
                ;
            call_as(1, NABLA_POLL, 1000000, -1, 0, 0);
            if (task.second)
                call_as(1, PROTECT, task.at, 4096, 3, 0);
            task.kind = NAP;
            *word = task.first;
            break;
        }
    }
}

/* rdi = the registers of a frame. It leaves out the upper halves of the vector registers, which the puppet never uses. */
_Noreturn void resume(uint64_t *registers);
/* Calls a function at the top of the second core's trap stack. */
_Noreturn void start_again(void (*function)(void), void *stack_top);
__asm__(".text\n"
        "resume: mov 184(%rdi), %rax\n fxrstor (%rax)\n"
        "  push $0x2b\n push 120(%rdi)\n push 136(%rdi)\n push $0x33\n push 128(%rdi)\n"
        "  mov %rdi, %rcx\n .set at, 0\n"
        "  .irp r, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx\n"
        "  mov at(%rcx), %\\r\n .set at, at + 8\n .endr\n"
        "  iretq\n"
        "start_again: mov %rsi, %rsp\n call *%rdi\n");

/* The second core passes over its faults. The first is ended by them. */
_Noreturn static void on_trap_of_core(uint64_t *trap)
{
    const int signal = *(int *)&trap[39];
    if (signal == TICK || signal == 0)
        resume(trap + 6);
    if ((char *)trap < trap_stacks[1])
        call_as(0, DECLINE, (uintptr_t)trap, 0, 0, 0);
    task.turns++;
    start_again(run_second_core, trap_stacks[1] + TRAP_STACK_SIZE);
}

/* Returns the address of the task, or 0 if the tender offers one core only. */
static uint64_t start_second_core(struct nabla_boot_info *boot)
{
    const uint64_t *cores = (uint64_t *)((char *)boot + CORES_IN_BOOT_INFO);
    if (!(core_count = cores[0]))
        return 0;
    cores_gate = (__typeof__(cores_gate))cores[1];
    sharing = (__typeof__(sharing)){77, 0, (uintptr_t)on_trap_of_core, (uintptr_t)trap_stacks, (uintptr_t)reporters_gate};
    boot->gate(SHARE, (uintptr_t)&sharing, 0, 0, 0);
    boot->gate = first_cores_gate;
    task.code = run_second_core;
    return call_as(0, START, 1, (uintptr_t)run_second_core, 0, 0).status == SOLO5_R_OK ? (uintptr_t)&task : 0;
}
