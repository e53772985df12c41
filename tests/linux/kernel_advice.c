/* Locking, populating and moving memory, and the limits on it. */
#include "children.h"
#include "faults.h"
#include <sys/resource.h>
#include <sys/syscall.h>

enum { PAGE = 4096, MIB = 1 << 20, RW = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };
/* Older headers lack these. */
enum { POPULATE_READ = 22, POPULATE_WRITE = 23, DONTNEED_LOCKED = 24, DONTUNMAP = 4 };

static char *map(size_t size, int flags)
{
    return mmap(0, size, RW, ANONYMOUS | flags, -1, 0);
}

static long failure(void *address)
{
    return address == MAP_FAILED ? -1 : 0;
}

static char *remap(void *old, size_t old_size, size_t size, int flags)
{
    return (char *)syscall(SYS_mremap, old, old_size, size, flags, 0);
}

static int is_resident(void *page)
{
    unsigned char answer;
    return mincore(page, PAGE, &answer) == 0 ? answer & 1 : -1;
}

static long kilobytes(const char *name)
{
    char text[8192] = {0};
    read(open("/proc/self/status", O_RDONLY), text, sizeof text - 1);
    return strstr(text, name) ? atol(strstr(text, name) + strlen(name)) : -1;
}

static void limit(int resource, rlim_t bytes)
{
    struct rlimit now;
    getrlimit(resource, &now);
    if (setrlimit(resource, &(struct rlimit){bytes, now.rlim_max}))
        abort();
}

static void locking(void)
{
    /* No capability lifts the limit. */
    syscall(SYS_capset, (int[]){0x20080522, 0}, (int[6]){0});
    limit(RLIMIT_MEMLOCK, 8 * PAGE);
    char *p = map(8 * MIB, 0);
    SHOW(is_resident(p + 5 * MIB));
    SHOW(mlock(p + 5 * MIB + 1, 4 * PAGE));
    SHOW(is_resident(p + 5 * MIB));
    SHOW(kilobytes("VmLck:"));
    SHOW(mlock(p, 4 * PAGE));
    SHOW(mlock(p + 5 * MIB, 8 * PAGE));
    SHOW(failure(map(PAGE, MAP_LOCKED)));
    SHOW(status_of(CHILD(SHOW(kilobytes("VmLck:"))), 0));
    p[5 * MIB] = 1;
    SHOW(madvise(p + 5 * MIB, PAGE, MADV_DONTNEED));
    SHOW(msync(p + 5 * MIB, PAGE, MS_INVALIDATE));
    SHOW(madvise(p + 5 * MIB, PAGE, DONTNEED_LOCKED) + p[5 * MIB]);
    SHOW(munlock(p, 8 * MIB) + kilobytes("VmLck:"));
    SHOW(syscall(SYS_mlock2, p + 3 * MIB, PAGE, 1) + is_resident(p + 3 * MIB));
    SHOW(syscall(SYS_mlock2, p, PAGE, 2));
    SHOW(munmap(p, 8 * MIB) + mlock(p, PAGE));
    SHOW(mlockall(0));
    SHOW(mlockall(MCL_CURRENT));
    SHOW(mlockall(MCL_FUTURE) + failure(map(2 * PAGE, 0)) + kilobytes("VmLck:"));
    SHOW(failure(map(MIB, 0)));
    SHOW(munlockall() + failure(map(MIB, 0)) + kilobytes("VmLck:"));
    limit(RLIMIT_MEMLOCK, 0);
    SHOW(mlock(map(PAGE, 0), PAGE));
}

static void data_limit(void)
{
    char *reserved = mmap(0, 64 * MIB, PROT_NONE, ANONYMOUS, -1, 0), *small = map(MIB, 0);
    long end = syscall(SYS_brk, 0);
    limit(RLIMIT_DATA, 16 * MIB);
    SHOW(failure(map(8 * MIB, 0)));
    SHOW(failure(map(8 * MIB, 0)));
    SHOW(syscall(SYS_brk, end + 8 * MIB) - end);
    SHOW(mprotect(reserved, 8 * MIB, RW));
    SHOW(mprotect(reserved, 64 * MIB, PROT_READ));
    SHOW(failure(remap(small, MIB, 9 * MIB, MREMAP_MAYMOVE)));
    SHOW(failure(mmap(0, 20 * MIB, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0)));
}

