/* From the entry point to solo5_app_main(), and out again. */
#include "bindings.h"

const struct nabla_boot_info *nabla_boot;
READ_BY_DOMAINS __typeof__(nabla_gate) nabla_gate;
READ_BY_DOMAINS __typeof__(nabla_clock_gettime) nabla_clock_gettime;
READ_BY_DOMAINS uintptr_t __stack_chk_guard;

static void seed_stack_protector(void)
{
    if (solo5_entropy(&__stack_chk_guard, sizeof __stack_chk_guard) != SOLO5_R_OK)
        nabla_abort("the tender gave no entropy");
    /* A zero byte stops string functions from leaking or rewriting the canary. */
    __stack_chk_guard &= ~(uintptr_t)0xff;
}

__attribute__((noreturn, visibility("hidden"))) void nabla_start(const struct nabla_boot_info *boot)
{
    nabla_boot = boot;
    nabla_gate = boot->gate;
    nabla_clock_gettime = boot->clock_gettime;
    nabla_relocate();
    seed_stack_protector();
    nabla_start_domains();
    struct solo5_start_info info = {
        .cmdline = nabla_take_options(boot->command_line),
        .heap_start = boot->heap_start,
        .heap_size = boot->heap_size,
    };
    nabla_print_banner();
    solo5_exit(solo5_app_main(&info));
}

const struct nabla_boot_info *solo5_nabla_boot_info(void)
{
    return nabla_boot;
}

solo5_result_t solo5_entropy(void *buf, size_t size)
{
    return hypercall(NABLA_ENTROPY, (uintptr_t)buf, size, 0, 0).status;
}

void solo5_exit(int status)
{
    hypercall(NABLA_EXIT, (unsigned)status, 0, 0, 0);
    __builtin_trap();
}

void solo5_abort(void)
{
    nabla_abort("solo5_abort() was called");
}

__attribute__((noreturn)) void __stack_chk_fail(void)
{
    nabla_abort("a buffer on the stack was overrun");
}
