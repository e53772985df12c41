/* A jump to anywhere with any registers, for the hostile guests that tests/framework/puppet.py drives. */
#include <stdint.h>

extern const char landing[];

/* The test reads and writes this, by the offsets that the assembly uses. */
struct {
    /*
     * All the general registers but rsp and r11, then xmm0 to xmm15, as they were
     * when the last jump came back. Before the first, the address that it comes back to.
     */
    uint64_t registers[14 + 32];
    /* An address to read as soon as a jump is back, or 0, and what was there. */
    uint64_t probe, probed;
    /* Unless 0: flags and the controls of SSE and x87 to jump with. The controls are stored here again afterwards. */
    uint32_t flags;
    uint16_t sse_control[2], x87_control[4];
    /* Words to store just before a jump, up to the first address that is 0. */
    struct { uint64_t *address, value; } staged[5];
} leftovers = {.registers = {(uintptr_t)landing}};
uint64_t saved_stack;

/* rdi = target, rax, rcx, rdx, rsi, rdi, r8, r9, r10, rbx, and rsp or 0. The target may return. */
uint64_t jump_now(const uint64_t *registers);
__asm__(".text\n"
        "jump_now:\n"
        "  .irp r, rbx, rbp, r12, r13, r14, r15\n push %\\r\n .endr\n"
        "  mov %rsp, saved_stack(%rip)\n"
        "  mov leftovers + 384(%rip), %eax\n test %eax, %eax\n jz 1f\n"
        "  push %rax\n popfq\n ldmxcsr leftovers + 388(%rip)\n fldcw leftovers + 392(%rip)\n"
        "1:lea landing(%rip), %rax\n push %rax\n"
        "  mov %rdi, %rbp\n"
        "  cmpq $0, 80(%rbp)\n je 1f\n mov 80(%rbp), %rsp\n"
        "1:.set at, 8\n"
        "  .irp r, rax, rcx, rdx, rsi, rdi, r8, r9, r10, rbx\n mov at(%rbp), %\\r\n .set at, at + 8\n .endr\n"
        "  jmp *(%rbp)\n"
        "landing: mov saved_stack(%rip), %rsp\n"
        "  push $0\n popfq\n stmxcsr leftovers + 388(%rip)\n fnstcw leftovers + 392(%rip)\n"
        "  .set at, 0\n"
        "  .irp r, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r12, r13, r14, r15\n"
        "  mov %\\r, leftovers + at(%rip)\n .set at, at + 8\n .endr\n"
        "  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
        "  movups %xmm\\n, leftovers + at(%rip)\n .set at, at + 16\n .endr\n"
        "  .irp r, r15, r14, r13, r12, rbp, rbx\n pop %\\r\n .endr\n"
        "  ret\n");

static uint64_t jump(const uint64_t *registers)
{
    for (int i = 0; leftovers.staged[i].address; i++)
        *leftovers.staged[i].address = leftovers.staged[i].value;
    uint64_t result = jump_now(registers);
    if (leftovers.probe)
        leftovers.probed = *(volatile uint64_t *)leftovers.probe;
    return result;
}
