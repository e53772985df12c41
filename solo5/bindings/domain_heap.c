/*
 * A domain's heap: the first free block that fits, from a list in order of address.
 * C and Rust in one domain share it. A heap that is all zeroes is an empty one.
 */
#include "bindings.h"

/* Stands before each block, and its size counts it. */
struct block {
    size_t size;
    struct block *next; /* While it is free. */
};

enum { UNIT = sizeof(struct block) };

/* The list's head is the heap's first unit. */
static struct block *free_list(void)
{
    struct solo5_domain *domain = solo5_domain_current();
    if (!domain)
        return NULL;
    struct block *head = (struct block *)domain->placement.heap;
    if (head->size == 0) {
        head[0] = (struct block){UNIT, &head[1]};
        head[1] = (struct block){domain->heap_size - UNIT, NULL};
    }
    return head;
}

static struct block *after(struct block *block, size_t bytes)
{
    return (struct block *)((char *)block + bytes);
}

/* Makes two free blocks of one, and returns the second. */
static struct block *split(struct block *block, size_t size)
{
    struct block *rest = after(block, size);
    *rest = (struct block){block->size - size, block->next};
    *block = (struct block){size, rest};
    return rest;
}

void *solo5_domain_aligned_alloc(size_t alignment, size_t size)
{
    if (size > SIZE_MAX / 4 || alignment > SIZE_MAX / 4 || alignment == 0 || (alignment & (alignment - 1)))
        return NULL;
    size = (size + 2 * UNIT - 1) / UNIT * UNIT;
    for (struct block *before = free_list(), *block; before && (block = before->next); before = block) {
        size_t gap = -(uintptr_t)(block + 1) & (alignment - 1);
        if (block->size < gap + size)
            continue;
        if (gap)
            block = split(before = block, gap);
        if (block->size > size)
            split(block, size);
        before->next = block->next;
        return block + 1;
    }
    return NULL;
}

static void join_with_next(struct block *block)
{
    if (after(block, block->size) == block->next)
        *block = (struct block){block->size + block->next->size, block->next->next};
}

void solo5_domain_free(void *memory)
{
    if (!memory)
        return;
    struct block *head = free_list(), *before = head, *block = (struct block *)memory - 1;
    while (before->next && before->next <= block)
        before = before->next;
    if (block < after(before, before->size))
        nabla_abort("a domain freed memory twice, or memory that isn't its own");
    block->next = before->next;
    before->next = block;
    join_with_next(block);
    if (before != head)
        join_with_next(before);
}

void *solo5_domain_malloc(size_t size)
{
    return solo5_domain_aligned_alloc(UNIT, size);
}

void *solo5_domain_calloc(size_t count, size_t size)
{
    void *memory = __builtin_mul_overflow(count, size, &size) ? NULL : solo5_domain_malloc(size);
    return memory ? __builtin_memset(memory, 0, size) : NULL;
}

void *solo5_domain_realloc(void *memory, size_t size)
{
    size_t room = memory ? ((struct block *)memory)[-1].size - UNIT : 0;
    if (memory && size <= room)
        return memory;
    void *larger = solo5_domain_malloc(size);
    if (larger && memory) {
        __builtin_memcpy(larger, memory, room);
        solo5_domain_free(memory);
    }
    return larger;
}
