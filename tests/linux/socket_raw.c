/* Ping sockets and raw sockets, on the loopback of a network where nothing else happens. */
#include "sockets.h"

#include <linux/capability.h>
#include <linux/filter.h>
#include <netinet/icmp6.h>
#include <netinet/ip.h>
#include <sys/syscall.h>

enum { EXPERIMENTAL = 253, ICMP_FILTER = 1, DOCUMENTED = 0xc0000207 };

static unsigned char bytes[2000];
static struct address from;

static long next(int fd)
{
    events_after(fd, POLLIN);
    from.length = sizeof from.local;
    return recvfrom(fd, bytes, sizeof bytes, MSG_DONTWAIT, &from.any, &from.length);
}

static long send_to(int fd, const void *data, size_t length, struct address to) { return sendto(fd, data, length, 0, &to.any, to.length); }

static unsigned sum(const unsigned char *data, int length)
{
    unsigned total = 0;
    for (int at = 0; at < length; at++)
        total += data[at] << (at % 2 ? 0 : 8);
    return total % 0xffff;
}

/* All that doesn't vary of the IPv4 packet in `bytes`. */
static void show_header(void)
{
    struct iphdr *it = (void *)bytes;
    printf("version %d, header %d, service %d, length %d, ttl %d, protocol %d, %08x to %08x, sum %u\n", it->version, it->ihl, it->tos,
           ntohs(it->tot_len), it->ttl, it->protocol, ntohl(it->saddr), ntohl(it->daddr), sum(bytes, 20));
}

