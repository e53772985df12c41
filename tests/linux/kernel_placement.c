/* Where mappings go, and how large they can be. */
#include "check.h"
#include "faults.h"
#include <sys/mman.h>

enum { PAGE = 4096, RW = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE };
static const size_t GIB = 1UL << 30, TIB = 1UL << 40;

static char *reserve(size_t size)
{
    return mmap(0, size, PROT_NONE, ANONYMOUS, -1, 0);
}

/* Whether both ends of such a mapping can be used. */
static int works_at(size_t start, size_t size, int flags)
{
    volatile char *p = mmap((void *)start, size, RW, flags, -1, 0);
    if (p != (char *)start)
        return p == MAP_FAILED ? -1 : 0;
    p[0] = p[size - 1] = 1;
    return p[0] + p[size / 2] == 1 && munmap((char *)p, size) == 0;
}

/* A database's pool, and the linear memories of a Wasm runtime. */
static void reservations(void)
{
    char *pool = reserve(30 * TIB);
    SHOW(works_at((size_t)pool + 29 * TIB, GIB, ANONYMOUS | MAP_FIXED));
    SHOW(works_at((size_t)pool + 20 * TIB, 4 * PAGE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED));
    SHOW(mprotect(pool, 10 * TIB, RW) + (pool[0] = pool[10 * TIB - 1] = 1));
    SHOW(madvise(pool, 10 * TIB, MADV_DONTNEED) + pool[0] + pool[10 * TIB - 1]);
    SHOW(munmap(pool, 30 * TIB));

    static char *memories[5000];
    int count = 0;
    while (count < 5000 && (memories[count] = reserve(8 * GIB)) != MAP_FAILED)
        count++;
    SHOW(count);
    SHOW(mprotect(memories[count - 1], PAGE, RW) + ++memories[count - 1][0]);
    SHOW(FAULT(((volatile char *)memories[count - 1])[4 * GIB]));
    while (count--)
        munmap(memories[count], 8 * GIB);

    char *sparse = mmap(0, 100 * GIB, RW, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    SHOW(++sparse[99 * GIB]);
}

/* AddressSanitizer's shadow and two of its heaps, and Go's heap with its race detector's shadow. */
static void sanitizers(void)
{
    SHOW(works_at(0x7fff8000, 16 * TIB, ANONYMOUS | MAP_FIXED_NOREPLACE));
    SHOW(works_at(0x500000000000, 4 * TIB, ANONYMOUS | MAP_FIXED_NOREPLACE));
    /* Linux may have put this program anywhere between these two. */
    SHOW(works_at(0x600000000000, GIB, ANONYMOUS | MAP_FIXED_NOREPLACE));
    SHOW(works_at(0x640000000000, GIB, ANONYMOUS | MAP_FIXED_NOREPLACE));
    SHOW(works_at(0xc000000000, GIB, ANONYMOUS));
    SHOW(works_at(0x218000000000, GIB, ANONYMOUS));
}

static void hints(void)
{
    SHOW(works_at(0x300000000000, 4 * PAGE, ANONYMOUS));
    SHOW(works_at(0x480000000000, 4 * PAGE, MAP_SHARED | MAP_ANONYMOUS));
    SHOW((size_t)mmap(0, PAGE, RW, ANONYMOUS | MAP_32BIT, -1, 0) < 2 * GIB);
    SHOW(works_at((size_t)reserve(4 * PAGE), 4 * PAGE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE));
}

/* One file, twice in a row, so that a ring's bytes wrap around. */
static void ring(void)
{
    char *room = reserve(2 * PAGE);
    int file = memfd_create("ring", 0);
    ftruncate(file, PAGE);
    for (int half = 0; half < 2; half++)
        SHOW(mmap(room + half * PAGE, PAGE, RW, MAP_SHARED | MAP_FIXED, file, 0) == room + half * PAGE);
    memcpy(room + PAGE - 2, "ring", 5);
    SHOW(*(volatile char *)room);
    SHOW(munmap(room, 2 * PAGE) + works_at((size_t)room, 2 * PAGE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE));
    SHOW(works_at(0x10000000, 4 * PAGE, MAP_SHARED | MAP_ANONYMOUS));
}

int main(void)
{
    catch_faults();
    sanitizers();
    reservations();
    hints();
    ring();
}
