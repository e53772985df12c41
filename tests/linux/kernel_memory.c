#include "check.h"
#include "faults.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { PAGE = 4096, MIB = 1 << 20, RW = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static void protections(void)
{
    char *p = mmap(0, 3 * PAGE, RW, ANONYMOUS, -1, 0);
    volatile char *v = p;
    v[PAGE] = 7;
    SHOW(mprotect(p + PAGE, PAGE, PROT_READ));
    SHOW(FAULT(v[PAGE + 5] = 1));
    SHOW((char *)fault_address - p);
    SHOW(mprotect(p + PAGE, PAGE, PROT_NONE));
    SHOW(FAULT(v[PAGE]));
    SHOW(mprotect(p, 3 * PAGE, RW) + v[PAGE]);
    SHOW(FAULT(((void (*)(void))p)()));
    SHOW(munmap(p + PAGE, PAGE));
    SHOW(FAULT(v[PAGE]));
    SHOW(mprotect(p, 3 * PAGE, RW));
    SHOW(madvise(p, 3 * PAGE, MADV_NORMAL));
    SHOW(mmap(p, 2 * PAGE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    SHOW(mmap(p + PAGE, PAGE, RW, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == p + PAGE);
    SHOW(mmap(0, 0, RW, ANONYMOUS, -1, 0));
    SHOW(mmap(0, -PAGE, RW, ANONYMOUS, -1, 0));
    SHOW(munmap(p + 1, PAGE));
    SHOW(FAULT(*(volatile char *)0x7000000000000000));

    memcpy(p, "\xb8\x2a\0\0\0\xc3", 6);
    SHOW(mprotect(p, PAGE, PROT_READ | PROT_EXEC));
    SHOW(((int (*)(void))p)());
}

static void bad_pointers(void)
{
    char *p = mmap(0, 2 * PAGE, RW, ANONYMOUS, -1, 0);
    mprotect(p + PAGE, PAGE, PROT_NONE);
    memset(p, 'a', PAGE);
    SHOW(open(p + PAGE - 9, O_RDONLY));
    SHOW(syscall(SYS_uname, p + PAGE - 9));
    SHOW(syscall(SYS_uname, "read-only"));
    SHOW(syscall(SYS_clock_gettime, 0, 8));
    SHOW(syscall(SYS_getcwd, -4096L, 100));
}

static void large_reservations(void)
{
    size_t size = 100L << 30;
    char *p = mmap(0, size, PROT_NONE, ANONYMOUS | MAP_NORESERVE, -1, 0), *middle = p + size / 2;
    SHOW(mprotect(middle, 64 * MIB, RW));
    int zero = open("/dev/zero", O_RDONLY);
    SHOW(mprotect(mmap(0, PAGE, PROT_READ, MAP_SHARED, zero, 0), PAGE, RW));
    SHOW(mincore(p, -1, (unsigned char *)middle));
    SHOW(read(zero, middle + 12345, 5 * MIB));
    memset(middle, 1, 20 * MIB);
    SHOW(madvise(middle + PAGE, PAGE, MADV_DONTNEED) + madvise(middle + MIB, 10 * MIB, MADV_DONTNEED));
    long sum = 0;
    for (long at = 0; at < 30 * MIB; at += PAGE)
        sum += middle[at];
    SHOW(sum);
    SHOW(FAULT(*(volatile char *)(middle + 64 * MIB) = 1));
    SHOW(munmap(p, size));
}

static void remapping(void)
{
    char *p = mmap(0, 10 * MIB + PAGE, RW, ANONYMOUS, -1, 0);
    mprotect(p + 10 * MIB, PAGE, PROT_NONE);
    p[0] = 1, p[9 * MIB] = 2;
    SHOW(mremap(p, 10 * MIB, 20 * MIB, 0));
    char *q = mremap(p, 10 * MIB, 20 * MIB, MREMAP_MAYMOVE);
    SHOW(q[0] * 100 + q[9 * MIB] * 10 + q[19 * MIB]);
    SHOW(FAULT(*(volatile char *)p));
    SHOW(mremap(q, 20 * MIB, PAGE, 0) == q && mremap(q, PAGE, MIB, 0) == q);
    SHOW(mremap(q, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, p) == p && p[0] == 1);
    SHOW(mremap(q, PAGE, 2 * PAGE, MREMAP_MAYMOVE));
}

static void files(void)
{
    int file = open("mapped", O_RDWR | O_CREAT, 0600);
    write(file, "hello", 5);
    volatile char *shared = mmap(0, 100 * MIB, RW, MAP_SHARED, file, 0);
    volatile char *private = mmap(0, 2 * PAGE, RW, MAP_PRIVATE, file, 0);
    private[0] = 'p';
    SHOW(shared[0] == 'h' && private[5] == 0);
    SHOW(FAULT(shared[PAGE]));
    SHOW(FAULT(private[PAGE]));
    SHOW(madvise((void *)private, PAGE, MADV_DONTNEED) + private[0]);
    SHOW(ftruncate(file, 100 * MIB));
    SHOW(FAULT(shared[50 * MIB] = 's'));
    SHOW(pread(file, (void *)(shared + 90 * MIB), 1, 50 * MIB) + shared[90 * MIB]);
    char *read_only = mmap(0, PAGE, PROT_READ, MAP_SHARED, open("mapped", O_RDONLY), 0);
    SHOW(mprotect(read_only, PAGE, RW));
}

static long depth(long left)
{
    volatile char frame[1000] = {1};
    return left ? depth(left - 1) + frame[0] : 0;
}

int main(void)
{
    static char spare_stack[65536];
    sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = sizeof spare_stack}, NULL);
    catch_faults();
    protections();
    bad_pointers();
    large_reservations();
    remapping();
    files();
    long end = syscall(SYS_brk, 0);
    SHOW(syscall(SYS_brk, end + 5 * MIB) - end);
    SHOW(FAULT(((volatile char *)end)[4 * MIB] = 1));
    SHOW(depth(5000));
    SHOW(FAULT(depth(1L << 40)) / 1000);
}
