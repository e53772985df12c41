/* Signal-driven I/O, on sockets, pipes and terminals. */
#include "sockets.h"

#include <pty.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

static sigset_t ours;

/* Shows the first signal and drops the rest, since Linux may repeat itself. */
static void show_signal(const char *occasion, int fd, int seconds)
{
    siginfo_t info = {0};
    int number = sigtimedwait(&ours, &info, &(struct timespec){seconds, 0});
    printf("%s: signal %d, code %d, band %#lx, its descriptor %d\n", occasion, number == SIGRTMIN ? 100 : number,
           info.si_code, (long)info.si_band, info.si_fd == fd);
    while (sigtimedwait(&ours, NULL, &(struct timespec){0, 0}) > 0)
        ;
}

#define EXPECT(fd, ...) ((void)!(__VA_ARGS__), show_signal(#__VA_ARGS__, fd, 30))
#define EXPECT_NONE(fd, ...) ((void)!(__VA_ARGS__), show_signal(#__VA_ARGS__, fd, 0))

static int watched(int fd)
{
    fcntl(fd, F_SETOWN, getpid());
    fcntl(fd, F_SETSIG, SIGRTMIN);
    fcntl(fd, F_SETFL, O_ASYNC | O_NONBLOCK);
    return fd;
}

static void drain(int fd, long length)
{
    static char bytes[65536];
    while (length > 0)
        length -= read(fd, bytes, sizeof bytes);
}

static void settings(void)
{
    struct pair it = unix_pair(SOCK_STREAM);
    struct f_owner_ex owner = {0};
    SHOW(fcntl(it.near, F_GETOWN_EX, &owner) ?: (int)owner.type * 10 + owner.pid);
    SHOW(fcntl(it.near, F_SETOWN, 4194303));
    SHOW(fcntl(it.near, F_SETOWN_EX, &(struct f_owner_ex){7, getpid()}));
    SHOW(fcntl(it.near, F_SETSIG, 65));
    SHOW(fcntl(it.near, F_GETSIG));
    SHOW(ioctl(it.near, FIOSETOWN, &(int){getpid()}));
    SHOW(count(it.near, SIOCGPGRP) == getpid() && fcntl(it.near, F_GETOWN) == getpid());
    EXPECT_NONE(it.near, say(it.far, "before"));
    SHOW(ioctl(it.near, FIOASYNC, &(int){1}));
    SHOW(fcntl(it.near, F_GETFL) & O_ASYNC);
    EXPECT(it.near, say(it.far, "plain"));
    SHOW(fcntl(it.near, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, gettid()}));
    SHOW(fcntl(it.near, F_GETOWN_EX, &owner) ?: (int)owner.type * 10 + (owner.pid == gettid()));
    SHOW(fcntl(it.near, F_SETSIG, SIGRTMIN));
    EXPECT(it.near, say(it.far, "to a thread"));

    struct signalfd_siginfo record;
    say(it.far, "through a file");
    SHOW(read(signalfd(-1, &ours, 0), &record, sizeof record));
    printf("code %d, band %#x, its descriptor %d\n", record.ssi_code, record.ssi_band, record.ssi_fd == it.near);
    SHOW(fcntl(it.near, F_SETFL, 0));
    EXPECT_NONE(it.near, say(it.far, "after"));

    int counter = eventfd(0, 0), file = file_with("file", "");
    SHOW(fcntl(counter, F_SETFL, O_ASYNC) + (fcntl(counter, F_GETFL) & O_ASYNC));
    SHOW(ioctl(counter, FIOASYNC, &(int){1}));
    SHOW(ioctl(file, FIOASYNC, &(int){1}));
    SHOW(ioctl(file, FIOASYNC, &(int){0}));
}

static void other_owners(void)
{
    struct pair it = unix_pair(SOCK_STREAM);
    int child = fork(), status;
    if (child == 0) {
        sigprocmask(SIG_UNBLOCK, &ours, NULL);
        pause();
        _exit(0);
    }
    setpgid(child, child);
    SHOW(fcntl(it.near, F_SETOWN, -child) + fcntl(it.near, F_SETFL, O_ASYNC));
    SHOW(fcntl(it.near, F_GETOWN) == -child);
    say(it.far, "to a group");
    wait(&status);
    SHOW(WTERMSIG(status));
    SHOW(fcntl(it.near, F_GETOWN));
}

static void streams(struct pair it)
{
    int fd = watched(it.near);
    EXPECT(fd, say(it.far, "data"));
    show_received(fd, 9, 0);
    EXPECT_NONE(fd, say(fd, "our own"));
    show_received(it.far, 9, 0);
    EXPECT(fd, (drain(it.far, fill(fd)), 0));
    EXPECT(fd, shutdown(it.far, SHUT_WR));
    fcntl(fd, F_SETFL, 0);
}

static void connections(void)
{
    int listener = watched(listener_at(ip("127.0.0.1", 0), SOCK_STREAM)), fd = watched(socket(AF_INET, SOCK_STREAM, 0));
    EXPECT(listener, connect_to(socket(AF_INET, SOCK_STREAM, 0), name_of(listener)));
    fcntl(listener, F_SETFL, 0);
    accept(listener, NULL, NULL);
    EXPECT(fd, connect_to(fd, name_of(listener)));
    int far = accept(listener, NULL, NULL);
    setsockopt(far, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    EXPECT(fd, close(far));

    fd = watched(listener_at(ip("::1", 0), SOCK_DGRAM));
    EXPECT(fd, say_to(socket(AF_INET6, SOCK_DGRAM, 0), "datagram", name_of(fd)));
    listener = watched(listener_at(local("listener"), SOCK_STREAM));
    EXPECT(listener, connect_to(socket(AF_UNIX, SOCK_STREAM, 0), local("listener")));
    struct pair it = unix_pair(SOCK_STREAM);
    EXPECT(it.near, (watched(it.near), close(it.far)));
}

static void pipes(void)
{
    static char page[4096];
    int ends[2];
    SHOW(pipe(ends));
    EXPECT(ends[0], (watched(ends[0]), write(ends[1], "x", 1)));
    EXPECT(ends[0], close(ends[1]));
    SHOW(pipe(ends));
    watched(ends[1]);
    while (write(ends[1], page, sizeof page) > 0)
        ;
    EXPECT_NONE(ends[1], 0);
    EXPECT(ends[1], read(ends[0], page, sizeof page));

    int watcher = watched(inotify_init());
    inotify_add_watch(watcher, ".", IN_CREATE);
    EXPECT(watcher, mkdir("new", 0755));
}

static void terminals(void)
{
    int master, slave;
    SHOW(openpty(&master, &slave, NULL, NULL, NULL));
    fcntl(slave, F_SETFL, O_ASYNC);
    SHOW(fcntl(slave, F_GETOWN) == getpid());
    EXPECT_NONE(slave, write(master, "half a", 6));
    EXPECT(slave, write(master, " line\n", 6));
    fcntl(slave, F_SETFL, 0);
    show_read(slave, 100);
    drain(master, strlen("half a line\r\n"));
    EXPECT(master, (watched(master), write(slave, "x", 1)));
}

int main(void)
{
    sigaddset(&ours, SIGIO);
    sigaddset(&ours, SIGRTMIN);
    sigprocmask(SIG_BLOCK, &ours, NULL);
    settings();
    other_owners();
    streams(unix_pair(SOCK_STREAM));
    streams(tcp_pair());
    connections();
    pipes();
    terminals();
}
