// Once its input ends, each process prints a constant that is part of its code. One child sleeps until then, and one computes.
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

// It has a page to itself, so that no patch of a system call gives that a private copy.
unsigned constant(void);
__asm__(".text; .balign 4096; constant: mov $0x44332211, %eax; ret; .balign 4096");

static int report(void)
{
    printf("%x\n", constant());
    return fflush(stdout);
}

int main(void)
{
    volatile int *has_ended = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int ends[2];
    char byte;
    pipe(ends);
    if (fork() == 0) {
        close(ends[1]);
        read(ends[0], &byte, 1);
        return report();
    }
    if (fork() == 0) {
        while (!*has_ended)
            ;
        return report();
    }
    puts("ready");
    fflush(stdout);
    read(0, &byte, 1);
    *has_ended = 1;
    close(ends[1]);
    if (fork() == 0)
        return report();
    while (wait(NULL) > 0)
        ;
    return report();
}
