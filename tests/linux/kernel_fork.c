/* What a child gets from its parent, what they share, and how the parent learns of its end. */
#include "children.h"
#include <pthread.h>
#include <spawn.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>

extern char **environ;
static volatile int private_word = 1;

static void *nap(void *unused)
{
    pause();
    return unused;
}

static void endings(void)
{
    pid_t parent = getpid(), child;
    SHOW(status_of(-1, 0));
    SHOW(status_of(CHILD(_exit(7)), 0));
    SHOW(status_of(CHILD(_exit(getppid() == parent && getpid() != parent)), 0));
    SHOW(status_of(CHILD(raise(SIGTERM)), 0));
    SHOW(WTERMSIG(status_of(CHILD(*(volatile int *)8 = 0), 0)));

    child = CHILD(for (;;) private_word++);
    SHOW(waitpid(child, 0, WNOHANG));
    SHOW(kill(child, SIGKILL));
    siginfo_t info;
    SHOW(waitid(P_PID, child, &info, WEXITED | WNOWAIT));
    SHOW(info.si_pid == child && info.si_code == CLD_KILLED && info.si_status == SIGKILL);
    SHOW(kill(child, 0));
    struct rusage usage;
    SHOW(wait4(-1, 0, 0, &usage) == child);
    SHOW(kill(child, 0));

    block_signal(SIGCHLD);
    child = CHILD(_exit(3));
    info = take_signal(SIGCHLD);
    SHOW(info.si_pid == child && info.si_code == CLD_EXITED && info.si_status == 3);
    SHOW(status_of(0, 0));
    signal(SIGCHLD, SIG_IGN);
    SHOW(status_of(CHILD(usleep(1000)), 0));
    signal(SIGCHLD, SIG_DFL);
}

static void memory(void)
{
    volatile int *shared = shared_words();
    char *pages = mmap(0, 3 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(pages, 5, 3 * 4096);
    SHOW(madvise(pages + 4096, 4096, MADV_WIPEONFORK));
    SHOW(madvise(pages + 8192, 4096, MADV_DONTFORK));
    SHOW(madvise((void *)shared, 4096, MADV_WIPEONFORK));
    SHOW(WTERMSIG(status_of(CHILD(private_word = 9, shared[0] = pages[0], shared[1] = pages[4096] + 1, shared[2] = pages[8192]), 0)));
    SHOW(private_word * 1000 + shared[0] * 100 + shared[1] * 10 + shared[2]);
    SHOW(pages[4096] + pages[8192]);

    for (int child = 0; child < 2; child++)
        status_of(CHILD(getrandom((void *)(shared + 2 * child), 8, 0)), 0);
    getrandom((void *)(shared + 4), 8, 0);
    SHOW(shared[0] != shared[2] && shared[0] != shared[4] && shared[2] != shared[4]);

    pthread_mutexattr_t kind;
    pthread_mutex_t *mutex = (void *)(shared + 16);
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(mutex, &kind);
    shared[0] = 0;
    for (int child = 0; child < 4; child++)
        CHILD(for (int turn = 0; turn < 3000; turn++) {
            pthread_mutex_lock(mutex);
            shared[0]++;
            pthread_mutex_unlock(mutex);
        });
    while (wait(0) > 0)
        continue;
    SHOW(shared[0]);
    status_of(CHILD(pthread_mutex_lock(mutex)), 0);
    SHOW(pthread_mutex_lock(mutex) == EOWNERDEAD);
}

static void files(void)
{
    int file = open("file", O_RDWR | O_CREAT, 0600), ends[2];
    status_of(CHILD(write(file, "abc", 3), close(file), chdir("/"), umask(0)), 0);
    SHOW(lseek(file, 0, SEEK_CUR));
    SHOW(access("file", F_OK));
    SHOW(lockf(file, F_LOCK, 0));
    SHOW(status_of(CHILD(_exit(lockf(file, F_TLOCK, 0) ? errno : 0)), 0) >> 8);

    static char bytes[1 << 20];
    long total = 0, count;
    pipe(ends);
    pid_t writer = CHILD(write(ends[1], bytes, sizeof bytes));
    close(ends[1]);
    while ((count = read(ends[0], bytes, 5000)) > 0)
        total += count;
    SHOW(total);
    SHOW(status_of(writer, 0));

    union { struct cmsghdr header; char room[CMSG_SPACE(sizeof(int))]; } control = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, 1}, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    status_of(CHILD(control.header.cmsg_len = CMSG_LEN(sizeof(int)), control.header.cmsg_level = SOL_SOCKET,
                    control.header.cmsg_type = SCM_RIGHTS, file = open("file", O_RDONLY),
                    memcpy(CMSG_DATA(&control.header), &file, sizeof file), sendmsg(ends[1], &message, 0)), 0);
    SHOW(recvmsg(ends[0], &message, 0));
    memcpy(&file, CMSG_DATA(&control.header), sizeof file);
    SHOW(read(file, bytes, 10));
}

static void what_is_left_behind(void)
{
    pthread_t thread;
    sigset_t pending;
    struct itimerval timer;
    pthread_create(&thread, 0, nap, 0);
    block_signal(SIGUSR1);
    raise(SIGUSR1);
    alarm(1000);
    SHOW(status_of(CHILD(sigpending(&pending), getitimer(ITIMER_REAL, &timer),
                         _exit(sigismember(&pending, SIGUSR1) + (timer.it_value.tv_sec != 0))), 0));
    SHOW(status_of(CHILD(pthread_create(&thread, 0, nap, 0), usleep(1000), _exit(4)), 0));
}

static void borrowing(char *self)
{
    char *words[] = {self, "again", 0};
    pid_t child = vfork();
    if (child == 0) {
        private_word = 2;
        _exit(6);
    }
    SHOW(private_word);
    SHOW(status_of(child, 0));
    SHOW(posix_spawn(&child, "/missing", 0, 0, words, environ));
    SHOW(posix_spawn(&child, self, 0, 0, words, environ));
    SHOW(status_of(child, 0));
    SHOW(status_of(CHILD(posix_spawn(&child, self, 0, 0, words, environ), wait(0), execv(self, words)), 0));
    SHOW(status_of(-1, WNOHANG));
}

int main(int count, char **words)
{
    if (count > 1)
        return 40 + private_word;
    endings();
    memory();
    files();
    borrowing(words[0]);
    what_is_left_behind();
    return 0;
}
