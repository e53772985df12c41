/* Does what its argument says. None of it can be compared with Linux. */
#include "../check.h"
#include <grp.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

enum { MIB = 1 << 20, RW = PROT_READ | PROT_WRITE, ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS };

static const char *wanted;
static volatile int zero;

static int is(const char *name)
{
    return !strcmp(wanted, name);
}

static void *spin(void *unused)
{
    for (;;)
        ;
    return unused;
}

static void leave(int signal)
{
    _exit(signal);
}

static void use_memory(void)
{
    int held = 0;
    for (char *block; is("allocate") && (block = malloc(MIB)); held++)
        memset(block, 1, MIB);
    char *large = mmap(0, 1L << 30, RW, ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (is("touch"))
        memset(large, 1, 1L << 30);
    for (; is("give-back") && held < 200; held += 20)
        madvise(memset(large + held * (long)MIB, 1, 20 * MIB), 20 * MIB, MADV_DONTNEED);
    printf("%d\n", held);
    fflush(stdout);
    getchar();
}

static void change_user(void)
{
    SHOW(setgroups(1, (gid_t[]){5}) + setgid(6));
    SHOW(seteuid(7) + geteuid());
    SHOW(setgid(8));
    SHOW(seteuid(0) + setuid(9) + getuid());
    SHOW(setuid(0));
}

__asm__(".text\n.fill 128, 1, 0x90\n"
        "after_long: mov $30, %eax; add $9, %eax; syscall; ret; .fill 16, 1, 0x90\n"
        "before_cmp: xor %eax, %eax; mov $39, %al; syscall; cmp $-4096, %rax; ret\n");
extern const volatile char after_long[], before_cmp[];

static void count_changed_sites(void)
{
    for (int calls = 10; calls <= 1000; calls *= 100) {
        long sum = 0;
        for (int i = 0; i < calls; i++)
            sum += ((long (*)(void))after_long)() + ((long (*)(void))before_cmp)();
        printf("%d %ld\n", (after_long[0] == '\xe9') + (before_cmp[4] == '\xe9'), sum);
    }
}

int main(int count, char **arguments)
{
    pthread_t thread;
    wanted = arguments[count - 1];
    if (is("segv") || is("exit"))
        pthread_create(&thread, NULL, spin, NULL);
    if (is("segv"))
        *(volatile int *)(long)(zero + 16) = 1;
    if (is("divide"))
        zero = 7 / zero;
    if (is("abort"))
        abort();
    if (is("catch") || is("catch-spinning"))
        signal(SIGTERM, leave);
    if (is("catch") || is("catch-spinning") || is("wait")) {
        SHOW(0);
        is("catch-spinning") ? (long)spin(NULL) : pause();
    }
    for (int i = 0; is("absent") && i < 2; i++) {
        SHOW(syscall(SYS_io_uring_setup, 0, 0));
        SHOW(syscall(SYS_bpf, 0, 0, 0));
    }
    for (int i = 0; is("clock") && i < 100; i++)
        clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0});
    if (is("hot"))
        count_changed_sites();
    if (is("allocate") || is("touch") || is("give-back"))
        use_memory();
    if (is("user"))
        change_user();
    return is("exit") ? 42 : 0;
}
