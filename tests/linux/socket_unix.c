#include "sockets.h"

static void names(void)
{
    int fd = socket(AF_UNIX, SOCK_STREAM, 0), other = socket(AF_UNIX, SOCK_STREAM, 0);
    show_address(name_of(fd));
    SHOW(events_of(fd));
    SHOW(listen(fd, 1));
    SHOW(say(fd, "x"));
    show_received(fd, 1, 0);
    SHOW(bind_to(fd, local("missing/name")));
    SHOW(bind_to(fd, local("name")));
    SHOW(bind_to(fd, local("@second")));
    SHOW(S_ISSOCK(status_of("name").st_mode));
    SHOW(open("name", O_RDONLY));
    show_address(name_of(fd));
    SHOW(bind_to(other, local("name")));
    SHOW(connect_to(other, local("name")));
    SHOW(connect_to(other, local("missing")));
    SHOW(connect_to(other, local("@missing")));
    SHOW(connect_to(other, local(".")));
    SHOW(connect_to(socket(AF_UNIX, SOCK_DGRAM, 0), local("name")));
    listen(fd, 1);
    rename("name", "moved");
    SHOW(connect_to(other, local("moved")));
    SHOW(connect_to(other, local("moved")));
    show_address(peer_of(other));
    close(fd);
    show_received(other, 1, 0);
    SHOW(connect_to(socket(AF_UNIX, SOCK_STREAM, 0), local("moved")));

    fd = listener_at(local("@abstract"), SOCK_STREAM);
    other = socket(AF_UNIX, SOCK_STREAM, 0);
    show_address(name_of(fd));
    SHOW(bind_to(other, local("@abstract")));
    SHOW(bind_to(socket(AF_UNIX, SOCK_DGRAM, 0), local("@abstract")));
    close(fd);
    SHOW(bind_to(other, local("@abstract")));
    SHOW(name_of(listener_at(local(""), SOCK_DGRAM)).length);
}

static void connections(int type)
{
    int listener = listener_at(local(""), type), fd = socket(AF_UNIX, type | SOCK_NONBLOCK, 0);
    struct address peer = {.length = sizeof peer.local};
    listen(listener, 0);
    SHOW(connect_to(fd, name_of(listener)));
    SHOW(connect_to(socket(AF_UNIX, type | SOCK_NONBLOCK, 0), name_of(listener)));
    SHOW(say(fd, "one") + say(fd, "two"));
    SHOW(events_of(listener));
    int accepted = accept(listener, &peer.any, &peer.length);
    show_address(peer);
    struct ucred who;
    getsockopt(accepted, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){sizeof who});
    SHOW(who.pid == getpid() && who.uid == geteuid() && who.gid == getegid());
    SHOW(count(accepted, FIONREAD));
    show_received(accepted, 9, MSG_PEEK);
    show_received(accepted, 2, 0);
    show_received(accepted, 9, 0);
    SHOW(write(fd, nowhere, 1));
    SHOW(say_to(fd, "addressed", name_of(listener)));

    static char bytes[8192];
    SHOW(fill(fd) > 0 && errno == EAGAIN);
    SHOW(events_of(fd));
    while (recv(accepted, bytes, sizeof bytes, MSG_DONTWAIT) > 0) {}
    SHOW(events_of(fd));

    SHOW(shutdown(fd, SHUT_WR));
    SHOW(events_of(fd));
    SHOW(events_of(accepted));
    SHOW(say(fd, "x"));
    show_received(accepted, 9, 0);
    SHOW(say(accepted, "unread"));
    close(fd);
    SHOW(events_of(accepted));
    show_received(accepted, 9, 0);
    show_received(accepted, 9, 0);
    SHOW(say(accepted, "x"));
}

