/* TCP's urgent data. */
#include "sockets.h"

static long say_urgently(int fd, const char *text) { return send(fd, text, strlen(text), MSG_OOB); }

static void show_place(int fd)
{
    printf("events %#x, at the mark %d, unread %d\n", events_of(fd), sockatmark(fd), count(fd, FIONREAD));
}

/* Returns once the peer has all that was written. */
static void settle(int fd)
{
    while (count(fd, TIOCOUTQ) != 0)
        usleep(1000);
}

static void in_the_middle(int is_inline)
{
    struct pair it = tcp_pair();
    SHOW(set(it.far, SOL_SOCKET, SO_OOBINLINE, is_inline));
    show_received(it.far, 1, MSG_OOB);
    SHOW(say_urgently(it.near, "before!") + say(it.near, "after"));
    settle(it.near);
    show_place(it.far);
    show_received(it.far, 9, MSG_OOB | MSG_PEEK);
    show_received(it.far, 2, 0);
    show_received(it.far, 9, MSG_WAITALL);
    show_place(it.far);
    show_received(it.far, 9, MSG_PEEK);
    show_received(it.far, 9, MSG_OOB);
    show_received(it.far, 9, MSG_OOB);
    show_place(it.far);
    show_received(it.far, 9, 0);
    show_place(it.far);
}

static void alone_and_repeated(void)
{
    struct pair it = tcp_pair();
    say_urgently(it.near, "1");
    SHOW(events_after(it.far, POLLPRI));
    say_urgently(it.near, "a2");
    say_urgently(it.near, "b3");
    settle(it.near);
    show_received(it.far, 9, MSG_OOB);
    show_received(it.far, 9, 0);
    show_received(it.far, 9, MSG_DONTWAIT);
    show_place(it.far);
}

static void the_owner_is_told(void)
{
    struct pair it = tcp_pair();
    sigset_t urgent = {0};
    sigaddset(&urgent, SIGURG);
    sigprocmask(SIG_BLOCK, &urgent, NULL);
    fcntl(it.far, F_SETOWN, getpid());
    say_urgently(it.near, "!");
    SHOW(sigtimedwait(&urgent, NULL, &(struct timespec){30, 0}));
}

int main(void)
{
    in_the_middle(0);
    in_the_middle(1);
    alone_and_repeated();
    the_owner_is_told();
    SHOW(say_urgently(unix_pair(SOCK_DGRAM).near, "!"));
    SHOW(say_urgently(socket(AF_INET, SOCK_DGRAM, 0), "!"));
}
