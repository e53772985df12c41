/*
 * seated first|other: a child that is nearly always in the kernel lock's shared mode, and a second child that sleeps.
 * The first process, or else that second child, wakes often and so needs the exclusive mode. It ends with either child.
 */
#include "../check.h"
#include <fcntl.h>
#include <sys/wait.h>

int main(int count, char **words)
{
    int first_wakes = count > 1 && !strcmp(words[1], "first"), status, zero = open("/dev/zero", O_RDONLY);
    if (fork() == 0)
        for (;;)
            usleep(first_wakes ? 1000000 : 2000);
    if (fork() == 0)
        for (long reads = 0;; reads++) {
            static char bytes[1 << 20];
            read(zero, bytes, sizeof bytes);
            if (reads == 500)
                write(1, "ready\n", 6);
        }
    while (waitpid(-1, &status, first_wakes ? WNOHANG : 0) == 0)
        usleep(2000);
    printf("signal %d\n", WTERMSIG(status));
}