static void datagrams(void)
{
    static char bytes[1 << 20];
    int server = listener_at(local("server"), SOCK_DGRAM), fd = socket(AF_UNIX, SOCK_DGRAM, 0);
    struct address from = {.length = sizeof from.local};
    SHOW(events_of(fd));
    SHOW(say(fd, "x"));
    SHOW(say_to(fd, "nameless", local("server")));
    bind_to(fd, local("@client"));
    SHOW(say_to(fd, "", local("server")));
    SHOW(count(server, FIONREAD));
    for (int i = 0; i < 2; i++) {
        from.length = sizeof from.local;
        SHOW(recvfrom(server, bytes, 2, MSG_TRUNC, &from.any, &from.length));
        show_address(from);
    }
    SHOW(connect_to(fd, local("server")));
    SHOW(say_to(socket(AF_UNIX, SOCK_DGRAM, 0), "a stranger's", local("@client")));
    set(fd, SOL_SOCKET, SO_SNDBUF, 50000);
    SHOW(send(fd, bytes, sizeof bytes, 0));
    close(server);
    SHOW(say(fd, "x"));
    SHOW(say(fd, "x"));
}

static long send_control(int fd, const char *text, int type, const void *data, size_t length)
{
    _Alignas(struct cmsghdr) char control[2000] = {0};
    struct msghdr message = {NULL, 0, &(struct iovec){(char *)text, strlen(text)}, 1, control, CMSG_SPACE(length), 0};
    *CMSG_FIRSTHDR(&message) = (struct cmsghdr){.cmsg_len = CMSG_LEN(length), .cmsg_level = SOL_SOCKET, .cmsg_type = type};
    memcpy(control + CMSG_LEN(0), data, length);
    return sendmsg(fd, &message, 0);
}

/* Returns the first number of the control data. */
static int receive_control(int fd, size_t room, int flags)
{
    _Alignas(struct cmsghdr) int control[30] = {0};
    char text[20] = {0};
    struct msghdr message = {NULL, 0, &(struct iovec){text, sizeof text}, 1, control, room, 0};
    SHOW(recvmsg(fd, &message, flags));
    printf("\"%s\", flags %#x, control %zu, length %d, type %d\n", text, message.msg_flags, (size_t)message.msg_controllen,
           control[0], control[3]);
    return control[4];
}

static void enclosures(int type)
{
    struct pair it = unix_pair(type), sent = unix_pair(SOCK_STREAM);
    int three[3] = {sent.near, sent.near, sent.near}, many[254] = {0};
    SHOW(send_control(it.near, "x", SCM_RIGHTS, &(int){-1}, sizeof(int)));
    SHOW(send_control(it.near, "x", SCM_RIGHTS, many, sizeof many));
    SHOW(send_control(it.near, "x", 99, three, sizeof three));
    for (int i = 0; i < 3; i++)
        SHOW(send_control(it.near, "files", SCM_RIGHTS, three, sizeof three));
    close(sent.near);

    int copy = receive_control(it.far, CMSG_LEN(sizeof(int)), MSG_CMSG_CLOEXEC);
    SHOW(fcntl(copy, F_GETFD));
    say(copy, "through the copy");
    show_received(sent.far, 20, 0);
    close(copy);
    receive_control(it.far, 0, 0);
    SHOW(events_of(sent.far));
    close(it.far);
    SHOW(events_of(sent.far));

    it = unix_pair(type);
    set(it.far, SOL_SOCKET, SO_PASSCRED, 1);
    say(it.near, "plain");
    SHOW(receive_control(it.far, 100, 0) == getpid());
    SHOW(send_control(it.near, "signed", SCM_CREDENTIALS, &(struct ucred){getpid(), getuid(), getgid()}, 12));
    SHOW(send_control(it.near, "short", SCM_CREDENTIALS, three, 8));
    SHOW(receive_control(it.far, 20, 0) == getpid());
}

static void *write_much(void *fd)
{
    static char bytes[3 << 20];
    return (void *)write((long)fd, bytes, sizeof bytes);
}

static void blocking(void)
{
    static char bytes[3 << 20];
    struct pair it = unix_pair(SOCK_STREAM);
    pthread_t thread;
    void *written;
    pthread_create(&thread, NULL, write_much, (void *)(long)it.near);
    SHOW(recv(it.far, bytes, sizeof bytes, MSG_WAITALL));
    pthread_join(thread, &written);
    SHOW((long)written);
}

int main(void)
{
    names();
    connections(SOCK_STREAM);
    connections(SOCK_SEQPACKET);
    datagrams();
    enclosures(SOCK_STREAM);
    enclosures(SOCK_DGRAM);
    blocking();
}
