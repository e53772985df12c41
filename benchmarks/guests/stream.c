/* stream ALGORITHM: takes one connection on port 5000. If its first byte is 's' it sends without end, and else reads. */
#include <err.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **words)
{
    static char bytes[64 << 10];
    const struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(5000)};
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (count != 2 || setsockopt(listener, IPPROTO_TCP, TCP_CONGESTION, words[1], strlen(words[1])) != 0)
        err(1, "can't choose that congestion control");
    if (bind(listener, (const struct sockaddr *)&address, sizeof address) != 0 || listen(listener, 1) != 0)
        err(1, "can't listen");
    puts("ready");
    fflush(stdout);

    const int peer = accept(listener, NULL, NULL);
    if (read(peer, bytes, 1) != 1)
        err(1, "no order came");
    const int sends = bytes[0] == 's';
    while ((sends ? write(peer, bytes, sizeof bytes) : read(peer, bytes, sizeof bytes)) > 0)
        ;
    return 0;
}