static void ping(int family, int protocol, const char *ours, const char *foreign, unsigned char request)
{
    unsigned char echo[12] = {request, 0, 9, 9, 9, 9, 0, 7, 'p', 'i', 'n', 'g'}, other[8] = {request + 5};
    int fd = socket(family, SOCK_DGRAM, protocol), second = socket(family, SOCK_DGRAM, protocol);
    SHOW(get(fd, SOL_SOCKET, SO_PROTOCOL));
    SHOW(send(fd, echo, sizeof echo, 0));
    SHOW(send_to(fd, echo, 7, ip(ours, 0)));
    SHOW(send_to(fd, other, sizeof other, ip(ours, 0)));
    SHOW(send_to(fd, echo, sizeof echo, ip(foreign, 0)));
    SHOW(bind_to(second, ip(foreign, 0)));
    SHOW(bind_to(second, ip(ours, 77)));
    SHOW(listen(fd, 1));
    SHOW(send_to(fd, echo, sizeof echo, ip(ours, 0)));
    SHOW(next(fd));
    show_address(from);
    printf("type %d, identifier %d, sequence %d, %.4s\n", bytes[0], (bytes[4] << 8 | bytes[5]) == port_of(fd), bytes[7], bytes + 8);
    SHOW(family == AF_INET6 || sum(bytes, sizeof echo) == 0);
    SHOW(events_of(second));
    SHOW(connect_to(second, ip(ours, 0)));
    SHOW(set(second, SOL_SOCKET, SO_TIMESTAMP, 1));
    SHOW(family == AF_INET ? set(second, SOL_IP, IP_RECVTTL, 1) : set(second, SOL_IPV6, IPV6_RECVHOPLIMIT, 1));
    SHOW(write(second, echo, sizeof echo));
    char control[200];
    struct msghdr message = {.msg_iov = &(struct iovec){bytes, 6}, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    SHOW(recvmsg(second, &message, 0));
    printf("identifier %d, flags %#x\n", bytes[5], message.msg_flags);
    for (struct cmsghdr *it = CMSG_FIRSTHDR(&message); it; it = CMSG_NXTHDR(&message, it))
        printf("control %d %d: %d\n", it->cmsg_level, it->cmsg_type,
               it->cmsg_level == SOL_SOCKET ? labs(((struct timeval *)CMSG_DATA(it))->tv_sec - time(NULL)) < 300 : *(int *)CMSG_DATA(it));
    close(fd);
    close(second);
}

static void raw_icmp(void)
{
    unsigned char echo[8] = {8, 0, 0xf7, 0xfe, 0, 0, 0, 1};
    int fd = socket(AF_INET, SOCK_RAW, IPPROTO_ICMP), replies = socket(AF_INET, SOCK_RAW, IPPROTO_ICMP);
    SHOW(set(replies, SOL_RAW, ICMP_FILTER, ~1));
    SHOW(get(replies, SOL_RAW, ICMP_FILTER));
    SHOW(port_of(fd));
    SHOW(set(fd, SOL_IP, IP_TTL, 9) + set(fd, SOL_IP, IP_TOS, 0x10));
    SHOW(send_to(fd, echo, sizeof echo, ip("127.0.0.5", 0)));
    for (const int *it = (int[]){fd, fd, replies, 0}; *it; it++) {
        SHOW(next(*it));
        show_address(from);
        show_header();
        printf("type %d, sum %u\n", bytes[20], sum(bytes + 20, 8));
    }
    SHOW(events_of(replies));
    close(replies);

    /* A raw socket's checksum is its own business, and a wrong one gets no reply. */
    echo[2]++;
    SHOW(send_to(fd, echo, sizeof echo, ip("127.0.0.1", 0)));
    SHOW(next(fd));
    int datagrams = socket(AF_INET, SOCK_DGRAM, 0);
    SHOW(say_to(datagrams, "anyone?", ip("127.0.0.1", 9)));
    SHOW(next(fd));
    printf("type %d, code %d, about protocol %d and port %d\n", bytes[20], bytes[21], bytes[28 + 9], bytes[48 + 3]);
    close(fd);
}

static void raw_icmp6(void)
{
    unsigned char echo[8] = {128, 0, 0, 0, 0, 0, 0, 1};
    struct icmp6_filter filter;
    int fd = socket(AF_INET6, SOCK_RAW, IPPROTO_ICMPV6);
    SHOW(get(fd, SOL_RAW, IPV6_CHECKSUM));
    SHOW(set(fd, SOL_IPV6, IPV6_CHECKSUM, 4));
    SHOW(set(fd, SOL_RAW, IPV6_CHECKSUM, 2));
    ICMP6_FILTER_SETBLOCKALL(&filter);
    ICMP6_FILTER_SETPASS(129, &filter);
    SHOW(setsockopt(fd, IPPROTO_ICMPV6, ICMP6_FILTER, &filter, sizeof filter));
    SHOW(send_to(fd, echo, sizeof echo, ip("::1", 0)));
    SHOW(next(fd));
    show_address(from);
    show_bytes("reply", (char *)bytes, 8);
    SHOW(send_to(fd, echo, 3, ip("::1", 0)));
    close(fd);

    fd = socket(AF_INET6, SOCK_RAW, EXPERIMENTAL);
    SHOW(setsockopt(fd, IPPROTO_ICMPV6, ICMP6_FILTER, &filter, sizeof filter));
    SHOW(get(fd, SOL_IPV6, IPV6_CHECKSUM));
    SHOW(set(fd, SOL_IPV6, IPV6_CHECKSUM, 3));
    SHOW(set(fd, SOL_IPV6, IPV6_CHECKSUM, 4));
    SHOW(say_to(fd, "summed..", ip("::1", 0)));
    SHOW(next(fd));
    show_bytes("packet", (char *)bytes, 8);
    close(fd);
}

static void other_protocols(void)
{
    int fd = socket(AF_INET, SOCK_RAW, EXPERIMENTAL), bound = socket(AF_INET, SOCK_RAW, EXPERIMENTAL);
    int whole = socket(AF_INET, SOCK_RAW, IPPROTO_RAW), tcp = socket(AF_INET, SOCK_RAW, IPPROTO_TCP);
    SHOW(set(fd, SOL_RAW, ICMP_FILTER, 0));
    SHOW(bind_to(bound, ip("192.0.2.7", 0)));
    SHOW(bind_to(bound, ip("127.0.0.2", 0)));
    SHOW(say(fd, "nowhere"));
    SHOW(say_to(fd, "one", ip("127.0.0.1", 0)));
    SHOW(say_to(fd, "two!", ip("127.0.0.2", 0)));
    SHOW(next(bound));
    SHOW(next(fd));
    SHOW(next(fd));

    struct {
        struct iphdr header;
        char data[4];
    } packet = {{.version = 4, .ihl = 5, .ttl = 3, .protocol = EXPERIMENTAL, .daddr = htonl(INADDR_LOOPBACK)}, "data"};
    SHOW(get(whole, SOL_IP, IP_HDRINCL));
    SHOW(send_to(whole, &packet, 19, ip("127.0.0.1", 0)));
    for (int turn = 0; turn < 2; turn++, packet.header.saddr = htonl(DOCUMENTED)) {
        SHOW(send_to(whole, &packet, sizeof packet, ip("127.0.0.1", 0)));
        SHOW(next(fd));
        show_header();
    }

    struct sock_filter only_b[] = {BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 20), BPF_JUMP(BPF_JMP | BPF_JEQ, 'b', 0, 1), BPF_STMT(BPF_RET, 22),
                                   BPF_STMT(BPF_RET, 0)};
    SHOW(setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &(struct sock_fprog){2, only_b}, sizeof(struct sock_fprog)));
    SHOW(set(fd, SOL_SOCKET, SO_DETACH_FILTER, 0));
    SHOW(setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &(struct sock_fprog){4, only_b}, sizeof(struct sock_fprog)));
    SHOW(say_to(fd, "aaaa", ip("127.0.0.1", 0)) + say_to(fd, "bbbb", ip("127.0.0.1", 0)));
    SHOW(next(fd));
    SHOW(bytes[20]);
    SHOW(set(fd, SOL_SOCKET, SO_LOCK_FILTER, 1));
    SHOW(set(fd, SOL_SOCKET, SO_DETACH_FILTER, 0));

    /* It sees a copy, and the connection goes on. */
    struct pair it = tcp_pair();
    SHOW(next(tcp) > 40);
    printf("protocol %d, flags %#x\n", bytes[9], bytes[20 + 13]);
    say(it.near, "still");
    show_received(it.far, 9, 0);
}

