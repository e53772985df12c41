/* Tries what each pair of arguments says, and prints "ok" or the error's name for each. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static long attempt(const char *what, char *path)
{
    if (!strcmp(what, "read"))
        return open(path, O_RDONLY);
    if (!strcmp(what, "write"))
        return open(path, O_WRONLY | O_CREAT, 0755);
    if (!strcmp(what, "chown"))
        return chown(path, 7, 7);
    if (!strcmp(what, "mknod"))
        return mknod(path, S_IFCHR | 0666, makedev(1, 3));
    if (!strcmp(what, "chroot"))
        return chroot(path);
    if (!strcmp(what, "name"))
        return sethostname(path, strlen(path));
    if (!strcmp(what, "domain")) {
        char name[65];
        return getdomainname(name, sizeof name) || strcmp(name, path) ? -1 : 0;
    }
    if (!strcmp(what, "access"))
        return access(path, X_OK);
    if (!strcmp(what, "exec"))
        return execl(path, path, NULL);
    if (!strcmp(what, "map"))
        return (long)mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, open(path, O_RDONLY), 0);
    if (!strcmp(what, "protect"))
        return mprotect(mmap(NULL, 1, PROT_READ, MAP_PRIVATE, open(path, O_RDONLY), 0), 1, PROT_READ | PROT_EXEC);
    if (!strcmp(what, "become"))
        return setuid(atoi(path));
    if (!strcmp(what, "bind")) {
        struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(path))};
        return bind(socket(AF_INET, SOCK_STREAM, 0), (void *)&address, sizeof address);
    }
    if (!strcmp(what, "icmp"))
        return socket(AF_INET, strcmp(path, "raw") ? SOCK_DGRAM : SOCK_RAW, IPPROTO_ICMP);
    if (!strcmp(what, "strict"))
        return prctl(PR_SET_SECCOMP, 1);
    if (!strcmp(what, "flags")) {
        struct statvfs status;
        int restricting = ST_RDONLY | ST_NOSUID | ST_NODEV | ST_NOEXEC;
        errno = EDOM;
        return statvfs(path, &status) || (status.f_flag & restricting) != (ST_NOSUID | ST_NODEV | ST_NOEXEC) ? -1 : 0;
    }
    /* A call's number, and its first argument. */
    return syscall(atoi(what), strtoul(path, NULL, 0), 0, 0);
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    for (int i = 1; i + 1 < argc; i += 2)
        puts(attempt(argv[i], argv[i + 1]) == -1 ? strerrorname_np(errno) : "ok");
}
