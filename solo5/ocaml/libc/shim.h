/* What the files of the shim share. */
#ifndef SHIM_H
#define SHIM_H

#include <errno.h>
#include <solo5.h>

/* In native/src/heap.rs. An allocation gives NULL when the heap is full. */
void native_give_heap(uintptr_t start, size_t size);
void *native_allocate(size_t size, size_t alignment, bool zeroed);
void *native_resize(void *block, size_t size);
void native_free(void *block);

extern solo5_time_t shim_start_time;

#define ALSO_NAMED(function, name) extern __typeof__(function) name __attribute__((alias(#function)))

static inline int fail_with(int error)
{
    errno = error;
    return -1;
}

#endif
