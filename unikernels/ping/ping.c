/* Answers ARP and ping on the device `service`, as 10.0.0.2 or as the address on its command line. */
#include <solo5.h>

#define SAY(text) solo5_console_write(text, sizeof text - 1)

enum { ETHERTYPE_IPV4 = 0x0800, ETHERTYPE_ARP = 0x0806 };
enum { ARP_ETHERNET = 1, ARP_REQUEST = 1, ARP_REPLY = 2 };
enum { PROTOCOL_ICMP = 1, ICMP_ECHO_REPLY = 0, ICMP_ECHO_REQUEST = 8 };
enum { IPV4_FRAGMENT_BITS = 0x3fff, MAX_MTU = 65535 };

/* Only bytes, so nothing is padded and nothing needs alignment. */
struct mac { uint8_t bytes[SOLO5_NET_ALEN]; };
struct address { uint8_t bytes[4]; };
struct be16 { uint8_t high, low; };

struct arp {
    struct be16 hardware, protocol;
    uint8_t hardware_size, protocol_size;
    struct be16 operation;
    struct mac sender_mac;
    struct address sender;
    struct mac target_mac;
    struct address target;
};

struct ipv4 {
    uint8_t version_and_words, service;
    struct be16 length, id, fragment;
    uint8_t time_to_live, protocol;
    struct be16 checksum;
    struct address source, destination;
};

struct icmp {
    uint8_t type, code;
    struct be16 checksum, id, sequence;
};

struct frame {
    struct mac destination, source;
    struct be16 type;
    union {
        struct arp arp;
        struct ipv4 ipv4;
        uint8_t payload[MAX_MTU];
    };
};

static struct mac our_mac;
static struct address our_address = {{10, 0, 0, 2}};

static unsigned get16(struct be16 value)
{
    return value.high << 8 | value.low;
}

static struct be16 be16(unsigned value)
{
    return (struct be16){value >> 8, value};
}

static bool is_ours(struct address address)
{
    return __builtin_memcmp(&address, &our_address, sizeof address) == 0;
}

/* RFC 1071. Over bytes that hold their own right checksum, it is 0. */
static unsigned checksum(const void *start, size_t size)
{
    const uint8_t *bytes = start;
    uint32_t sum = size % 2 ? bytes[size - 1] << 8 : 0;
    for (size_t i = 0; i + 1 < size; i += 2)
        sum += bytes[i] << 8 | bytes[i + 1];
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return ~sum & 0xffff;
}

static void set_checksum(struct be16 *field, const void *start, size_t size)
{
    *field = be16(0);
    *field = be16(checksum(start, size));
}

/* Each answer_ function turns a request into its reply, and returns the reply's size; 0 if there is none. */

static size_t answer_arp(struct arp *arp, size_t size)
{
    if (size < sizeof *arp || get16(arp->hardware) != ARP_ETHERNET || get16(arp->protocol) != ETHERTYPE_IPV4 ||
        get16(arp->operation) != ARP_REQUEST || !is_ours(arp->target))
        return 0;
    arp->operation = be16(ARP_REPLY);
    arp->target_mac = arp->sender_mac;
    arp->target = arp->sender;
    arp->sender_mac = our_mac;
    arp->sender = our_address;
    return sizeof *arp;
}

static size_t answer_ping(struct ipv4 *ip, size_t size)
{
    if (size < sizeof *ip || ip->version_and_words >> 4 != 4)
        return 0;
    size_t header = (ip->version_and_words & 15) * 4, length = get16(ip->length);
    if (header < sizeof *ip || length < header + sizeof(struct icmp) || length > size || checksum(ip, header) != 0 ||
        get16(ip->fragment) & IPV4_FRAGMENT_BITS || ip->protocol != PROTOCOL_ICMP || !is_ours(ip->destination))
        return 0;
    struct icmp *icmp = (struct icmp *)((uint8_t *)ip + header);
    if (icmp->type != ICMP_ECHO_REQUEST || checksum(icmp, length - header) != 0)
        return 0;
    icmp->type = ICMP_ECHO_REPLY;
    set_checksum(&icmp->checksum, icmp, length - header);
    ip->destination = ip->source;
    ip->source = our_address;
    ip->time_to_live = 64;
    set_checksum(&ip->checksum, ip, header);
    return length;
}

static size_t answer_frame(struct frame *frame, size_t size)
{
    size_t reply = 0;
    if (size >= SOLO5_NET_HLEN && get16(frame->type) == ETHERTYPE_ARP)
        reply = answer_arp(&frame->arp, size - SOLO5_NET_HLEN);
    else if (size >= SOLO5_NET_HLEN && get16(frame->type) == ETHERTYPE_IPV4)
        reply = answer_ping(&frame->ipv4, size - SOLO5_NET_HLEN);
    frame->destination = frame->source;
    frame->source = our_mac;
    return reply ? SOLO5_NET_HLEN + reply : 0;
}

static bool parse_address(const char *text, struct address *address)
{
    for (int i = 0; i < 4; i++) {
        const char *start = text;
        unsigned value = 0;
        while (*text >= '0' && *text <= '9' && text - start < 3)
            value = value * 10 + (*text++ - '0');
        if (text == start || value > 255 || *text++ != (i < 3 ? '.' : '\0'))
            return false;
        address->bytes[i] = value;
    }
    return true;
}

int solo5_app_main(const struct solo5_start_info *info)
{
    static struct frame frame;
    solo5_handle_t net;
    struct solo5_net_info net_info;

    if (*info->cmdline && !parse_address(info->cmdline, &our_address)) {
        SAY("ping: expected one IPv4 address, as in 10.0.0.2\n");
        return SOLO5_EXIT_FAILURE;
    }
    if (solo5_net_acquire("service", &net, &net_info) != SOLO5_R_OK)
        solo5_abort();
    __builtin_memcpy(&our_mac, net_info.mac_address, sizeof our_mac);
    SAY("ping: ready\n");

    for (;;) {
        size_t size;
        solo5_yield(UINT64_MAX, NULL);
        solo5_result_t result = solo5_net_read(net, (uint8_t *)&frame, sizeof frame, &size);
        if (result != SOLO5_R_OK && result != SOLO5_R_AGAIN) {
            SAY("ping: the network device has failed\n");
            return SOLO5_EXIT_FAILURE;
        }
        /* A reply that can't be sent is a lost packet, which is what ping is there to count. */
        if (result == SOLO5_R_OK && (size = answer_frame(&frame, size)))
            solo5_net_write(net, (uint8_t *)&frame, size);
    }
}
