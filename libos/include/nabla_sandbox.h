/*
 * Sandboxed children, for a Linux program that runs on solo5-nabla's library OS. See docs/restrictions.md.
 *
 * Each call returns -1 and sets errno if it fails. On Linux itself all fail with EINVAL.
 */
#ifndef NABLA_SANDBOX_H
#define NABLA_SANDBOX_H

#include <stdint.h>
#include <sys/prctl.h>
#include <sys/types.h>
#include <unistd.h>

/* What the child finds in a range. It has a copy of private memory that no range names, and no such shared memory. */
enum nabla_memory_kind {
    NABLA_MEMORY_COPY = 1,   /* A copy. The range is private memory. */
    NABLA_MEMORY_SHARE = 2,  /* The same memory. It is part of a MAP_SHARED mapping, and starts a page. */
    NABLA_MEMORY_ZEROES = 3, /* Zeroes, in exactly these bytes. They are private and writable. */
    NABLA_MEMORY_NOTHING = 4 /* No mapping. The range starts a page. */
};

struct nabla_memory {
    const void *start;
    uint64_t size;
    uint64_t kind; /* An enum nabla_memory_kind. */
};

/* All zeroes denies no call. */
struct nabla_sandbox {
    uint64_t denied[8]; /* Bit n % 64 of word n / 64 denies call n. */
    const struct nabla_memory *memory;
    uint64_t memory_count; /* At most 1024. */
};

#define PR_NABLA_SANDBOX 0x4e534258
enum { NABLA_SANDBOX_NAME_CALLS = 1, NABLA_SANDBOX_CHECK = 2, NABLA_SANDBOX_ENTER = 3 };

/* Adds calls and groups to `denied`, as in "@open,socket" or "@all,-read". An unknown name is EINVAL. */
static inline int nabla_sandbox_deny(struct nabla_sandbox *sandbox, const char *calls)
{
    return prctl(PR_NABLA_SANDBOX, (unsigned long)NABLA_SANDBOX_NAME_CALLS, sandbox, calls, 0ul);
}

/*
 * Puts the calling process in the sandbox, for good, and resets its vector registers and its rounding.
 * A range that isn't mapped is ENOMEM, and one that doesn't suit its kind is EINVAL.
 */
static inline int nabla_sandbox_enter(const struct nabla_sandbox *sandbox)
{
    return prctl(PR_NABLA_SANDBOX, (unsigned long)NABLA_SANDBOX_ENTER, sandbox, 0ul, 0ul);
}

/* As fork(), with the child in the sandbox. A child that can't enter it exits with status 127. */
static inline pid_t nabla_sandbox_fork(const struct nabla_sandbox *sandbox)
{
    if (prctl(PR_NABLA_SANDBOX, (unsigned long)NABLA_SANDBOX_CHECK, sandbox, 0ul, 0ul) != 0)
        return -1;
    pid_t child = fork();
    if (child == 0 && nabla_sandbox_enter(sandbox) != 0)
        _exit(127);
    return child;
}

#endif
