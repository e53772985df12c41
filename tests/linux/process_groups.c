/* Groups, sessions, orphans, stopping and continuing, pidfds, and what /proc says of another process. */
#include "children.h"
#include <poll.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>

static volatile int *shared;

static char state_of(pid_t process)
{
    char text[512] = "";
    sprintf(text, "/proc/%d/stat", process);
    int file = open(text, O_RDONLY);
    if (file < 0)
        return '-';
    read(file, text, sizeof text - 1);
    close(file);
    return strrchr(text, ')')[2];
}

static void groups(void)
{
    pid_t leader = CHILD(pause()), member = CHILD(pause()), other = CHILD(pause());
    SHOW(getpgid(leader) == getpgrp() && getsid(leader) == getsid(0));
    SHOW(setpgid(member, leader));
    SHOW(setpgid(leader, 0));
    SHOW(setpgid(member, leader));
    SHOW(kill(-leader, SIGTERM));
    SHOW(status_of(-leader, 0));
    SHOW(status_of(-leader, 0));
    SHOW(status_of(-leader, 0));
    SHOW(kill(-leader, 0));
    SHOW(waitpid(other, 0, WNOHANG));
    kill(other, SIGKILL);
    status_of(other, 0);

    shared[0] = 0;
    leader = CHILD(SHOW(setsid() == getpid()), SHOW(setsid()), SHOW(setpgid(0, 0)), shared[0] = 1, pause());
    wait_for_word(shared, 1);
    SHOW(getsid(leader) == leader);
    SHOW(setpgid(leader, getpgrp()));
    SHOW(setpgid(0, leader));
    kill(leader, SIGKILL);
    status_of(leader, 0);
}

static void stopping(void)
{
    pid_t spinner = CHILD(for (;;) shared[1]++);
    setpgid(spinner, 0);
    while (shared[1] == 0)
        usleep(100);
    kill(spinner, SIGTSTP);
    SHOW(status_of(spinner, WUNTRACED));
    int count = shared[1];
    usleep(20000);
    SHOW(shared[1] == count);
    SHOW(state_of(spinner));
    SHOW(waitpid(spinner, 0, WUNTRACED | WNOHANG));
    kill(spinner, SIGCONT);
    SHOW(status_of(spinner, WCONTINUED));
    while (shared[1] == count)
        usleep(100);
    kill(spinner, SIGSTOP);
    SHOW(status_of(spinner, WUNTRACED));
    kill(spinner, SIGKILL);
    SHOW(status_of(spinner, 0));

    /* A call goes on as if nothing had happened. */
    int ends[2];
    char byte;
    pipe(ends);
    pid_t reader = CHILD(_exit(read(ends[0], &byte, 1)));
    while (state_of(reader) != 'S')
        usleep(100);
    kill(reader, SIGSTOP);
    SHOW(status_of(reader, WUNTRACED));
    write(ends[1], "x", 1);
    usleep(5000);
    SHOW(waitpid(reader, 0, WNOHANG));
    kill(reader, SIGCONT);
    SHOW(status_of(reader, 0));
    /* Nobody could continue an orphaned group. */
    SHOW(status_of(CHILD(setsid(), raise(SIGTSTP), _exit(2)), WUNTRACED));
}

static void orphans(void)
{
    pid_t self = getpid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    status_of(CHILD(CHILD(while (getppid() != self) usleep(100); _exit(5))), 0);
    SHOW(status_of(-1, 0));
    shared[0] = 0;
    status_of(CHILD(CHILD(prctl(PR_SET_PDEATHSIG, SIGUSR2), shared[0] = 1, pause()), wait_for_word(shared, 1)), 0);
    SHOW(status_of(-1, 0));
    status_of(CHILD(setsid(), status_of(CHILD(setpgid(0, 0), raise(SIGSTOP), pause()), WUNTRACED)), 0);
    SHOW(status_of(-1, 0));
}

