/* Usage: crowd SCENARIO. Uses memory in one way, under --mem=64, and prints what came of it. */
#include "../children.h"

#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/sysinfo.h>

enum { PAGE = 4096, MIB = 1 << 20, RW = PROT_READ | PROT_WRITE };
static const long GIB = 1L << 30;

static char *map(long size, int sharing)
{
    char *start = mmap(0, size, RW, sharing | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        abort();
    return start;
}

static long number_after(const char *path, const char *name)
{
    static char text[8192];
    int fd = open(path, O_RDONLY);
    text[read(fd, text, sizeof text - 1)] = 0;
    close(fd);
    return atol(strstr(text, name) + strlen(name));
}

static long used(void)
{
    return number_after("/sys/fs/cgroup/memory.current", "");
}

static long sum(volatile char *start, long size, long stride)
{
    long total = 0;
    for (long at = 0; at < size; at += stride)
        total += start[at];
    return total;
}

static void fill(char *start, long size, long stride, char value)
{
    for (long at = 0; at < size; at += stride)
        start[at] = value;
}

/* Starts children that store to so much of what they inherit, and says how many are killed. Then it waits for input. */
static void prefork(long size, long stored)
{
    char *heap = memset(map(size, MAP_PRIVATE), 1, size), byte;
    int killed = 0, status;
    for (int count = 0; count < 20; count++) {
        int done[2];
        pipe(done);
        CHILD({
            dprintf(open("/proc/self/oom_score_adj", O_WRONLY), "500");
            if (sum(heap, size, PAGE) != size / PAGE)
                abort();
            fill(heap, stored, PAGE, 1);
            write(done[1], "", 1);
            pause();
        });
        close(done[1]);
        read(done[0], &byte, 1);
        close(done[0]);
    }
    while (waitpid(-1, &status, WNOHANG) > 0)
        killed += status == SIGKILL ? 1 : 1000;
    printf("%d %ld\n", killed, used() / MIB);
    getchar();
}

static void readers(void)
{
    prefork(40 * MIB, 0);
}

static void writers(void)
{
    prefork(24 * MIB, 24 * MIB);
}

/* The parent stores, and each child keeps the pages as they were. */
static void parent_writes(void)
{
    char *heap = map(16 * MIB, MAP_PRIVATE);
    for (int count = 0; count < 8; count++) {
        fill(heap, 16 * MIB, PAGE, count);
        CHILD(pause());
    }
    puts("survived");
}

static void sparse(void)
{
    fill(map(2048L * MIB, MAP_PRIVATE), 2048L * MIB, MIB, 1);
    fill(map(128 * MIB, MAP_PRIVATE), 128 * MIB, 64 << 10, 1);
    fill(map(16 * MIB, MAP_PRIVATE), 16 * MIB, 2 * PAGE, 1);
    for (int count = 0; count < 2048; count++)
        *map(MIB, MAP_PRIVATE) = 1;
    fill(map(2048L * MIB, MAP_SHARED), 2048L * MIB, MIB, 1);
    printf("%ld\n", used() / MIB);
}

static void read_only(void)
{
    char *zeroes = map(256 * MIB, MAP_PRIVATE);
    printf("%ld %ld\n", sum(zeroes, 256 * MIB, PAGE), used() / MIB);
    fill(zeroes, 256 * MIB, PAGE, 0);
}

/* The hog's memory is shared, and is freed only at its end. */
static void shared_hog(void)
{
    volatile int *words = shared_words();
    pid_t hog = CHILD(memset(map(1024 * MIB, MAP_SHARED), 1, 48 * MIB); *words = 1; pause());
    wait_for_word(words, 1);
    pid_t other = CHILD(memset(map(32 * MIB, MAP_PRIVATE), 1, 32 * MIB));
    printf("%d %d\n", status_of(other, 0), status_of(hog, 0));
}

static void figures(void)
{
    char *heap = memset(map(1024 * MIB, MAP_PRIVATE), 1, 24 * MIB), *shared = map(1024 * MIB, MAP_SHARED);
    status_of(CHILD(memset(shared, 2, 8 * MIB)), 0);
    CHILD(pause());
    struct sysinfo machine;
    struct rusage usage;
    static unsigned char resident[64 * MIB / PAGE];
    printf("seen %ld\n", sum(shared, 8 * MIB, PAGE) * PAGE / 2);
    sysinfo(&machine), getrusage(RUSAGE_SELF, &usage), mincore(heap, 64 * MIB, resident);
    printf("current %ld\nsysinfo %ld\n", used(), machine.totalram - machine.freeram);
    printf("maxrss %ld\nmincore %ld\n", usage.ru_maxrss << 10, sum((char *)resident, sizeof resident, 1) * PAGE);
    printf("statm %ld\n", number_after("/proc/self/statm", " ") * PAGE);
    printf("anon %ld\n", number_after("/sys/fs/cgroup/memory.stat", "anon"));
    const char *lines[][2] = {{"meminfo", "MemAvailable:"}, {"meminfo", "AnonPages:"}, {"meminfo", "Shmem:"},
        {"self/status", "VmRSS:"}, {"self/status", "RssAnon:"}, {"self/status", "RssShmem:"},
        {"self/smaps_rollup", "Rss:"}, {"self/smaps_rollup", "Pss:"}};
    chdir("/proc");
    for (size_t i = 0; i < sizeof lines / sizeof *lines; i++)
        printf("%s %ld\n", lines[i][1], number_after(lines[i][0], lines[i][1]) << 10);
}

/* Prints the MiB in use, and waits for input. */
static void hold(void)
{
    printf("%ld\n", used() / MIB);
    getchar();
}

static char *reserve(long size)
{
    return mmap(0, size, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

/* Each page takes two page tables, and each child has its own. */
static void scattered(void)
{
    fill(reserve(1024 * GIB), 1024 * GIB, GIB, 1);
    sum(reserve(1024 * GIB), 1024 * GIB, GIB);
    for (int count = 0; count < 2; count++)
        CHILD(pause());
    hold();
}

/* Each page is given back before the next is touched. */
static void wandering(void)
{
    char *start = reserve(32 * GIB);
    munmap(start, 16 * GIB);
    for (char *at = start; at < start + 16 * GIB; at += 2 * MIB) {
        *(char *)mmap(at, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) = 1;
        munmap(at, PAGE);
        at[16 * GIB] = 1;
        madvise(at + 16 * GIB, PAGE, MADV_DONTNEED);
    }
    hold();
}

static void *wait_at(void *barrier)
{
    return pthread_barrier_wait(barrier), NULL;
}

/* Takes most of the memory as a file, in sockets and as threads, and frees each again. */
static void use_and_free(void)
{
    enum { THREADS = 1500 };
    static char block[64 << 10];
    static pthread_t threads[THREADS];
    int file = memfd_create("", 0), ends[2];
    while (used() < 48 * MIB)
        write(file, block, sizeof block);
    close(file);
    while (used() < 48 * MIB && socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0)
        while (write(ends[0], block, sizeof block) > 0)
            continue;
    closefrom(file);
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, THREADS + 1);
    for (int count = 0; count < THREADS; count++)
        if (pthread_create(&threads[count], NULL, wait_at, &barrier) != 0)
            abort();
    printf("%ld ", used() / MIB);
    wait_at(&barrier);
    for (int count = 0; count < THREADS; count++)
        pthread_join(threads[count], NULL);
}

static void freed(void)
{
    use_and_free();
    hold();
}

static void refilled(void)
{
    use_and_free();
    memset(map(56 * MIB, MAP_PRIVATE), 1, 56 * MIB);
    hold();
}

enum { PAGES = 1024 };
static char *region, expected[PAGES];

static void change_at_random(int zero)
{
    long first = random() % PAGES, count = 1 + random() % (random() % 4 ? 2 : 40), kind = random() % 16;
    count = first + count > PAGES ? PAGES - first : count;
    char *start = region + first * PAGE, value = kind < 4 ? 0 : random();
    if (kind == 0)
        madvise(start, count * PAGE, MADV_DONTNEED);
    else if (kind == 1)
        read(zero, start, count * PAGE);
    else if (kind == 2)
        mmap(start, count * PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    else if (kind == 3) {
        char *moved = mremap(start, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, 0);
        if (*moved != expected[first])
            abort();
        munmap(moved, PAGE);
        count = 1;
    } else {
        if (kind == 4)
            mprotect(start, count * PAGE, PROT_NONE), mprotect(start, count * PAGE, RW | PROT_EXEC);
        fill(start, count * PAGE, PAGE, value);
    }
    memset(expected + first, value, count);
}

static void change_and_fork(int depth, int zero)
{
    for (int round = 0; round < 3; round++) {
        for (int step = 0; step < 40; step++)
            change_at_random(zero);
        for (long page = 0; page < PAGES; page++)
            if (region[page * PAGE] != expected[page])
                abort();
        if (depth != 0)
            CHILD(srandom(random() + 1); change_and_fork(depth - 1, zero));
    }
    for (int status; wait(&status) > 0;)
        if (status != 0)
            abort();
}

/* Three generations change what they share, and the account ends where it began. */
static void generations(void)
{
    long before = number_after("/sys/fs/cgroup/memory.stat", "anon");
    status_of(CHILD({
        region = map(PAGES * PAGE, MAP_PRIVATE);
        memset(map(8 * MIB, MAP_PRIVATE), 1, 8 * MIB);
        change_and_fork(2, open("/dev/zero", O_RDONLY));
        puts("agreed");
    }), 0);
    printf("%ld\n", number_after("/sys/fs/cgroup/memory.stat", "anon") - before);
}

int main(int argc, char **argv)
{
#define SCENARIO(name) {#name, name}
    const struct {
        const char *name;
        void (*play)(void);
    } scenarios[] = {SCENARIO(readers), SCENARIO(writers), SCENARIO(parent_writes), SCENARIO(sparse),
        SCENARIO(read_only), SCENARIO(shared_hog), SCENARIO(figures), SCENARIO(generations), SCENARIO(scattered),
        SCENARIO(wandering), SCENARIO(freed), SCENARIO(refilled)};
    setbuf(stdout, NULL);
    for (size_t i = 0; argc == 2 && i < sizeof scenarios / sizeof *scenarios; i++)
        if (strcmp(scenarios[i].name, argv[1]) == 0)
            return scenarios[i].play(), 0;
    return 2;
}
