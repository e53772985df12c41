/*
 * talk STEP...   takes one TCP connection through the steps, and prints a line for each.
 *
 * connect:ADDRESS:PORT, accept:PORT
 * write:COUNT    the bytes of a stream go 0, 1, ... 250, 0, ...
 * fill           writes until that has been impossible for a while, and prints how much
 * flood          writes until it fails
 * read           up to the end or an error
 * urgent         waits for an urgent byte, and sends it back as one
 * shut, close, reset
 * keep-alive     with all times at one second
 * user-timeout   of half a second
 * wait           for a line on stdin
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PERIOD = 251, CHUNK = 1 << 16 };
static unsigned char pattern[CHUNK + PERIOD], buffer[CHUNK];
static long written;
static int peer;

static int put(long most, int flags)
{
    ssize_t count = send(peer, pattern + written % PERIOD, most < CHUNK ? most : CHUNK, flags | MSG_NOSIGNAL);
    written += count > 0 ? count : 0;
    return count < 0;
}

static int take(long *count)
{
    ssize_t length;
    for (*count = 0; (length = read(peer, buffer, CHUNK)) > 0; *count += length)
        if (memcmp(buffer, pattern + *count % PERIOD, length))
            return errno = EILSEQ;
    return length < 0;
}

static int set(int level, int name, int value)
{
    return setsockopt(peer, level, name, &value, sizeof value);
}

static int perform(const char *step, long *count)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    char host[16];
    unsigned short port;
    if (sscanf(step, "connect:%15[0-9.]:%hu", host, &port) == 2) {
        address.sin_addr.s_addr = inet_addr(host);
        address.sin_port = htons(port);
        peer = socket(AF_INET, SOCK_STREAM, 0);
        return connect(peer, (struct sockaddr *)&address, sizeof address);
    }
    if (sscanf(step, "accept:%hu", &port) == 1) {
        int listener = socket(AF_INET, SOCK_STREAM, 0);
        address.sin_port = htons(port);
        if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1))
            return 1;
        puts("listening");
        return (peer = accept(listener, NULL, NULL)) < 0;
    }
    if (sscanf(step, "write:%ld", count) == 1) {
        for (long end = written + *count; written < end;)
            if (put(end - written, 0))
                return 1;
        return 0;
    }
    if (!strcmp(step, "fill")) {
        while (poll(&(struct pollfd){peer, POLLOUT, 0}, 1, 300) > 0)
            while (!put(CHUNK, MSG_DONTWAIT))
                *count = written;
        return 0;
    }
    if (!strcmp(step, "flood")) {
        while (!put(CHUNK, 0))
            ;
        return 1;
    }
    if (!strcmp(step, "read"))
        return take(count);
    if (!strcmp(step, "urgent"))
        return poll(&(struct pollfd){peer, POLLPRI, 0}, 1, -1) != 1 || recv(peer, buffer, 1, MSG_OOB) != 1 ||
               send(peer, buffer, 1, MSG_OOB) != 1;
    if (!strcmp(step, "shut"))
        return shutdown(peer, SHUT_WR);
    if (!strcmp(step, "close"))
        return close(peer);
    if (!strcmp(step, "reset"))
        return setsockopt(peer, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) || close(peer);
    if (!strcmp(step, "keep-alive"))
        return set(IPPROTO_TCP, TCP_KEEPIDLE, 1) || set(IPPROTO_TCP, TCP_KEEPINTVL, 1) || set(IPPROTO_TCP, TCP_KEEPCNT, 2) ||
               set(SOL_SOCKET, SO_KEEPALIVE, 1);
    if (!strcmp(step, "user-timeout"))
        return set(IPPROTO_TCP, TCP_USER_TIMEOUT, 500);
    return strcmp(step, "wait") ? errno = EINVAL : getchar() != '\n';
}

int main(int count, char **steps)
{
    for (size_t at = 0; at < sizeof pattern; at++)
        pattern[at] = at % PERIOD;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int at = 1; at < count; at++) {
        long bytes = 0;
        const char *outcome = perform(steps[at], &bytes) ? strerror(errno) : "done";
        printf("%.*s %ld %s\n", (int)strcspn(steps[at], ":"), steps[at], bytes, outcome);
    }
    return 0;
}
