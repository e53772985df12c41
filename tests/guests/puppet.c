/*
 * A hostile guest whose every move the test chooses. It reads orders from its
 * first device, or from its input where it stands in for the library OS, and
 * answers on the console. tests/framework/puppet.py is the other end.
 */
#include <solo5.h>
#include <solo5_nabla_abi.h>

#include "jump.h"
#include "second_core.h"

enum { INFO, LOAD, STORE, HYPERCALL, JUMP, TRAP_HANDLER, SPIN, SECOND_CORE };
enum { STREAM_READ = 34, KIND_INPUT = 0x40000001 };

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
        case INFO: reply = (struct nabla_reply){(uintptr_t)&leftovers, (uintptr_t)boot}; break;
        case LOAD: reply.value = *(volatile uint64_t *)a[0]; break;
        case STORE: *(volatile uint64_t *)a[0] = a[1]; break;
        case HYPERCALL: task.calls++, reply = boot->gate(a[0], a[1], a[2], a[3], a[4]); break;
        case JUMP: reply.value = jump(a); break;
        case TRAP_HANDLER: reply = boot->gate(NABLA_SET_TRAP_HANDLER, (uintptr_t)count_ticks, 0, 0, 0); break;
        case SPIN: reply.value = spin(boot, traps + a[0], a[1], a[2]); break;
        case SECOND_CORE: reply.value = start_second_core((struct nabla_boot_info *)boot); break;
        }
        boot->gate(NABLA_CONSOLE_WRITE, (uintptr_t)&reply, sizeof reply, 0, 0);
    }
}
