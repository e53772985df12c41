/* flock, POSIX and open-file locks, between the open files and threads of one process. */
#include "files.h"

#include <pthread.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/time.h>

static int lock(int fd, int command, short type, off_t start, off_t length)
{
    return fcntl(fd, command, &(struct flock){.l_type = type, .l_start = start, .l_len = length});
}

static void show_obstacle(int fd, off_t at)
{
    struct flock found;
    memset(&found, 0xaa, sizeof found);
    found.l_type = F_WRLCK, found.l_whence = SEEK_SET, found.l_start = at, found.l_len = 1, found.l_pid = 0;
    fcntl(fd, F_OFD_GETLK, &found);
    printf("padding %x %x, ", ((unsigned *)&found)[1], ((unsigned *)&found)[7]);
    printf("at %ld: type %d, %ld+%ld, pid %d\n", at, found.l_type, found.l_start, found.l_len,
           found.l_pid == getpid() ? 1 : found.l_pid);
}

static void ranges(void)
{
    int fd = file_with("ranges", "0123456789"), watcher = open("ranges", O_RDONLY);
    SHOW(lock(fd, F_SETLK, F_WRLCK, 10, 10) | lock(fd, F_SETLK, F_WRLCK, 30, -10));
    show_obstacle(watcher, 10);
    SHOW(lock(fd, F_SETLK, F_RDLCK, 14, 2) | lock(fd, F_SETLK, F_UNLCK, 20, 2) | lock(fd, F_OFD_SETLK, F_RDLCK, 50, 0));
    for (int at = 9; at < 60; at += 3)
        show_obstacle(watcher, at);
    SHOW(lock(fd, F_OFD_SETLK, F_RDLCK, 10, 1));
    SHOW(lock(watcher, F_OFD_SETLK, F_RDLCK, 14, 2));
    SHOW(lock(watcher, F_SETLK, F_WRLCK, 0, 1));
    SHOW(lock(fd, F_SETLK, F_WRLCK, 5, -6));
    SHOW(lock(fd, F_SETLK, F_WRLCK, 0x7fffffffffffffff, 2));
    SHOW(lock(fd, F_SETLK, 9, 0, 1));
    SHOW(fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_whence = SEEK_END, .l_start = -8, .l_len = 1}));
    show_obstacle(watcher, 2);
    SHOW(close(open("ranges", O_RDONLY)));
    show_obstacle(watcher, 10);
    show_obstacle(watcher, 50);
    SHOW(close(fd));
    show_obstacle(watcher, 50);
}

static volatile int released;

static void *release_soon(void *fd)
{
    usleep(20000);
    released = 1;
    close(*(int *)fd);
    return NULL;
}

static void ignore(int signal)
{
    (void)signal;
}

static void whole_files(void)
{
    int first = file_with("whole", ""), copy = dup(first), second = open("whole", O_RDONLY);
    pthread_t thread;
    SHOW(flock(first, LOCK_SH) | flock(second, LOCK_SH) | flock(second, LOCK_UN) | flock(copy, LOCK_EX));
    SHOW(lock(second, F_OFD_SETLK, F_RDLCK, 0, 0));
    SHOW(close(first));
    SHOW(flock(second, LOCK_SH | LOCK_NB));
    SHOW(flock(second, 0));

    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL);
    int interrupted = flock(second, LOCK_EX) == -1 && errno == EINTR;
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    SHOW(interrupted);

    pthread_create(&thread, NULL, release_soon, &copy);
    SHOW(flock(second, LOCK_EX) ?: released);
    pthread_join(thread, NULL);
}

int main(void)
{
    ranges();
    whole_files();
    return 0;
}
