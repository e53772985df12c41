/* What the files of the bindings share. None of it is exported. */
#ifndef BINDINGS_H
#define BINDINGS_H

#include "solo5_nabla.h"
#include "solo5_nabla_abi.h"

/* Hidden symbols are reached without the GOT, so they work before relocation. */
#pragma GCC visibility push(hidden)

extern const struct nabla_boot_info *nabla_boot;

static inline struct nabla_reply hypercall(enum nabla_call call, uint64_t a, uint64_t b, uint64_t c, uint64_t d)
{
    return nabla_boot->gate(call, a, b, c, d);
}

/* image.c */

struct tls_template {
    const void *data;
    size_t data_size;
    size_t size; /* With the zeroed part, and a multiple of the alignment. */
    size_t alignment;
};

void nabla_relocate(void);
uintptr_t nabla_image_start(void);
struct tls_template nabla_tls_template(void);

/* console.c */

/* Acts on the leading --solo5: words of the command line; returns the rest. */
const char *nabla_take_options(const char *command_line);
void nabla_print_banner(void);
void nabla_abort(const char *reason) __attribute__((noreturn));

#pragma GCC visibility pop

extern uintptr_t __stack_chk_guard;

#endif
