/* C's allocator, on the guest's heap. */
#include <stdlib.h>

#include "shim.h"

enum { ALIGNMENT = _Alignof(max_align_t) };

static void *or_enomem(void *block)
{
    if (!block)
        errno = ENOMEM;
    return block;
}

void *malloc(size_t size)
{
    return or_enomem(native_allocate(size, ALIGNMENT, false));
}

void *calloc(size_t count, size_t size)
{
    size_t total;
    return or_enomem(__builtin_mul_overflow(count, size, &total) ? NULL : native_allocate(total, ALIGNMENT, true));
}

void *aligned_alloc(size_t alignment, size_t size)
{
    if (alignment & (alignment - 1)) {
        errno = EINVAL;
        return NULL;
    }
    return or_enomem(native_allocate(size, alignment > ALIGNMENT ? alignment : ALIGNMENT, false));
}

void *realloc(void *block, size_t size)
{
    return block ? or_enomem(native_resize(block, size)) : malloc(size);
}

void free(void *block)
{
    if (block)
        native_free(block);
}

/* The names that musl uses inside. */
ALSO_NAMED(malloc, __libc_malloc);
ALSO_NAMED(calloc, __libc_calloc);
ALSO_NAMED(realloc, __libc_realloc);
ALSO_NAMED(free, __libc_free);
