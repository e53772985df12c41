/* Usage: hoard KIND. Takes more and more of one kind of thing, until it is refused. Then it says why. */
#include "../check.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

static char bytes[60000];
static int pair[2], turns;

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

static long depth(long turn)
{
    char name[250];
    snprintf(name, sizeof name, "%0240d", 0);
    if (turn > 30000)
        return errno = 0, -1;
    return mkdir(name, 0700) < 0 && errno != EEXIST ? -1 : chdir(name);
}

static long depth_by_moves(long turn)
{
    char names[3][500];
    snprintf(names[0], sizeof *names, "%0240ld", turn);
    snprintf(names[1], sizeof *names, "%0240ld", turn + 1);
    snprintf(names[2], sizeof *names, "%0240ld/%0240d", turn + 1, 0);
    if (turn == 0)
        mkdir(names[0], 0700), open(names[0], O_RDONLY);
    if (turn > 30000)
        return errno = 0, -1;
    return mkdir(names[1], 0700) < 0 ? -1 : rename(names[0], names[2]);
}

static void *join_groups(void *error)
{
    static gid_t all[65536];
    eventfd_read(turns, &(eventfd_t){0});
    *(volatile int *)error = syscall(SYS_setgroups, 65536, all) < 0 ? errno : -1;
    return pause(), NULL;
}

static long groups(long turn)
{
    static volatile int error;
    if (turn == 0)
        turns = eventfd(0, EFD_SEMAPHORE);
    if (turn < 100)
        return pthread_create(&(pthread_t){0}, NULL, join_groups, (void *)&error);
    if (turn == 200)
        return errno = 0, -1;
    for (error = 0, eventfd_write(turns, 1); error == 0;)
        sched_yield();
    return (errno = error) < 0 ? 0 : -1;
}

/* All the children are made before the first takes a table of its own. */
static long tables(long turn)
{
    int status;
    if (turn == 0)
        return turns = eventfd(0, EFD_SEMAPHORE), dup2(0, 100000);
    if (turn <= 20 && syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0) == 0) {
        eventfd_read(turns, &(eventfd_t){0});
        if (unshare(CLONE_FILES) == 0)
            raise(SIGSTOP);
        _exit(errno);
    }
    if (turn <= 20)
        return 0;
    if (turn > 40)
        return errno = 0, -1;
    eventfd_write(turns, 1);
    waitpid(-1, &status, WUNTRACED);
    return WIFSTOPPED(status) ? 0 : (errno = WEXITSTATUS(status), -1);
}

static long long_lines(long turn)
{
    static int file;
    if (turn < 400)
        return depth(turn);
    if (turn == 400)
        return file = open("mapped", O_RDWR | O_CREAT, 0600);
    if (turn < 5000)
        return (long)mmap(NULL, 4096, PROT_READ, MAP_SHARED, file, 0);
    return reports(turn);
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
        KIND(mapped_pages), KIND(depth), KIND(depth_by_moves), KIND(groups), KIND(tables), KIND(long_lines)};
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
