/*
 * extremes offsets  uses a file in the working directory at offsets, sizes and times near the ends of their types.
 * extremes buffers  writes to one from memory that is untouched, scattered, partly missing, or mapped from the file.
 */
#include "../check.h"
#include <assert.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>

enum { PAGE = 4096, SIZE = 50 * PAGE + 123 };
static char bytes[SIZE], found[SIZE];

/* File systems differ in which of these they refuse. The guest must outlive them all. */
static void use_at(int file, off_t offset)
{
    int null = open("/dev/null", O_WRONLY);
    off_t from = offset;
    struct stat status;
    if (pwrite(file, "x", 1, offset) == 1)
        assert(pread(file, found, 1, offset) == 1 && found[0] == 'x');
    pread(file, found, PAGE, offset);
    sendfile(null, file, &from, PAGE);
    if (ftruncate(file, offset) == 0)
        assert(fstat(file, &status) == 0 && status.st_size == offset);
    lseek(file, offset - 1, SEEK_DATA);
    lseek(file, offset - 1, SEEK_HOLE);
    fallocate(file, FALLOC_FL_KEEP_SIZE, offset, 1);
    fallocate(file, FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE, offset, INT64_MAX - offset);
    char *page = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, (offset - 1) & -PAGE);
    if (page != MAP_FAILED) {
        madvise(page, PAGE, MADV_POPULATE_WRITE);
        msync(page, PAGE, MS_SYNC);
        madvise(page, PAGE, MADV_REMOVE);
        munmap(page, PAGE);
    }
    int appender = open("file", O_WRONLY | O_APPEND);
    write(appender, bytes, PAGE);
    futimens(file, (struct timespec[]){{offset, 999999999}, {-offset - 1, 0}});
    pread(file, found, 1, 0);
    assert(fsync(file) == 0 && ftruncate(file, 0) == 0 && close(null) == 0 && close(appender) == 0);
}

static void offsets(int file)
{
    const off_t edges[] = {1L << 32, (1L << 44) - PAGE, 1L << 44, 1L << 62, INT64_MAX - PAGE, INT64_MAX - 1};
    for (size_t index = 0; index < sizeof edges / sizeof *edges; index++)
        for (int step = -1; step <= 1; step++)
            use_at(file, edges[index] + step);
    /* Growing a mapping again and again would take its offset past 2^64. */
    char *last = mmap(0, PAGE, PROT_READ, MAP_PRIVATE, file, INT64_MAX - 2 * PAGE + 1);
    assert(last != MAP_FAILED);
    assert(mremap(last, PAGE, 2 * PAGE, MREMAP_MAYMOVE) == MAP_FAILED && errno == EINVAL);
}

static void expect(int file, off_t offset, const char *wanted, ssize_t size)
{
    assert(pread(file, found, size, offset) == size && !memcmp(found, wanted, size));
}

static void buffers(int file)
{
    for (int index = 0; index < SIZE; index++)
        bytes[index] = index % 251 + 1;
    assert(pwrite(file, bytes + 1, SIZE - 1, 7) == SIZE - 1);
    expect(file, 7, bytes + 1, SIZE - 1);

    char *fresh = mmap(0, 64 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    fresh[0] = 1;
    assert(pwrite(file, fresh + 5, SIZE, 0) == SIZE);
    expect(file, 0, fresh + 5, SIZE);

    assert(pwritev(file, (struct iovec[]){{bytes, 100}, {0, 0}, {bytes + 100, SIZE - 100}}, 3, 0) == SIZE);
    expect(file, 0, bytes, SIZE);

    /* The missing page is in the middle of the buffer, or holds only its last byte. */
    memset(fresh, 2, SIZE);
    munmap(fresh + 20 * PAGE, PAGE);
    const size_t sizes[] = {SIZE, 20 * PAGE};
    for (int index = 0; index < 2; index++) {
        const ssize_t before = 20 * PAGE - 1;
        assert(pwrite(file, bytes, SIZE, 0) == SIZE);
        assert(pwrite(file, fresh + 1, sizes[index], 0) == before);
        expect(file, 0, fresh + 1, before);
        expect(file, before, bytes + before, SIZE - before);
    }
    assert(pwrite(file, fresh + 20 * PAGE, SIZE, 0) == -1 && errno == EFAULT);
    assert(pwritev(file, (struct iovec[]){{bytes, 9}, {0, 0}, {fresh + 20 * PAGE - 3, 8}}, 3, 0) == 12);

    char *mapped = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    memset(mapped, 3, SIZE);
    assert(pwrite(file, bytes, SIZE, 0) == SIZE && !memcmp(mapped, bytes, SIZE));
    assert(pwrite(file, mapped, SIZE, 64 * PAGE) == SIZE);
    expect(file, 64 * PAGE, bytes, SIZE);
}

int main(int count, char **words)
{
    assert(count == 2);
    (strcmp(words[1], "offsets") ? buffers : offsets)(open("file", O_RDWR | O_CREAT, 0600));
    puts("done");
    return 0;
}
