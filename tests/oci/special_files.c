/* Makes in /made what busybox can't, or with "show" shows it. With "store", it leaves a store in a mapping. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#define MUST(...) ((long)(__VA_ARGS__) == -1 ? perror(#__VA_ARGS__), exit(1) : (void)0)

static void make(void)
{
    /* Revision 2, effective, with CAP_NET_BIND_SERVICE permitted. */
    unsigned capabilities[5] = {0x02000001, 1 << 10};
    struct sockaddr_un address = {AF_UNIX, "/made/socket"};
    int file = open("/made/special", O_RDWR | O_CREAT, 0755), listener = socket(AF_UNIX, SOCK_STREAM, 0);
    char *mapped;
    MUST(ftruncate(file, 6));
    MUST(mapped = mmap(0, 6, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    memcpy(mapped, "mapped", 6);
    MUST(munmap(mapped, 6));
    MUST(fsetxattr(file, "user.colour", "green", 5, 0));
    MUST(fsetxattr(file, "security.capability", capabilities, sizeof capabilities, 0));
    MUST(bind(listener, (void *)&address, sizeof address));
    MUST(listen(listener, 1));
    MUST(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof address));
}

static void show(void)
{
    char colour[16] = "", contents[16] = "";
    unsigned capabilities[6];
    MUST(read(open("/made/special", O_RDONLY), contents, sizeof contents - 1));
    MUST(getxattr("/made/special", "user.colour", colour, sizeof colour - 1));
    MUST(getxattr("/made/special", "security.capability", capabilities, sizeof capabilities));
    printf("%s %s %#x\n", contents, colour, capabilities[1]);
}

static void store(void)
{
    int file = open("/stored", O_RDWR | O_CREAT, 0644);
    char *mapped;
    MUST(ftruncate(file, 6));
    MUST(mapped = mmap(0, 6, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    memcpy(mapped, "mapped", 6);
    MUST(write(1, "ready\n", 6));
    pause();
}

int main(int count, char **words)
{
    count == 1 ? make() : strcmp(words[1], "show") == 0 ? show() : store();
}
