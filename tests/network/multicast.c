/* Joins the group that it is given, and sends each datagram for port 7 back to the group's port 8. */
#define _GNU_SOURCE
#include <err.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **words)
{
    struct addrinfo *in, *out;
    if (count != 2 || getaddrinfo(words[1], "7", NULL, &in) != 0 || getaddrinfo(words[1], "8", NULL, &out) != 0)
        errx(2, "usage: multicast GROUP");
    struct group_req request = {.gr_interface = if_nametoindex("eth0")};
    memcpy(&request.gr_group, in->ai_addr, in->ai_addrlen);
    int fd = socket(in->ai_family, SOCK_DGRAM, 0), level = in->ai_family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6;
    if (bind(fd, in->ai_addr, in->ai_addrlen) != 0 || setsockopt(fd, level, MCAST_JOIN_GROUP, &request, sizeof request) != 0)
        err(1, "%s", words[1]);
    puts("ready");
    fflush(stdout);
    char bytes[4096];
    for (long length; (length = recv(fd, bytes, sizeof bytes, 0)) >= 0;)
        sendto(fd, bytes, length, 0, out->ai_addr, out->ai_addrlen);
}
