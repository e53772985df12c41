/* upload HOST PORT BYTES: resolves HOST, writes that many bytes to it, and exits without waiting for them to arrive. */
#include <err.h>
#include <netdb.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **words)
{
    struct addrinfo *found, wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_ADDRCONFIG};
    int error = count == 4 ? getaddrinfo(words[1], words[2], &wanted, &found) : EAI_NONAME;
    if (error != 0)
        errx(1, "%s", gai_strerror(error));
    int fd = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(fd, found->ai_addr, found->ai_addrlen) != 0)
        err(1, "connect");
    long length = atol(words[3]);
    return write(fd, calloc(1, length), length) != length;
}
