/*
 * parallel_calls threads|processes SECONDS pipe|unix|tcp|FOLDER|append|stat|readlink|open|poll|futex
 * Prints the calls a second of one worker, and then of two. Each writes 1 KiB to its own channel and reads it back,
 * or makes the pair of calls in `PAIRS` on a file or a pipe of its own.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { MESSAGE = 1024, FILE_SIZE = 256 * MESSAGE, TURNS_BETWEEN_LOOKS = 16 };

struct channel {
    int out, in, epoll;
    char path[4096], link[4200];
};

static const char *kind;
/* Both workers count the calls between the same two moments, so that taking turns on one core gains nothing. */
static double begin, end;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void connect_on_loopback(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    MUST(bind(listener, &address, length) == 0 && listen(listener, 1) == 0);
    MUST(getsockname(listener, &address, &length) == 0);
    MUST(connect(ends[1] = socket(AF_INET, SOCK_STREAM, 0), &address, length) == 0);
    MUST(setsockopt(ends[1], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    MUST((ends[0] = accept(listener, NULL, NULL)) >= 0);
    close(listener);
}

/* Two lines of a log, which is emptied now and then. */
static void append_twice(const struct channel *channel)
{
    static __thread unsigned turn;
    static const char line[64];
    MUST(write(channel->out, line, sizeof line) == sizeof line && write(channel->out, line, sizeof line) == sizeof line);
    MUST(++turn % 8192 != 0 || ftruncate(channel->out, 0) == 0);
}

static void stat_and_access(const struct channel *channel)
{
    struct stat status;
    MUST(stat(channel->path, &status) == 0 && access(channel->path, R_OK) == 0);
}

static void readlink_and_fstat(const struct channel *channel)
{
    struct stat status;
    char text[64];
    MUST(readlink(channel->link, text, sizeof text) > 0 && fstat(channel->in, &status) == 0);
}

static void open_and_close(const struct channel *channel)
{
    MUST(close(open(channel->path, O_RDONLY)) == 0);
}

static void poll_and_epoll_wait(const struct channel *channel)
{
    struct pollfd asked = {channel->in, POLLIN, 0};
    struct epoll_event event;
    MUST(poll(&asked, 1, -1) == 1 && epoll_wait(channel->epoll, &event, 1, -1) == 1);
}

static void futex_and_sigprocmask(const struct channel *channel)
{
    sigset_t none = {0}, old;
    MUST(syscall(SYS_futex, &channel->in, FUTEX_WAKE_PRIVATE, 1) == 0 && sigprocmask(SIG_SETMASK, &none, &old) == 0);
}

static const struct {
    const char *name, *channel;
    void (*calls)(const struct channel *);
} PAIRS[] = {
    {"append", "/dev/shm", append_twice},
    {"stat", ".", stat_and_access},
    {"readlink", ".", readlink_and_fstat},
    {"open", ".", open_and_close},
    {"poll", "pipe", poll_and_epoll_wait},
    {"futex", "pipe", futex_and_sigprocmask},
};
static void (*pair)(const struct channel *);

static void prepare_for_pair(struct channel *channel)
{
    if (channel->path[0]) {
        snprintf(channel->link, sizeof channel->link, "%s.link", channel->path);
        MUST(symlink(channel->path, channel->link) == 0 && fcntl(channel->out, F_SETFL, O_APPEND) == 0);
    } else {
        MUST(write(channel->out, "", 1) == 1 && (channel->epoll = epoll_create1(0)) >= 0);
        MUST(epoll_ctl(channel->epoll, EPOLL_CTL_ADD, channel->in, &(struct epoll_event){.events = EPOLLIN}) == 0);
    }
}

static void open_channel(struct channel *channel)
{
    int ends[2];
    if (!strcmp(kind, "pipe")) {
        MUST(pipe(ends) == 0);
    } else if (!strcmp(kind, "unix")) {
        MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    } else if (!strcmp(kind, "tcp")) {
        connect_on_loopback(ends);
    } else {
        snprintf(channel->path, sizeof channel->path, "%s/calls-XXXXXX", kind);
        MUST((ends[0] = ends[1] = mkstemp(channel->path)) >= 0);
    }
    channel->in = ends[0];
    channel->out = ends[1];
    if (pair)
        prepare_for_pair(channel);
}

static void write_and_read(const struct channel *channel, long *message, long turn)
{
    long received[MESSAGE / sizeof(long)];
    off_t offset = turn * MESSAGE % FILE_SIZE;
    message[0] = turn;
    if (channel->path[0])
        MUST(pwrite(channel->out, message, MESSAGE, offset) == MESSAGE &&
             pread(channel->in, received, MESSAGE, offset) == MESSAGE);
    else
        MUST(write(channel->out, message, MESSAGE) == MESSAGE && read(channel->in, received, MESSAGE) == MESSAGE);
    MUST(received[0] == turn);
}

static void *work(void *calls)
{
    struct channel channel = {0};
    long message[MESSAGE / sizeof(long)] = {0}, turn = 0, counted = 0;
    open_channel(&channel);
    for (double time; (time = now()) < end; counted += time >= begin ? 2 * TURNS_BETWEEN_LOOKS : 0)
        for (int i = 0; i < TURNS_BETWEEN_LOOKS; i++)
            pair ? pair(&channel) : write_and_read(&channel, message, ++turn);
    MUST(!channel.link[0] || unlink(channel.link) == 0);
    MUST(!channel.path[0] || unlink(channel.path) == 0);
    *(long *)calls = counted;
    return NULL;
}

/* The calls before `begin` make the file, and give a runtime the time to patch them and to find a second core. */
static void schedule(double seconds)
{
    begin = now() + seconds / 3;
    end = begin + seconds;
}

int main(int count, char **words)
{
    if (count != 4)
        return 2;
    double seconds = atof(words[2]);
    long *calls = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    MUST(calls != MAP_FAILED);
    kind = words[3];
    for (size_t i = 0; i < sizeof PAIRS / sizeof *PAIRS; i++)
        if (!strcmp(words[3], PAIRS[i].name))
            kind = PAIRS[i].channel, pair = PAIRS[i].calls;
    schedule(seconds);
    work(&calls[0]);

    /* A runtime may serve calls another way once there is a second process. The better of the two rates counts. */
    int gate[2];
    MUST(pipe(gate) == 0);
    pid_t sleeper = fork();
    if (sleeper == 0)
        _exit(read(gate[0], gate, 1) != 1);
    schedule(seconds);
    work(&calls[3]);
    MUST(write(gate[1], "", 1) == 1 && wait(NULL) == sleeper);

    schedule(seconds);
    if (!strcmp(words[1], "threads")) {
        pthread_t other;
        MUST(pthread_create(&other, NULL, work, &calls[1]) == 0);
        work(&calls[2]);
        pthread_join(other, NULL);
    } else {
        int status;
        if (fork() == 0)
            _exit(work(&calls[1]) != NULL);
        work(&calls[2]);
        MUST(wait(&status) > 0 && status == 0);
    }
    printf("%f %f\n", (calls[0] > calls[3] ? calls[0] : calls[3]) / seconds, (calls[1] + calls[2]) / seconds);
    return 0;
}
