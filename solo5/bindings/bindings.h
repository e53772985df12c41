/* What the files of the bindings share. None of it is exported. */
#ifndef BINDINGS_H
#define BINDINGS_H

#include "solo5_domain.h"
#include "solo5_nabla.h"
#include "solo5_nabla_abi.h"

/* Hidden symbols are reached without the GOT, so they work before relocation. */
#pragma GCC visibility push(hidden)

/* Goes before a variable that domains may read. */
#define READ_BY_DOMAINS __attribute__((section(".solo5.common")))

extern const struct nabla_boot_info *nabla_boot;
/* Copied from the boot information, which is closed to domains since it holds the command line. */
extern __typeof__(*nabla_boot->gate) *nabla_gate;
extern __typeof__(*nabla_boot->clock_gettime) *nabla_clock_gettime;

static inline struct nabla_reply hypercall(enum nabla_call call, uint64_t a, uint64_t b, uint64_t c, uint64_t d)
{
    return nabla_gate(call, a, b, c, d);
}

/* image.c */

struct tls_template {
    const void *data;
    size_t data_size;
    size_t size; /* With the zeroed part, and a multiple of the alignment. */
    size_t alignment;
};

/* Leaves out the domains' data, which each relocates itself. */
void nabla_relocate(void);
void nabla_relocate_range(uintptr_t start, uintptr_t end);
uintptr_t nabla_image_start(void);
struct tls_template nabla_tls_template(void);

/* domain.c and domain_wipe.S */

void nabla_start_domains(void);
/* Calls one of the bindings' own functions in the domain. Returns 0 if that fails. */
uint64_t nabla_run_inside(struct solo5_domain *domain, void (*function)(void), uint64_t a, uint64_t b);
void nabla_wipe(void *start, size_t size);

/* console.c */

/* Acts on the leading --solo5: words of the command line; returns the rest. */
const char *nabla_take_options(const char *command_line);
void nabla_print_banner(void);
void nabla_abort(const char *reason) __attribute__((noreturn));

#pragma GCC visibility pop

extern uintptr_t __stack_chk_guard;

#endif
