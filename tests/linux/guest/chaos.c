/*
 * Usage: chaos FIRST_SEED COUNT
 *
 * For each seed, a child makes random calls with odd arguments. It may end in any way; the guest must live on.
 */
#include "../check.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PICK(array) ((array)[next() % COUNT(array)])

enum { CALLS = 1500, DESCRIPTORS = 24, WORDS = 512, REGION = 64 << 12 };

static uint64_t state;
static char *regions[3];
static uint64_t words[WORDS];
static volatile int *progress;

static const char *const PATHS[] = {"", ".", "..", "a", "b", "a/b", "a/", "user.a", "/dev/zero", "/dev/ptmx", "/dev/shm/a",
    "/proc/self/maps", "/proc/self/fd/5", "/proc/self/comm", "/proc/self/task", "/proc/self/smaps", "/tmp/a"};
static const uint64_t EDGES[] = {-1, -2, -100, -4096, 255, 4095, 4096, 8192, 65536, INT32_MAX, 1u << 31, UINT32_MAX,
    1ul << 32, 1ul << 43, 1ul << 62, INT64_MAX, INT64_MAX - 4095, 1ul << 63, 999999999, 0x5401, 0x5402, 0x541b, 0x8912,
    0x8933, 1031, 1033, 0x11, 0x22, 0x32};

static uint64_t next(void)
{
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 33;
}

static uint64_t argument(void)
{
    switch (next() % 12) {
    case 0:
    case 1:
        return 0;
    case 2:
        return next() % 4;
    case 3:
        return next() % 40;
    case 4:
        return 1ul << next() % 32;
    case 5:
        return PICK(EDGES);
    case 6:
        return (uintptr_t)PICK(PATHS);
    case 7:
        return (uintptr_t)PICK(regions) + (next() % 64 << 12);
    case 8:
        return 3 + next() % DESCRIPTORS;
    default:
        return (uintptr_t)&words[next() % (WORDS - 64)];
    }
}

static void open_one_of_each(void)
{
    int pair[2], file = open("a", O_RDWR | O_CREAT, 0666), listener = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {AF_INET, htons(7), {htonl(INADDR_LOOPBACK)}, {0}};
    ftruncate(file, REGION / 2);
    regions[0] = mmap((void *)(3ul << 39), REGION, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    regions[1] = mmap((void *)(5ul << 40), REGION, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    regions[2] = mmap(regions[0] + REGION, REGION, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    bind(listener, (void *)&address, sizeof address);
    listen(listener, 4);
    connect(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), (void *)&address, sizeof address);
    accept4(listener, NULL, NULL, SOCK_NONBLOCK);
    bind(socket(AF_INET, SOCK_DGRAM, 0), (void *)&address, sizeof address);
    connect(socket(AF_INET, SOCK_DGRAM, 0), (void *)&address, sizeof address);
    socket(AF_INET6, SOCK_STREAM, 0);
    socket(AF_NETLINK, SOCK_RAW, 0);
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    pipe(pair);
    epoll_create1(0);
    epoll_create1(0);
    eventfd(1, 0);
    timerfd_create(CLOCK_MONOTONIC, 0);
    signalfd(-1, &(sigset_t){{-1}}, 0);
    inotify_add_watch(inotify_init(), ".", IN_ALL_EVENTS);
    memfd_create("memory", MFD_ALLOW_SEALING);
    open(".", O_RDONLY);
    open("/dev/ptmx", O_RDWR);
    open("/proc/self/status", O_RDONLY);
}

/* These would end the parent, or take long by rights. */
static int is_left_out(long call)
{
    const long calls[] = {SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_pidfd_send_signal,
        SYS_prlimit64, SYS_exit, SYS_exit_group, SYS_rt_sigreturn, SYS_close_range, SYS_sync, SYS_syncfs, SYS_fallocate,
        SYS_arch_prctl, SYS_brk, SYS_vfork};
    for (size_t i = 0; i < COUNT(calls); i++)
        if (calls[i] == call)
            return 1;
    return 0;
}

static void interrupted(int signal)
{
    (void)signal;
}

static void make_calls(void)
{
    const pid_t self = getpid();
    for (int signal = 1; signal < SIGRTMIN; signal++)
        if (signal != SIGSEGV && signal != SIGBUS && signal != SIGILL)
            sigaction(signal, &(struct sigaction){.sa_handler = interrupted}, NULL);
    for (int stream = 0; stream < 3; stream++)
        dup2(open("/dev/null", O_RDWR | O_CLOEXEC), stream);
    syscall(SYS_close_range, 3, ~0u, 0);
    open_one_of_each();
    for (int i = 0; i < CALLS && getpid() == self; i++, ++*progress) {
        for (int j = 0; j < 24; j++)
            words[next() % WORDS] = next() % 3 ? argument() : next() % 20 | next() % 20 << 32;
        long call = next() % 2 ? next() % 80 : next() % 455;
        uint64_t first = next() % 2 ? 3 + next() % DESCRIPTORS : argument(), rest[5];
        for (size_t j = 0; j < COUNT(rest); j++)
            rest[j] = argument();
        /* Its own code and stack stay. */
        if ((call >= SYS_mmap && call <= SYS_munmap) || (call >= SYS_mremap && call <= SYS_madvise) || call == SYS_pkey_mprotect)
            first = (uintptr_t)PICK(regions) + (next() % 64 << 12);
        if (!is_left_out(call))
            syscall(call, first, rest[0], rest[1], rest[2], rest[3], rest[4]);
        sigprocmask(SIG_SETMASK, &(sigset_t){{0}}, NULL);
    }
    _exit(0);
}

int main(int argc, char **argv)
{
    struct utsname system;
    if (argc != 3 || uname(&system) != 0 || !strstr(system.release, "nabla"))
        return 2;
    /* Below the children's shared mappings, and so out of their reach. */
    progress = mmap((void *)(1ul << 42), 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    /* Else the first signal could end a child that is slow to set its own handlers. */
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = interrupted}, NULL);
    for (int seed = atoi(argv[1]), end = seed + atoi(argv[2]); seed < end; seed++) {
        printf("seed %d\n", seed);
        fflush(stdout);
        state = seed;
        pid_t child = fork();
        if (child == 0)
            make_calls();
        /* A signal ends most waits. The pauses grow, since an emulated machine is slow. A child that none helps is given up. */
        for (int stalls = 0, seen = *progress; stalls < 10 && waitpid(child, NULL, WNOHANG) == 0; seen = *progress) {
            usleep(2000 << stalls);
            stalls = seen == *progress ? stalls + 1 : 0;
            if (stalls != 0)
                kill(child, SIGUSR1);
        }
        kill(-1, SIGKILL);
        while (waitpid(-1, NULL, __WALL) > 0) {}
    }
    printf("%d calls\n", *progress);
    return 0;
}