static void descriptors_for_processes(void)
{
    siginfo_t info;
    pid_t child = CHILD(pause());
    struct pollfd watch = {syscall(SYS_pidfd_open, child, 0), POLLIN, 0};
    SHOW(poll(&watch, 1, 0));
    SHOW(syscall(SYS_pidfd_send_signal, watch.fd, SIGINT, 0, 0));
    SHOW(poll(&watch, 1, -1));
    SHOW(state_of(child));
    SHOW(waitid(P_PIDFD, watch.fd, &info, WEXITED));
    SHOW(info.si_status);
    SHOW(state_of(child));
    SHOW(syscall(SYS_pidfd_send_signal, watch.fd, 0, 0, 0));

    /* A signalfd gives the signals of whoever reads it. */
    sigset_t set;
    struct signalfd_siginfo record;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    block_signal(SIGUSR1);
    watch.fd = signalfd(-1, &set, 0);
    child = CHILD(poll(&watch, 1, -1), read(watch.fd, &record, sizeof record), _exit((pid_t)record.ssi_pid == getppid()));
    usleep(2000);
    kill(child, SIGUSR1);
    SHOW(status_of(child, 0));
}

static void another_in_proc(void)
{
    char path[64], text[4096] = "";
    shared[0] = 0;
    pid_t child = CHILD(dup2(open("/dev/null", O_RDONLY), 77), shared[0] = 1, pause());
    wait_for_word(shared, 1);
    sprintf(path, "/proc/%d/fd/77", child);
    SHOW(readlink(path, text, sizeof text));
    SHOW(access("/proc/self/fd/77", F_OK));
    sprintf(path, "/proc/%d/cmdline", child);
    read(open(path, O_RDONLY), text, sizeof text - 1);
    SHOW(strcmp(text, program_invocation_name));
    sprintf(path, "/proc/%d/status", child);
    read(open(path, O_RDONLY), text, sizeof text - 1);
    SHOW(atoi(strstr(text, "PPid:") + 5) == getpid());
    kill(child, SIGKILL);
    status_of(child, 0);
}

/* Of two that wait for one event, one gets it. The end of the pipe wakes the other. */
static void exclusive_waiters(void)
{
    int ends[2];
    struct epoll_event event = {EPOLLIN | EPOLLEXCLUSIVE, {0}};
    pipe(ends);
    for (int count = 0; count < 2; count++) {
        pid_t child = CHILD(int watch = epoll_create(1); close(ends[1]); epoll_ctl(watch, EPOLL_CTL_ADD, ends[0], &event);
                            epoll_wait(watch, &event, 1, -1); _exit(event.events));
        while (state_of(child) != 'S')
            usleep(100);
    }
    write(ends[1], "x", 1);
    SHOW(status_of(-1, 0) >> 8);
    usleep(10000);
    SHOW(waitpid(-1, 0, WNOHANG));
    close(ends[1]);
    SHOW(status_of(-1, 0) >> 8);
}

/* More than there are bells to wake them by. */
static void a_crowd(void)
{
    enum { COUNT = 40 };
    int ends[COUNT + 1][2], token = 0;
    for (int at = 0; at <= COUNT; at++)
        pipe(ends[at]);
    for (int at = 0; at < COUNT; at++)
        CHILD(for (int lap = 0; lap < 20; lap++) {
            read(ends[at][0], &token, sizeof token);
            token++;
            write(ends[at + 1][1], &token, sizeof token);
        });
    for (int lap = 0; lap < 20; lap++) {
        write(ends[0][1], &token, sizeof token);
        read(ends[COUNT][0], &token, sizeof token);
    }
    SHOW(token);
    while (wait(0) > 0)
        continue;
}

int main(void)
{
    shared = shared_words();
    /* Whoever runs this may have had them ignored. */
    for (int number = 1; number < 32; number++)
        signal(number, SIG_DFL);
    groups();
    stopping();
    orphans();
    descriptors_for_processes();
    another_in_proc();
    exclusive_waiters();
    a_crowd();
    return 0;
}
