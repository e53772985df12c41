#include "sockets.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#define TRY(level, name, ...) try(fd, #name, level, name, (int[3]){__VA_ARGS__})

static void try(int fd, const char *label, int level, int name, int values[3])
{
    printf("%s:", label);
    for (int i = 0; i < 3; i++) {
        int error = set(fd, level, name, values[i]) == 0 ? 0 : errno;
        printf(" %d gives error %d and value %d;", values[i], error, get(fd, level, name));
    }
    puts("");
}

static void options(void)
{
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    TRY(SOL_SOCKET, SO_REUSEADDR, 5, 0, -1);
    TRY(SOL_SOCKET, SO_KEEPALIVE, 1, 0, 1);
    TRY(SOL_SOCKET, SO_SNDBUF, 0, 10000, 100000);
    TRY(SOL_SOCKET, SO_RCVBUF, 0, 10000, 100000);
    TRY(SOL_SOCKET, SO_RCVLOWAT, 0, 10, 1);
    TRY(SOL_SOCKET, SO_TYPE, 0, 1, 2);
    TRY(SOL_SOCKET, SO_PROTOCOL, 0, 1, 2);
    TRY(SOL_SOCKET, SO_ACCEPTCONN, 0, 1, 2);
    TRY(SOL_SOCKET, 9999, 0, 1, 2);
    TRY(9999, 1, 0, 1, 2);
    TRY(IPPROTO_TCP, TCP_NODELAY, 2, 0, 1);
    TRY(IPPROTO_TCP, TCP_KEEPIDLE, 60, 0, 40000);
    TRY(IPPROTO_TCP, TCP_KEEPINTVL, 0, 5, -1);
    TRY(IPPROTO_TCP, TCP_KEEPCNT, 0, 5, 200);
    TRY(IPPROTO_TCP, TCP_MAXSEG, 10, 1000, 0);
    TRY(IPPROTO_TCP, TCP_USER_TIMEOUT, -1, 1000, 0);
    TRY(IPPROTO_IP, IP_TTL, 0, 3, -1);
    TRY(IPPROTO_IPV6, IPV6_UNICAST_HOPS, 256, 3, -1);
    TRY(IPPROTO_IPV6, IPV6_V6ONLY, 1, 0, 1);
    SHOW(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, "", 1));
    SHOW(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, nowhere, 4));
    SHOW(getsockopt(fd, SOL_SOCKET, SO_TYPE, &(int){0}, nowhere));
    SHOW(set(fd, SOL_SOCKET, SO_LINGER, 1));

    struct timeval limit = {3, 1000000};
    SHOW(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit));
    SHOW(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){2, 500000}, sizeof limit));
    socklen_t length = 100;
    getsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, &length);
    SHOW(limit.tv_sec * 1000000 + limit.tv_usec + length);

    SHOW(set(socket(AF_UNIX, SOCK_STREAM, 0), IPPROTO_TCP, TCP_NODELAY, 1));
    SHOW(set(socket(AF_INET, SOCK_DGRAM, 0), IPPROTO_TCP, TCP_NODELAY, 1));
    SHOW(get(socket(AF_INET, SOCK_STREAM, 0), IPPROTO_IPV6, IPV6_V6ONLY));

    int listener = listener_at(ip("127.0.0.1", 0), SOCK_STREAM);
    struct tcp_info info;
    set(listener, IPPROTO_TCP, TCP_NODELAY, 1);
    connect_to(socket(AF_INET, SOCK_STREAM, 0), name_of(listener));
    events_after(listener, POLLIN);
    getsockopt(listener, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    printf("state %d, %u of %u waiting\n", info.tcpi_state, info.tcpi_unacked, info.tcpi_sacked);
    SHOW(get(accept(listener, NULL, NULL), IPPROTO_TCP, TCP_NODELAY));
}

static void interfaces(void)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifreq request = {.ifr_name = "lo"};
    char name[IF_NAMESIZE];
    SHOW(if_nametoindex("lo"));
    SHOW(if_nametoindex("missing"));
    puts(if_indextoname(1, name));
    SHOW(ioctl(fd, SIOCGIFFLAGS, &request) + request.ifr_flags);
    SHOW(ioctl(fd, SIOCGIFMTU, &request) + request.ifr_mtu);
    SHOW(ioctl(fd, SIOCGIFNETMASK, &request) + ((struct sockaddr_in *)&request.ifr_netmask)->sin_addr.s_addr);
    SHOW(ioctl(fd, TCGETS, (char[100]){0}));

    struct ifaddrs *list;
    SHOW(getifaddrs(&list));
    for (struct ifaddrs *it = list; it; it = it->ifa_next) {
        char host[NI_MAXHOST] = "", mask[NI_MAXHOST] = "";
        if (strcmp(it->ifa_name, "lo") != 0)
            continue;
        getnameinfo(it->ifa_addr, sizeof(struct sockaddr_in6), host, sizeof host, NULL, 0, NI_NUMERICHOST);
        getnameinfo(it->ifa_netmask, sizeof(struct sockaddr_in6), mask, sizeof mask, NULL, 0, NI_NUMERICHOST);
        printf("lo: family %d, flags %#x, %s/%s\n", it->ifa_addr->sa_family, it->ifa_flags, host, mask);
    }
}

int main(void)
{
    options();
    interfaces();
}