/* The listener's answers come back to itself. */
static void syn_from_its_own_port(void)
{
    enum { PORT = 7777, PSEUDO_HEADER = 12 };
    unsigned char all[] = {127, 0, 0, 1, 127, 0, 0, 1, 0, IPPROTO_TCP, 0, 20, PORT >> 8, PORT & 255, PORT >> 8, PORT & 255,
                           0, 0, 0, 1, 0, 0, 0, 0, 0x50, 2, 0, 1, 0, 0, 0, 0};
    unsigned short checksum = htons(~sum(all, sizeof all));
    memcpy(all + PSEUDO_HEADER + 16, &checksum, 2);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    SHOW(bind_to(listener, ip("127.0.0.1", PORT)) + listen(listener, 1));
    SHOW(send_to(socket(AF_INET, SOCK_RAW, IPPROTO_TCP), all + PSEUDO_HEADER, 20, ip("127.0.0.1", 0)));
}

static void without_the_capability(void)
{
    SHOW(socket(AF_INET, SOCK_RAW, 0));
    SHOW(socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMPV6));
    SHOW(socket(AF_INET, SOCK_STREAM, IPPROTO_ICMP));
    SHOW(set(socket(AF_INET, SOCK_DGRAM, 0), SOL_IP, IP_HDRINCL, 1));
    SHOW(syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, (struct __user_cap_data_struct[2]){0}));
    SHOW(socket(AF_INET, SOCK_RAW, IPPROTO_ICMP));
    SHOW(socket(AF_INET6, SOCK_RAW, IPPROTO_RAW));
    SHOW(socket(AF_PACKET, SOCK_RAW, 0));
    SHOW(socket(AF_INET, SOCK_DGRAM, IPPROTO_ICMP) > 0);
}

int main(void)
{
    ping(AF_INET, IPPROTO_ICMP, "127.0.0.1", "192.0.2.7", 8);
    ping(AF_INET6, IPPROTO_ICMPV6, "::1", "2001:db8::7", 128);
    raw_icmp();
    raw_icmp6();
    other_protocols();
    syn_from_its_own_port();
    without_the_capability();
}