static void advice(void)
{
    SHOW(is_resident(map(8 * MIB, MAP_POPULATE) + 7 * MIB));
    char *p = map(8 * MIB, 0), *shared = (char *)shared_words();
    SHOW(madvise(p + 4 * MIB, MIB, POPULATE_WRITE) + is_resident(p + 5 * MIB - PAGE));
    SHOW(mprotect(p, PAGE, PROT_READ) + madvise(p, PAGE, POPULATE_WRITE));
    *shared = 1;
    SHOW(madvise(shared, PAGE, MADV_FREE));
    SHOW(madvise(shared, PAGE, MADV_DONTNEED) + *shared);
    SHOW(madvise(shared, PAGE, MADV_REMOVE) + *shared);
    SHOW(madvise(p, PAGE, MADV_REMOVE));

    int file = open("short", O_RDWR | O_CREAT, 0600);
    write(file, "a", 1);
    SHOW(madvise(mmap(0, 2 * PAGE, RW, MAP_PRIVATE, file, 0), 2 * PAGE, POPULATE_READ));
    SHOW(failure(mmap(0, PAGE, RW, MAP_SHARED_VALIDATE | 0x200, file, 0)));
    SHOW(failure(mmap(0, PAGE, RW, MAP_PRIVATE | MAP_GROWSDOWN, file, 0)));
    SHOW(failure(mmap(0, 2 * MIB, RW, MAP_PRIVATE | MAP_HUGETLB, file, 0)));
}

static void moves(void)
{
    char *p = map(PAGE, 0), *shared = (char *)shared_words();
    *p = 1;
    char *moved = remap(p, PAGE, PAGE, MREMAP_MAYMOVE | DONTUNMAP);
    SHOW(*moved * 10 + *p);
    SHOW(failure(remap(p, PAGE, 2 * PAGE, MREMAP_MAYMOVE | DONTUNMAP)));
    SHOW(failure(remap(p, 0, PAGE, MREMAP_MAYMOVE)));
    char *second = remap(shared, 0, PAGE, MREMAP_MAYMOVE);
    *second = 2;
    SHOW((second != shared) * 10 + *shared);
}

static long depth(long left)
{
    volatile char frame[1000] = {1};
    return left ? depth(left - 1) + frame[0] : 0;
}

static void stack_limit(rlim_t bytes)
{
    limit(RLIMIT_STACK, bytes);
    SHOW(FAULT(depth(bytes / 1100)));
    SHOW(FAULT(depth(bytes / 900)));
}

static void growing_down(void)
{
    char *room = mmap(0, 8 * MIB, PROT_NONE, ANONYMOUS, -1, 0);
    munmap(room + PAGE, 8 * MIB - PAGE);
    volatile char *top = mmap(room + 7 * MIB, PAGE, RW, ANONYMOUS | MAP_FIXED | MAP_GROWSDOWN, -1, 0);
    SHOW(FAULT(top[-2 * MIB] = 1));
    SHOW(mprotect((char *)top, PAGE, PROT_READ | PROT_GROWSDOWN));
    SHOW(FAULT(top[-2 * MIB] = 1));
    SHOW(mprotect(room, PAGE, PROT_READ | PROT_GROWSDOWN));
}

int main(void)
{
    static char spare_stack[65536];
    sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = sizeof spare_stack}, NULL);
    catch_faults();
    SHOW(status_of(CHILD(locking()), 0));
    SHOW(status_of(CHILD(data_limit()), 0));
    SHOW(status_of(CHILD(stack_limit(MIB)), 0));
    SHOW(status_of(CHILD(stack_limit(24 * MIB)), 0));
    advice();
    moves();
    growing_down();
}
