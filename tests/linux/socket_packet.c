/* Packet sockets, on the loopback of a network where nothing else happens. */
#include "sockets.h"

#include <linux/filter.h>
#include <linux/if_packet.h>
#include <net/ethernet.h>

enum { EXPERIMENTAL = 0x88b5, LOOPBACK = 1 };

static struct sockaddr_ll on(int interface, int protocol)
{
    return (struct sockaddr_ll){.sll_family = AF_PACKET, .sll_protocol = htons(protocol), .sll_ifindex = interface, .sll_halen = 6};
}

static int bind_on(int fd, struct sockaddr_ll it) { return bind(fd, (struct sockaddr *)&it, sizeof it); }
static long say_on(int fd, const char *text, struct sockaddr_ll it) { return sendto(fd, text, strlen(text), 0, (struct sockaddr *)&it, sizeof it); }

static void show_frame(int fd)
{
    char frame[200];
    struct sockaddr_ll from;
    socklen_t size = sizeof from;
    events_after(fd, POLLIN);
    long length = recvfrom(fd, frame, sizeof frame, MSG_DONTWAIT, (struct sockaddr *)&from, &size);
    printf("%ld bytes that end with %.4s, name of %u, protocol %#x, interface %d, hardware %d, direction %d, address of %d\n", length,
           frame + length - 4, size, ntohs(from.sll_protocol), from.sll_ifindex, from.sll_hatype, from.sll_pkttype, from.sll_halen);
}

int main(void)
{
    int all = socket(AF_PACKET, SOCK_RAW, htons(ETH_P_ALL)), one = socket(AF_PACKET, SOCK_DGRAM, 0), sender = socket(AF_PACKET, SOCK_DGRAM, 0);
    SHOW(socket(AF_PACKET, SOCK_STREAM, 0));
    SHOW(bind_on(one, on(99, EXPERIMENTAL)));
    SHOW(bind_on(one, on(LOOPBACK, EXPERIMENTAL)));
    struct address name = name_of(one);
    show_bytes("name", (char *)&name, name.length);
    SHOW(listen(one, 1));
    SHOW(say(sender, "unbound"));
    SHOW(say_on(sender, "first", on(LOOPBACK, EXPERIMENTAL)));
    show_frame(all);
    show_frame(all);
    events_after(one, POLLIN);
    SHOW(count(one, FIONREAD));
    show_frame(one);
    SHOW(events_of(sender));

    int datagrams = listener_at(ip("127.0.0.1", 0), SOCK_DGRAM);
    SHOW(set(all, SOL_PACKET, PACKET_IGNORE_OUTGOING, 1));
    SHOW(say_to(datagrams, "over IP", name_of(datagrams)));
    show_frame(all);
    show_received(datagrams, 20, 0);
    SHOW(events_of(one) | events_of(all));

    struct sock_filter ours[] = {BPF_STMT(BPF_LD | BPF_H | BPF_ABS, 12), BPF_JUMP(BPF_JMP | BPF_JEQ, EXPERIMENTAL, 0, 1),
                                 BPF_STMT(BPF_RET, 18), BPF_STMT(BPF_RET, 0)};
    SHOW(setsockopt(all, SOL_SOCKET, SO_ATTACH_FILTER, &(struct sock_fprog){4, ours}, sizeof(struct sock_fprog)));
    SHOW(say_to(datagrams, "left out", name_of(datagrams)));
    SHOW(bind_on(all, on(LOOPBACK, 0)));
    SHOW(write(all, "too short", 9));
    SHOW(write(all, "\xff\xff\xff\xff\xff\xff\0\0\0\0\0\0\x88\xb5kept and cut", 26));
    show_frame(all);
    show_frame(one);

    struct tpacket_stats counts;
    for (int turn = 0; turn < 2; turn++) {
        SHOW(getsockopt(all, SOL_PACKET, PACKET_STATISTICS, &counts, &(socklen_t){sizeof counts}));
        printf("%u frames, %u dropped\n", counts.tp_packets, counts.tp_drops);
    }
}
