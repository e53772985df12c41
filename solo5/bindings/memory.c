/*
 * The functions that compilers call without being asked. They are weak, and
 * linked last, so a guest's own C library takes their place.
 */
#include <stddef.h>
#include <stdint.h>

#define WEAK __attribute__((weak))

/* Below this size, a loop is done before `rep` has got going. */
enum { REP_THRESHOLD = 512 };

typedef char chunk __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint64_t word __attribute__((aligned(1), may_alias));
typedef uint32_t half_word __attribute__((aligned(1), may_alias));

/* Copies one or two units' worth. It loads before it stores, so the ranges may overlap. */
#define COPY_ENDS(unit, to, from, size)                                                                                \
    do {                                                                                                               \
        unit first = *(const unit *)(from), last = *(const unit *)((from) + (size) - sizeof(unit));                    \
        *(unit *)(to) = first;                                                                                         \
        *(unit *)((to) + (size) - sizeof(unit)) = last;                                                                \
    } while (0)

static inline void copy_short(char *to, const char *from, size_t size)
{
    if (size >= sizeof(word)) {
        COPY_ENDS(word, to, from, size);
    } else if (size >= sizeof(half_word)) {
        COPY_ENDS(half_word, to, from, size);
    } else if (size > 0) {
        char middle = from[size / 2];
        COPY_ENDS(char, to, from, size);
        to[size / 2] = middle;
    }
}

static inline void copy_upward(char *to, const char *from, size_t size)
{
    chunk last = *(const chunk *)(from + size - sizeof(chunk));
    for (size_t done = 0; done + sizeof(chunk) < size; done += sizeof(chunk))
        *(chunk *)(to + done) = *(const chunk *)(from + done);
    *(chunk *)(to + size - sizeof(chunk)) = last;
}

static inline void copy_downward(char *to, const char *from, size_t size)
{
    chunk first = *(const chunk *)from;
    for (size_t left = size; left > sizeof(chunk); left -= sizeof(chunk))
        *(chunk *)(to + left - sizeof(chunk)) = *(const chunk *)(from + left - sizeof(chunk));
    *(chunk *)to = first;
}

WEAK void *memcpy(void *to, const void *from, size_t size)
{
    void *cursor = to;
    if (size <= sizeof(chunk))
        copy_short(to, from, size);
    else if (size < REP_THRESHOLD)
        copy_upward(to, from, size);
    else
        __asm__ volatile("rep movsb" : "+D"(cursor), "+S"(from), "+c"(size) : : "memory");
    return to;
}

WEAK void *memmove(void *to, const void *from, size_t size)
{
    if (size <= sizeof(chunk))
        copy_short(to, from, size);
    else if ((uintptr_t)to - (uintptr_t)from >= size)
        copy_upward(to, from, size);
    else
        copy_downward(to, from, size);
    return to;
}

WEAK void *memset(void *to, int byte, size_t size)
{
    char *cursor = to;
    if (size >= REP_THRESHOLD) {
        __asm__ volatile("rep stosb" : "+D"(cursor), "+c"(size) : "a"(byte) : "memory");
        return to;
    }
    for (; size >= sizeof(chunk); size -= sizeof(chunk), cursor += sizeof(chunk))
        *(chunk *)cursor = (chunk){0} + (char)byte;
    while (size--)
        *cursor++ = (char)byte;
    return to;
}

WEAK int memcmp(const void *left, const void *right, size_t size)
{
    const unsigned char *a = left, *b = right;
    for (; size >= sizeof(word) && *(const word *)a == *(const word *)b; size -= sizeof(word))
        a += sizeof(word), b += sizeof(word);
    for (; size > 0; size--, a++, b++)
        if (*a != *b)
            return *a - *b;
    return 0;
}

WEAK int bcmp(const void *left, const void *right, size_t size)
{
    return memcmp(left, right, size);
}

WEAK size_t strlen(const char *text)
{
    size_t length = 0;
    while (text[length])
        length++;
    return length;
}
