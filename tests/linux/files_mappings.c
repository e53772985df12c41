/* A shared mapping, read and write all see the same bytes. */
#include "files.h"

#include <sys/mman.h>

enum { PAGE = 4096, PAGES = 300 };

static char *map(int fd, int rights, int sharing, size_t pages)
{
    char *start = mmap(NULL, pages * PAGE, rights, sharing, fd, 0);
    if (start == MAP_FAILED)
        abort();
    return start;
}

static char byte_at(int fd, off_t offset)
{
    char byte = -1;
    return pread(fd, &byte, 1, offset) == 1 ? byte : -1;
}

static void coherence(int fd)
{
    char *shared = map(fd, PROT_READ | PROT_WRITE, MAP_SHARED, PAGES);
    char *watcher = map(open(proc_path(fd), O_RDONLY), PROT_READ, MAP_SHARED, PAGES);
    char *private = map(fd, PROT_READ | PROT_WRITE, MAP_PRIVATE, 1);
    private[2] = 'p';
    shared[0] = 'm';
    SHOW(pwrite(fd, "w", 1, 1));
    show_bytes("watcher", watcher, 6);
    show_content(fd);

    /* The file grows under the mappings, as a database's does. */
    long sum = 0;
    SHOW(ftruncate(fd, PAGES * PAGE));
    for (int page = PAGES - 1; page > 0; page--)
        shared[page * PAGE] = page % 100;
    for (int page = 1; page < PAGES; page++)
        sum += byte_at(fd, page * PAGE) + watcher[page * PAGE];
    SHOW(sum);

    /* A call's buffer lies in the same file. */
    SHOW(pread(fd, shared + 200 * PAGE, 4, 0) + pwrite(fd, watcher, 4, 250 * PAGE));
    SHOW(byte_at(fd, 200 * PAGE) + shared[250 * PAGE + 1]);

    SHOW(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 5 * PAGE, PAGE) + watcher[5 * PAGE]);
    SHOW(ftruncate(fd, 2) | ftruncate(fd, 10 * PAGE));
    SHOW(watcher[2] + watcher[9 * PAGE]);
    SHOW(pwrite(fd, "a", 1, 9 * PAGE) + watcher[9 * PAGE]);
    shared[8 * PAGE] = 'z';
    SHOW(msync(shared, 10 * PAGE, MS_SYNC) | munmap(shared, PAGES * PAGE));
    SHOW(byte_at(fd, 8 * PAGE));
}

int main(void)
{
    int memory = memfd_create("mapped", 0);
    coherence(file_with("mapped", "0123"));
    SHOW(write(memory, "0123", 4));
    coherence(memory);

    int fd = file_with("short-lived", "outlives");
    char *kept = map(fd, PROT_READ, MAP_SHARED, 1);
    SHOW(close(fd) | unlink("short-lived"));
    puts(kept);
    SHOW(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, open(".", O_RDONLY), 0) == MAP_FAILED ? -1 : 0);
    SHOW(map(open("/dev/zero", O_RDWR), PROT_READ | PROT_WRITE, MAP_SHARED, 1)[5]++);
    return 0;
}
