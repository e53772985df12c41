/*
 * peer serve PORT...      echoes TCP and UDP on each port. A datagram "who" gets the sender's address instead.
 * peer tcp|udp HOST PORT  sends "hello", and prints the answer or the error.
 * peer tcp6|udp6 HOST PORT  the same on IPv6.
 * peer send HOST PORT     sends its input as a datagram, and prints the answer or the error.
 * peer hear PORT          prints the first datagram that comes.
 * peer flood HOST         sends port 9 datagrams without end.
 * peer as SOURCE HOST     sends port 7 a datagram from that address through a raw socket. The datagram holds the address.
 * peer find NAME [tcp]    prints the name's address.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char data[1 << 16];

static void answer_datagram(int socket)
{
    struct sockaddr_in from;
    socklen_t size = sizeof from;
    ssize_t length = recvfrom(socket, data, sizeof data, 0, (struct sockaddr *)&from, &size);
    if (length == 3 && !memcmp(data, "who", 3))
        length = sprintf(data, "%s", inet_ntoa(from.sin_addr));
    if (length >= 0)
        sendto(socket, data, length, 0, (struct sockaddr *)&from, size);
}

static int serve(int ports, char **port)
{
    struct pollfd open[256];
    int count = 0;
    for (; count < 2 * ports; count++) {
        struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port[count / 2]))};
        open[count] = (struct pollfd){socket(AF_INET, count % 2 ? SOCK_DGRAM : SOCK_STREAM, 0), POLLIN, 0};
        if (bind(open[count].fd, (struct sockaddr *)&address, sizeof address) || (count % 2 == 0 && listen(open[count].fd, 64)))
            return 1;
    }
    puts("ready");
    fflush(stdout);
    while (poll(open, count, -1) > 0) {
        for (int at = count - 1; at >= 0; at--) {
            if (!open[at].revents)
                continue;
            if (at >= 2 * ports) {
                ssize_t length = read(open[at].fd, data, sizeof data);
                if (length <= 0 || send(open[at].fd, data, length, MSG_NOSIGNAL) != length) {
                    close(open[at].fd);
                    open[at] = open[--count];
                }
            } else if (at % 2) {
                answer_datagram(open[at].fd);
            } else if (count < 256) {
                open[count++] = (struct pollfd){accept(open[at].fd, NULL, NULL), POLLIN, 0};
            }
        }
    }
    return 1;
}

static int send_as(const char *source, const char *host)
{
    struct {
        struct iphdr ip;
        struct udphdr udp;
        char text[16];
    } packet = {{.version = 4, .ihl = 5, .ttl = 64, .protocol = IPPROTO_UDP, .saddr = inet_addr(source), .daddr = inet_addr(host)},
                {.source = htons(4000), .dest = htons(7), .len = htons(24)}, ""};
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_addr.s_addr = packet.ip.daddr};
    snprintf(packet.text, sizeof packet.text, "%s", source);
    return sendto(socket(AF_INET, SOCK_RAW, IPPROTO_RAW), &packet, sizeof packet, 0, (struct sockaddr *)&to, sizeof to) < 0;
}

static int hear(const char *port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    int listener = socket(AF_INET, SOCK_DGRAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || puts("ready") < 0 || fflush(stdout))
        return 1;
    return recv(listener, data, 100, 0) < 0 || puts(data) < 0;
}

static int flood(const char *host)
{
    struct sockaddr_in to = {.sin_family = AF_INET, .sin_port = htons(9), .sin_addr.s_addr = inet_addr(host)};
    for (long count = 0, sender = socket(AF_INET, SOCK_DGRAM, 0);; count++) {
        sendto(sender, data, 30000, 0, (struct sockaddr *)&to, sizeof to);
        if (count == 10000 && (puts("flooding") < 0 || fflush(stdout)))
            return 1;
    }
}

int main(int count, char **words)
{
    if (count >= 3 && !strcmp(words[1], "serve"))
        return serve(count - 2, words + 2);
    if (count == 4 && !strcmp(words[1], "as"))
        return send_as(words[2], words[3]);
    if (count < 3)
        return 2;
    if (!strcmp(words[1], "hear"))
        return hear(words[2]);
    if (!strcmp(words[1], "flood"))
        return flood(words[2]);
    char message[512] = "hello";
    ssize_t length = strcmp(words[1], "send") ? 5 : read(0, message, sizeof message);
    int finds = !strcmp(words[1], "find"), family = strchr(words[1], '6') ? AF_INET6 : AF_INET;
    if (finds && count > 3)
        setenv("RES_OPTIONS", "use-vc", 1);
    struct addrinfo *found, wanted = {.ai_family = family, .ai_socktype = strchr("us", *words[1]) ? SOCK_DGRAM : SOCK_STREAM};
    if (getaddrinfo(words[2], finds ? NULL : words[3], &wanted, &found))
        return puts("no such name"), 1;
    if (finds)
        return puts(inet_ntoa(((struct sockaddr_in *)found->ai_addr)->sin_addr)), 0;
    int peer = socket(family, wanted.ai_socktype, 0);
    if (connect(peer, found->ai_addr, found->ai_addrlen) || write(peer, message, length) != length || read(peer, data, 100) < 0)
        return puts(strerror(errno)), 1;
    return puts(data), 0;
}
