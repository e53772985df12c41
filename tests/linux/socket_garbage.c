/* Unix sockets that only descriptors queued on each other still reach are freed, and no others. */
#include "sockets.h"

#include <sys/wait.h>

static void pass(int through, int fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {NULL, 0, &(struct iovec){"x", 1}, 1, control, sizeof control, 0};
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &fd, sizeof fd);
    if (sendmsg(through, &message, 0) != 1)
        abort();
}

static int take(int from)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct msghdr message = {NULL, 0, &(struct iovec){(char[1]){0}, 1}, 1, control, sizeof control, 0};
    int fd = -1;
    if (recvmsg(from, &message, MSG_DONTWAIT) == 1 && message.msg_controllen)
        memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof fd);
    return fd;
}

/* Queues a pipe's writing end. Returns the other end, which hangs up when the queue is freed. */
static int witness(int through)
{
    int ends[2];
    if (pipe(ends) != 0)
        abort();
    pass(through, ends[1]);
    close(ends[1]);
    return ends[0];
}

/* Linux looks for garbage some time after any Unix socket is closed. */
static int is_freed(int witness, int tries)
{
    while (tries--) {
        close(socket(AF_UNIX, SOCK_STREAM, 0));
        if (poll(&(struct pollfd){witness, POLLIN, 0}, 1, 5) == 1)
            return 1;
    }
    return 0;
}

static void one_that_holds_itself(int type)
{
    struct pair it = unix_pair(type);
    pass(it.near, it.far);
    int watch = witness(it.near);
    close(it.near);
    SHOW(is_freed(watch, 3));
    close(it.far);
    SHOW(is_freed(watch, 5000));
}

static void a_cycle_that_a_live_socket_holds(void)
{
    struct pair cycle = unix_pair(SOCK_STREAM), live = unix_pair(SOCK_STREAM);
    pass(cycle.near, cycle.near);
    pass(cycle.far, cycle.far);
    int watch = witness(cycle.near);
    pass(live.near, cycle.far);
    close(cycle.near);
    close(cycle.far);
    SHOW(is_freed(watch, 3));
    int far = take(live.far), near = take(far);
    SHOW(say(near, "still connected"));
    pass(near, near);
    pass(live.near, far);
    close(near);
    close(far);
    SHOW(is_freed(watch, 3));
    close(live.far);
    SHOW(is_freed(watch, 5000));
}

static void a_listener_in_a_connection_that_it_has_not_accepted(void)
{
    int listener = listener_at(local("listener"), SOCK_STREAM), client = socket(AF_UNIX, SOCK_STREAM, 0);
    connect_to(client, local("listener"));
    pass(client, listener);
    int watch = witness(client);
    SHOW(is_freed(watch, 3));
    close(listener);
    SHOW(is_freed(watch, 5000));
    SHOW(events_after(client, POLLIN) & POLLHUP);
}

static void one_that_a_process_leaves_behind(void)
{
    struct pair it = unix_pair(SOCK_DGRAM);
    int watch = witness(it.near);
    if (fork() == 0) {
        pass(it.near, it.far);
        _exit(0);
    }
    close(it.far);
    wait(NULL);
    SHOW(is_freed(watch, 5000));
}

/* Each socket lies in the next one's queue. */
static void a_long_chain(int is_ring)
{
    struct pair first = unix_pair(SOCK_DGRAM);
    int watch = witness(first.near), last = first.far;
    for (int i = 0; i < 900; i++) {
        struct pair next = unix_pair(SOCK_DGRAM);
        pass(next.near, last);
        close(last);
        close(next.near);
        last = next.far;
    }
    if (is_ring)
        pass(first.near, last);
    SHOW(is_freed(watch, 10));
    close(last);
    SHOW(is_freed(watch, 5000));
}

int main(void)
{
    one_that_holds_itself(SOCK_STREAM);
    one_that_holds_itself(SOCK_DGRAM);
    a_cycle_that_a_live_socket_holds();
    a_listener_in_a_connection_that_it_has_not_accepted();
    one_that_a_process_leaves_behind();
    a_long_chain(0);
    a_long_chain(1);
}
