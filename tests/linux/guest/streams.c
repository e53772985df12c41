/* Uses the standard streams as its argument says, and reports on stderr. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

static char block[4096];

static int events_of_output(int wanted, int milliseconds)
{
    struct pollfd one = {1, wanted, 0};
    poll(&one, 1, milliseconds);
    return one.revents;
}

static void fill_without_blocking(void)
{
    int watcher = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLOUT | EPOLLET};
    epoll_ctl(watcher, EPOLL_CTL_ADD, 1, &event);
    fprintf(stderr, "empty: %d %d\n", events_of_output(POLLOUT, 0), epoll_wait(watcher, &event, 1, 0));
    fcntl(1, F_SETFL, O_NONBLOCK);
    long total = 0;
    for (long count; (count = write(1, block, sizeof block)) > 0;)
        total += count;
    const char *error = strerrorname_np(errno);
    fprintf(stderr, "%s: %d %d after %ld.\n", error, events_of_output(POLLOUT, 0), epoll_wait(watcher, &event, 1, 0), total);
    fprintf(stderr, "read: %d", epoll_wait(watcher, &event, 1, -1));
    fprintf(stderr, " %d\n", events_of_output(POLLOUT, -1));
    fprintf(stderr, "closed: %d", events_of_output(0, -1) & (POLLERR | POLLHUP) ? 1 : 0);
    signal(SIGPIPE, SIG_IGN);
    write(1, block, 1);
    fprintf(stderr, " %s\n", strerrorname_np(errno));
}

static void splice_through_a_file(void)
{
    int file = open("/tmp/spliced", O_RDWR | O_CREAT, 0600);
    splice(0, NULL, file, NULL, 1, SPLICE_F_NONBLOCK);
    fprintf(stderr, "%s\n", strerrorname_np(errno));
    while (splice(0, NULL, file, NULL, 1 << 20, 0) > 0)
        ;
    for (off_t offset = 0; splice(file, &offset, 1, NULL, 1 << 20, 0) > 0;)
        ;
}

int main(int count, char **words)
{
    if (count > 1 && strcmp(words[1], "splice") == 0)
        splice_through_a_file();
    else
        fill_without_blocking();
}
