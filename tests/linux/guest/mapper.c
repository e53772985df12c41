/* Uses a file through mappings: mapper ACTION FILE [MEBIBYTES]. Word n of a large file holds n. */
#include "../check.h"
#include "../faults.h"
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { PAGE = 4096, WORDS = PAGE / 8, RW = PROT_READ | PROT_WRITE };

static void *map(int file, size_t size, int rights, int sharing)
{
    void *start = mmap(NULL, size, rights, sharing, file, 0);
    if (start == MAP_FAILED)
        abort();
    return start;
}

/* Counts the pages that are wrong, in order and then by leaps. */
static int count_wrong(const uint64_t *words, size_t size)
{
    size_t pages = size / PAGE;
    int wrong = 0;
    for (size_t i = 0; i < pages + 300; i++) {
        size_t word = (i < pages ? i : i * 7919 % pages) * WORDS + i % WORDS;
        wrong += words[word] != word;
    }
    return wrong;
}

static void large(const char *path, size_t size)
{
    int file = open(path, O_RDWR | O_CREAT, 0600), status;
    ftruncate(file, size);
    uint64_t *shared = map(file, size, RW, MAP_SHARED), *private = map(file, size, RW, MAP_PRIVATE);
    for (size_t word = 0; word < size / 8; word++)
        shared[word] = word;
    pid_t child = fork();
    int wrong = count_wrong(child ? private : shared, size);
    if (child == 0)
        _exit(wrong != 0);
    wait(&status);

    int copy = open(".", O_RDWR | O_TMPFILE, 0600);
    int is_whole = write(copy, private, size) == (ssize_t)size;
    printf("%d %d %d %d\n", wrong, status, is_whole, count_wrong(map(copy, size, PROT_READ, MAP_PRIVATE), size));
}

/* The file is three pages of ones, in the image. */
static void image(const char *path)
{
    int reader = open(path, O_RDONLY), writer = open(path, O_RDWR);
    volatile char *watcher = map(reader, 4 * PAGE, PROT_READ, MAP_SHARED), *plain = map(reader, 4 * PAGE, PROT_READ, MAP_PRIVATE);
    volatile char *own = map(reader, 4 * PAGE, RW, MAP_PRIVATE), *shared = map(writer, 4 * PAGE, RW, MAP_SHARED);
    own[PAGE] = watcher[0] + plain[0] + shared[0];
    pwrite(writer, "\5\5", 2, PAGE - 1);
    shared[2 * PAGE] = 6;
    pwrite(writer, "\7", 1, 3 * PAGE);
    volatile char *all[] = {watcher, plain, own, shared};
    for (int i = 0; i < 4; i++)
        printf("%d%d%d%d ", all[i][PAGE - 1], all[i][PAGE], all[i][2 * PAGE], all[i][3 * PAGE]);
    ftruncate(writer, PAGE);
    for (int i = 0; i < 4; i++)
        printf("%d ", FAULT(all[i][PAGE]) / 1000);
}

/* The child is reaped only once, so the call can't be made again. */
static void reap(const char *path)
{
    int file = open(path, O_RDWR), saved, *status = map(file, PAGE, RW, MAP_SHARED);
    if (fork() == 0)
        _exit(3);
    int has_reaped = wait(status) > 0;
    pread(file, &saved, sizeof saved, 0);
    printf("%d %d %d\n", has_reaped, WEXITSTATUS(saved), ((char *)status)[PAGE - 1]);
}

/* Stores to one page after another of a sparse file, until there is no room. */
static void fill(const char *path, size_t size)
{
    int file = open(path, O_RDWR | O_CREAT, 0600), raised = 0;
    ftruncate(file, size);
    volatile char *shared = map(file, size, RW, MAP_SHARED);
    size_t stored = 0, kept = 0;
    while (stored < size && !(raised = FAULT(shared[stored] = 1)))
        stored += PAGE;
    int synced = msync((char *)shared, size, MS_SYNC);
    for (char byte; kept < stored && pread(file, &byte, 1, kept) == 1 && byte == 1;)
        kept += PAGE;
    printf("%d %d %d\n", raised / 1000, synced, kept == stored && kept != 0);
}

int main(int count, char **words)
{
    size_t size = count > 3 ? (size_t)atoi(words[3]) << 20 : 0;
    catch_faults();
    if (!strcmp(words[1], "large"))
        large(words[2], size);
    else if (!strcmp(words[1], "image"))
        image(words[2]);
    else if (!strcmp(words[1], "reap"))
        reap(words[2]);
    else
        fill(words[2], size);
}
