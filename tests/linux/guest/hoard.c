/* Usage: hoard KIND. Takes more and more of one kind of thing, until it is refused. Then it says why. */
#include "../check.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>

static char bytes[60000];
static int pair[2];

static long sockets(long turn)
{
    return socket(turn % 2 ? AF_INET : AF_UNIX, SOCK_STREAM, 0);
}

static long full_pipes(long turn)
{
    return turn % 16 == 0 ? pipe2(pair, O_NONBLOCK) : write(pair[1], bytes, 4000);
}

static long full_sockets(long turn)
{
    if (turn % 4 == 0)
        return socketpair(AF_UNIX, (turn % 8 ? SOCK_STREAM : SOCK_DGRAM) | SOCK_NONBLOCK, 0, pair);
    return write(pair[1], bytes, sizeof bytes);
}

static long datagrams(long turn)
{
    struct sockaddr_in address = {AF_INET, htons(1 + turn % 60000), {htonl(INADDR_LOOPBACK + turn / 60000)}, {0}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    if (fd < 0 || bind(fd, (void *)&address, sizeof address) < 0)
        return -1;
    return sendto(fd, bytes, sizeof bytes, 0, (void *)&address, sizeof address);
}

static long interests(long turn)
{
    static int queue, first;
    if (turn < 1000)
        return first = eventfd(0, 0) - 999, 0;
    if (turn % 1000 == 0 && (queue = epoll_create1(0)) < 0)
        return -1;
    return epoll_ctl(queue, EPOLL_CTL_ADD, first + turn % 1000, &(struct epoll_event){.events = EPOLLIN});
}

static long timers(long turn)
{
    return syscall(SYS_timer_create, CLOCK_MONOTONIC, NULL, &turn);
}

static long mappings(long turn)
{
    return (long)mmap((void *)((1ul << 41) + (turn << 13)), 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

static long holes(long turn)
{
    static char *region;
    if (turn == 0)
        region = mmap(NULL, 1ul << 40, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return munmap(region + 4096 + (turn << 13), 4096);
}

static long events(long turn)
{
    char name[250];
    if (turn < 100)
        return inotify_add_watch(inotify_init(), ".", IN_CREATE);
    snprintf(name, sizeof name, "%0240ld", turn);
    if (turn > 20000)
        return errno = ENOSPC, -1;
    return mkdir(name, 0) < 0 ? -1 : rmdir(name);
}

static long reports(long turn)
{
    if (turn < 2000)
        return mappings(turn);
    int fd = open("/proc/self/smaps", O_RDONLY);
    return fd < 0 ? -1 : read(fd, bytes, 1);
}

static long signals(long turn)
{
    (void)turn;
    sigprocmask(SIG_BLOCK, &(sigset_t){{-1}}, NULL);
    return sigqueue(getpid(), SIGRTMIN, (union sigval){0});
}

static long high_descriptor(long turn)
{
    return turn == 0 ? dup2(0, (1 << 20) - 1) : (errno = 0, -1);
}

static long mapped_pages(long turn)
{
    static char *region;
    if (turn == 0) {
        int fd = open("/dev/shm/sparse", O_RDWR | O_CREAT, 0600);
        ftruncate(fd, 1 << 30);
        region = mmap(NULL, 1 << 30, PROT_READ, MAP_SHARED, fd, 0);
    }
    return region[turn << 12];
}

int main(int argc, char **argv)
{
#define KIND(name) {#name, name}
    const struct {
        const char *name;
        long (*take)(long turn);
    } kinds[] = {KIND(sockets), KIND(full_pipes), KIND(full_sockets), KIND(datagrams), KIND(interests), KIND(timers),
        KIND(mappings), KIND(holes), KIND(events), KIND(reports), KIND(signals), KIND(high_descriptor),
        KIND(mapped_pages)};
    setbuf(stdout, NULL);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){1 << 20, 1 << 20});
    setrlimit(RLIMIT_SIGPENDING, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
    for (size_t i = 0; argc == 2 && i < sizeof kinds / sizeof *kinds; i++) {
        if (strcmp(kinds[i].name, argv[1]) != 0)
            continue;
        long turn = 0;
        while (kinds[i].take(turn) != -1)
            turn++;
        printf("%ld: %s\n", turn, strerror(errno));
        return 0;
    }
    return 2;
}
