/*
 * Thread-local storage, as the x86-64 ELF ABI lays it out: the variables end
 * at the thread pointer, and a control block starts there.
 */
#include "bindings.h"

struct control_block {
    struct control_block *self;
    uintptr_t unused[4];
    /* Code that was compiled for Linux reads its canary at %fs:0x28. */
    uintptr_t stack_guard;
};

static size_t pointer_alignment(const struct tls_template *template)
{
    return template->alignment > sizeof(uintptr_t) ? template->alignment : sizeof(uintptr_t);
}

size_t solo5_tls_size(void)
{
    struct tls_template template = nabla_tls_template();
    /* The slack lets the caller's block have any alignment. */
    return template.size + pointer_alignment(&template) - 1 + sizeof(struct control_block);
}

uintptr_t solo5_tls_tp_offset(uintptr_t tls)
{
    struct tls_template template = nabla_tls_template();
    size_t alignment = pointer_alignment(&template);
    return (tls + template.size + alignment - 1) & -alignment;
}

solo5_result_t solo5_tls_init(uintptr_t tls)
{
    if (tls == 0)
        return SOLO5_R_EINVAL;
    struct tls_template template = nabla_tls_template();
    struct control_block *control = (struct control_block *)solo5_tls_tp_offset(tls);
    char *variables = (char *)control - template.size;
    const char *data = template.data;
    for (size_t i = 0; i < template.size; i++)
        variables[i] = i < template.data_size ? data[i] : 0;
    *control = (struct control_block){.self = control, .stack_guard = __stack_chk_guard};
    return SOLO5_R_OK;
}

solo5_result_t solo5_set_tls_base(uintptr_t base)
{
    /* wrfsbase faults on an address that isn't canonical, and the upper half is the kernel's. */
    if (base >> 47)
        return SOLO5_R_EINVAL;
    __asm__ volatile("wrfsbase %0" : : "r"(base) : "memory");
    return SOLO5_R_OK;
}
