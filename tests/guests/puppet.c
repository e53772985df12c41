/*
 * A hostile guest whose every move the test chooses. It reads orders from its
 * first device, or from its input where it stands in for the library OS, and
 * answers on the console. tests/framework/puppet.py is the other end.
 */
#include <solo5.h>
#include <solo5_nabla_abi.h>

enum { INFO, LOAD, STORE, HYPERCALL, JUMP, TRAP_HANDLER, SPIN };
enum { STREAM_READ = 34, KIND_INPUT = 0x40000001 };

/*
 * All the general registers but rsp and r11, then xmm0 to xmm15, as they were
 * when the last jump came back. Before the first, the address that it comes back to.
 */
extern const char landing[];
uint64_t leftovers[14 + 32] = {(uintptr_t)landing};
uint64_t saved_stack;

/* rdi = target, rax, rcx, rdx, rsi, rdi, r8, r9, r10, rbx, and rsp or 0. The target may return. */
uint64_t jump(const uint64_t *registers);
__asm__(".text\n"
        "jump:\n"
        "  .irp r, rbx, rbp, r12, r13, r14, r15\n push %\\r\n .endr\n"
        "  mov %rsp, saved_stack(%rip)\n"
        "  lea landing(%rip), %rax\n push %rax\n"
        "  mov %rdi, %rbp\n"
        "  cmpq $0, 80(%rbp)\n je 1f\n mov 80(%rbp), %rsp\n"
        "1:.set at, 8\n"
        "  .irp r, rax, rcx, rdx, rsi, rdi, r8, r9, r10, rbx\n mov at(%rbp), %\\r\n .set at, at + 8\n .endr\n"
        "  jmp *(%rbp)\n"
        "landing: mov saved_stack(%rip), %rsp\n"
        "  .set at, 0\n"
        "  .irp r, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r12, r13, r14, r15\n"
        "  mov %\\r, leftovers + at(%rip)\n .set at, at + 8\n .endr\n"
        "  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
        "  movups %xmm\\n, leftovers + at(%rip)\n .set at, at + 16\n .endr\n"
        "  .irp r, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n .endr\n"
        "  ret\n");

static volatile uint64_t traps;

static bool count_ticks(int signal, int code, void *registers)
{
    (void)code, (void)registers;
    traps++;
    return signal == 26;
}

/* Whether any word of the range shares its upper half with the secret. */
static bool holds(const volatile uint64_t *words, size_t count, uint64_t secret)
{
    for (size_t i = 0; i < count; i++) {
        if (words[i] >> 32 == secret >> 32 || words[i] >> 32 == (uint32_t)secret)
            return true;
    }
    return false;
}

/*
 * Makes hypercalls until its handler has had that many signals, and after each
 * looks for the secret in the top of the signal stack. Returns whether it found it.
 */
static uint64_t spin(const struct nabla_boot_info *boot, uint64_t until, uint64_t top, uint64_t secret)
{
    for (uint64_t turn = 0; traps < until; turn++) {
        if (boot->gate(NABLA_CLOCK, NABLA_CLOCK_MONOTONIC, 0, 0, 0).status != SOLO5_R_OK)
            solo5_abort();
        if (turn % 64 == 0 && holds((const volatile uint64_t *)top - 1024, 1024, secret))
            return true;
    }
    return false;
}

int solo5_app_main(const struct solo5_start_info *start)
{
    const struct nabla_boot_info *boot = solo5_nabla_boot_info();
    uint64_t source = 1, call = NABLA_NET_READ;
    (void)start;
    for (uint64_t handle = 1; handle < boot->manifest->entries; handle++) {
        if (boot->manifest->devices[handle].kind == KIND_INPUT)
            source = handle, call = STREAM_READ;
    }
    for (;;) {
        uint64_t order[12];
        const uint64_t *a = order + 1;
        struct nabla_reply reply;
        while ((reply = boot->gate(call, source, (uintptr_t)order, sizeof order, 0)).status == SOLO5_R_AGAIN)
            boot->gate(NABLA_POLL, 1000000000000, ~(1ull << source), 0, 0);
        if (reply.status != SOLO5_R_OK || reply.value != sizeof order)
            return SOLO5_EXIT_SUCCESS;

        reply = (struct nabla_reply){0, 0};
        switch (order[0]) {
        case INFO: reply = (struct nabla_reply){(uintptr_t)leftovers, (uintptr_t)boot}; break;
        case LOAD: reply.value = *(volatile uint64_t *)a[0]; break;
        case STORE: *(volatile uint64_t *)a[0] = a[1]; break;
        case HYPERCALL: reply = boot->gate(a[0], a[1], a[2], a[3], a[4]); break;
        case JUMP: reply.value = jump(a); break;
        case TRAP_HANDLER: reply = boot->gate(NABLA_SET_TRAP_HANDLER, (uintptr_t)count_ticks, 0, 0, 0); break;
        case SPIN: reply.value = spin(boot, traps + a[0], a[1], a[2]); break;
        }
        solo5_console_write((const char *)&reply, sizeof reply);
    }
}
