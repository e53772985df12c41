/* Every mapping of a file, in every process, follows the file's writes, growth and truncation. */
#include "files.h"

#include "faults.h"
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { PAGE = 4096, RW = PROT_READ | PROT_WRITE };

static volatile char *map(int fd, int rights, int sharing, size_t pages)
{
    char *start = mmap(NULL, pages * PAGE, rights, sharing, fd, 0);
    if (start == MAP_FAILED)
        abort();
    return start;
}

static int file_of(const char *path, size_t pages)
{
    int fd = file_with(path, "");
    char page[PAGE];
    memset(page, 1, PAGE);
    while (pages--)
        write(fd, page, PAGE);
    return fd;
}

static void truncation(void)
{
    int fd = file_of("cut", 4);
    volatile char *shared = map(fd, RW, MAP_SHARED, 5), *private = map(fd, RW, MAP_PRIVATE, 5);
    private[3 * PAGE] = 3;
    shared[2 * PAGE] = 2;
    SHOW(FAULT(private[4 * PAGE]));
    SHOW(ftruncate(fd, 10));
    SHOW(shared[9] + 10 * shared[10] + 100 * private[9] + 1000 * private[10]);
    SHOW(FAULT(shared[2 * PAGE] = 9));
    SHOW(FAULT(private[PAGE]));
    SHOW(FAULT(private[3 * PAGE]));
    SHOW(write(fd, (char *)shared + PAGE, 1));
    SHOW(pwrite(fd, "\7", 1, 4 * PAGE));
    SHOW(shared[2 * PAGE] + private[3 * PAGE]);
    SHOW(shared[4 * PAGE] + private[4 * PAGE]);
    close(open("cut", O_WRONLY | O_TRUNC));
    SHOW(FAULT(shared[0]) + FAULT(private[0]));
}

static void private_pages(void)
{
    int fd = file_of("private", 4);
    volatile char *private = map(fd, RW, MAP_PRIVATE, 4), *shared = map(fd, RW, MAP_SHARED, 4);
    private[PAGE] = private[0] + 1;
    SHOW(pwrite(fd, "\5\5", 2, PAGE - 1));
    SHOW(private[PAGE - 1] * 10 + private[PAGE]);
    for (char value = 6; value < 9; value++) {
        shared[2 * PAGE] = shared[PAGE + 1] = value;
        SHOW(private[2 * PAGE] * 10 + private[PAGE + 1]);
    }
    SHOW(madvise((char *)private + PAGE, PAGE, MADV_DONTNEED) + private[PAGE + 1]);
    SHOW(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 2 * PAGE, PAGE) + private[2 * PAGE]);
    SHOW(madvise((char *)shared, PAGE, MADV_REMOVE) + private[0] + shared[0]);

    /* One instruction needs both mappings of a page. */
    volatile char *to = shared + 3 * PAGE + 100, *from = private + 3 * PAGE;
    size_t count = 50;
    private[3 * PAGE - 1] = shared[3 * PAGE] = 4;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(count) : : "memory");
    SHOW(shared[3 * PAGE + 100]);
}

/* The child either computes or sleeps while its parent changes the file. */
static void other_process(int sleeps)
{
    int fd = file_of("both", 3);
    volatile char *shared = map(fd, RW, MAP_SHARED, 3), *private = map(fd, PROT_READ, MAP_PRIVATE, 3);
    volatile int *step = mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (fork() == 0) {
        shared[2 * PAGE] = private[0] + private[PAGE];
        for (*step = 1; *step != 2;)
            if (sleeps)
                syscall(SYS_futex, step, FUTEX_WAIT, 1, NULL);
        int seen = private[0] * 10 + private[PAGE], raised = FAULT(shared[2 * PAGE] = 9);
        SHOW(seen);
        SHOW(raised);
        _exit(0);
    }
    while (*step != 1)
        usleep(200);
    pwrite(fd, "\7", 1, 0);
    shared[PAGE] = 8;
    ftruncate(fd, 2 * PAGE);
    *step = 2;
    syscall(SYS_futex, step, FUTEX_WAKE, 1);
    wait(NULL);
    SHOW(ftruncate(fd, 3 * PAGE) + shared[2 * PAGE]);
}

static void times(void)
{
    static const struct timespec long_ago[2] = {{1000, 0}, {1000, 0}};
    int fd = file_of("timed", 1), zero = open("/dev/zero", O_RDONLY);
    for (int use = 0; use < 3; use++) {
        fsync(fd);
        futimens(fd, long_ago);
        volatile char *shared = map(fd, RW, MAP_SHARED, 1), *private = map(fd, RW, MAP_PRIVATE, 1);
        if (use == 0)
            private[0] = shared[0];
        else if (use == 1)
            shared[0] = 2;
        else
            read(zero, (char *)shared, 1);
        SHOW(status_of_open(fd).st_mtime != 1000);
        munmap((char *)shared, PAGE);
        SHOW(status_of_open(fd).st_mtime != 1000);
    }
}

static void code(void)
{
    int fd = file_with("code", "");
    pwrite(fd, "\xb8\1\0\0\0\xc3", 6, 0);
    int (*private)(void) = (void *)map(fd, PROT_READ | PROT_EXEC, MAP_PRIVATE, 1);
    int (*shared)(void) = (void *)map(open("code", O_RDONLY), PROT_READ | PROT_EXEC, MAP_SHARED, 1);
    SHOW(private() * 10 + shared());
    pwrite(fd, "\2", 1, 1);
    SHOW(private() * 10 + shared());
}

static void seals(void)
{
    int fd = memfd_create("sealed", MFD_ALLOW_SEALING);
    ftruncate(fd, PAGE);
    volatile char *untouched = map(fd, PROT_READ, MAP_SHARED, 1);
    SHOW(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE));
    munmap((char *)untouched, PAGE);
    SHOW(*map(open(proc_path(fd), O_RDONLY), PROT_READ, MAP_SHARED, 1));
    SHOW(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE));
}

int main(void)
{
    catch_faults();
    truncation();
    private_pages();
    other_process(0);
    other_process(1);
    times();
    code();
    seals();
}
