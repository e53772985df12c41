/* What /proc/net and /sys/class/net say, of this program's own sockets and of the loopback interface. */
#include "sockets.h"

static char line[400];

/* Leaves in `line` the first that holds the text, or nothing. */
static char *find(const char *path, const char *text)
{
    FILE *file = fopen(path, "r");
    do
        line[0] = 0;
    while (fgets(line, sizeof line, file) && !strstr(line, text));
    fclose(file);
    return line;
}

static void show_words(const char *text)
{
    char word[100];
    for (int length; sscanf(text, "%99s%n", word, &length) == 1; text += length)
        printf("%s ", word);
    puts("");
}

static void show_socket(const char *path, int fd)
{
    FILE *file = fopen(path, "r");
    char ours[40], theirs[40];
    unsigned port, peer, state, outgoing, incoming, user, inode;
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "%*d: %39[0-9A-F]:%X %39[0-9A-F]:%X %X %X:%X %*X:%*X %*X %u %*d %u", ours, &port, theirs, &peer, &state,
                   &outgoing, &incoming, &user, &inode) == 9 && inode == status_of_open(fd).st_ino)
            printf("%s: %s to %s, ports %d %d, state %X, unread %u, our user %d\n", path, ours, theirs, (int)port == port_of(fd),
                   peer == ntohs(peer_of(fd).v4.sin_port), state, strstr(path, "udp") ? !!incoming : incoming, user == geteuid());
    fclose(file);
}

static void internet(void)
{
    int listener = listener_at(ip("127.0.0.1", 0), SOCK_STREAM), both = listener_at(ip("::", 0), SOCK_STREAM);
    int near = socket(AF_INET, SOCK_STREAM, 0), datagrams = listener_at(ip("::1", 0), SOCK_DGRAM);
    show_socket("/proc/net/tcp", near);
    show_socket("/proc/net/tcp", listener);
    connect_to(near, ip("127.0.0.1", port_of(both)));
    events_after(both, POLLIN);
    show_socket("/proc/self/net/tcp6", both);
    int far = accept(both, NULL, NULL);
    say(near, "unread");
    events_after(far, POLLIN);
    show_socket("/proc/net/tcp", near);
    show_socket("/proc/net/tcp", far);
    show_socket("/proc/thread-self/net/tcp6", far);

    char waiting[40];
    snprintf(waiting, sizeof waiting, ":%04X 0100007F:%04X 06 ", port_of(near), port_of(both));
    close(near);
    show_received(far, 9, MSG_WAITALL);
    show_socket("/proc/net/tcp6", far);
    close(far);
    for (int tries = 0; tries < 10000 && !*find("/proc/net/tcp", waiting); tries++)
        usleep(1000);
    SHOW(*line != 0);

    show_socket("/proc/net/udp6", datagrams);
    connect_to(datagrams, name_of(datagrams));
    say(datagrams, "unread");
    events_after(datagrams, POLLIN);
    show_socket("/proc/net/udp6", datagrams);
    show_socket("/proc/net/udp", listener_at(ip("127.0.0.3", 0), SOCK_DGRAM));

    struct stat through_link, own = status_of_open(listener);
    SHOW(stat(proc_path(listener), &through_link));
    SHOW(through_link.st_ino == own.st_ino && through_link.st_dev == own.st_dev && S_ISSOCK(through_link.st_mode));
    SHOW(strtoul(link_text(proc_path(listener)) + strlen("socket:["), NULL, 10) == own.st_ino);
}

static void show_unix(int fd)
{
    FILE *file = fopen("/proc/net/unix", "r");
    unsigned flags, type, state, inode;
    int end;
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "%*s %*X %*X %X %X %X %u%n", &flags, &type, &state, &inode, &end) == 4 && inode == status_of_open(fd).st_ino)
            printf("flags %X, type %u, state %u, name%s", flags, type, state, line + end);
    fclose(file);
}

static void unix_sockets(void)
{
    int listener = listener_at(local("path"), SOCK_STREAM), near = socket(AF_UNIX, SOCK_STREAM, 0);
    show_unix(listener);
    show_unix(near);
    connect_to(near, local("path"));
    show_unix(near);
    show_unix(accept(listener, NULL, NULL));
    show_unix(listener_at(local("@socket_tables"), SOCK_DGRAM));
}

static void interfaces(void)
{
    char path[100];
    unsigned long before, after;
    for (const char **name = (const char *[]){"tcp", "tcp6", "udp", "udp6", "raw", "unix", "dev", "route", "arp", NULL}; *name; name++) {
        snprintf(path, sizeof path, "/proc/net/%s", *name);
        show_words(find(path, ""));
    }
    show_words(find("/proc/net/if_inet6", "00000000000000000000000000000001"));
    SHOW(sscanf(find("/proc/net/sockstat", "TCP:"), "TCP: inuse %lu orphan %*d tw %*d alloc %*d mem %lu", &before, &after) + (before > 0));
    sscanf(find("/proc/net/dev", " lo:"), " lo: %lu", &before);
    struct pair it = tcp_pair();
    SHOW(write(it.near, line, sizeof line) + recv(it.far, line, sizeof line, MSG_WAITALL));
    sscanf(find("/proc/net/dev", " lo:"), " lo: %lu", &after);
    SHOW(after > before + sizeof line);
    for (const char **name = (const char *[]){"address", "flags", "ifindex", "mtu", "operstate", "type", NULL}; *name; name++) {
        snprintf(path, sizeof path, "/sys/class/net/lo/%s", *name);
        printf("%s: %s", *name, find(path, ""));
    }
    puts(link_text("/sys/class/net/lo"));
    SHOW(access("/sys/class/net/missing", F_OK));
}

int main(void)
{
    internet();
    unix_sockets();
    interfaces();
}
