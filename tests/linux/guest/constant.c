// Once its input ends, each process prints a constant that its code, its data and its file all hold. One child sleeps until
// then, one computes, and one runs the program anew.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

// It has a page to itself, so that no patch of a system call gives that a private copy.
unsigned constant(void);
__asm__(".text; .balign 4096; constant: mov $0x44332211, %eax; ret; .balign 4096");

// These have pages to themselves too. Only the second page of the variables is ever written.
static const unsigned read_only[1024] __attribute__((aligned(4096))) = {0x44332211};
static volatile unsigned variables[2048] __attribute__((aligned(4096))) = {0x44332211};
static const char *program;

static unsigned in_file(void)
{
    extern const char __executable_start[];
    unsigned value = 0;
    pread(open(program, O_RDONLY), &value, sizeof value, (const char *)constant - __executable_start + 1);
    return value;
}

static int report(void)
{
    printf("%x,%x,%x,%x,%x\n", constant(), *(const volatile unsigned *)read_only, variables[0], variables[1024], in_file());
    return fflush(stdout);
}

int main(int count, char **words)
{
    program = words[0];
    variables[1024] = constant();
    if (count > 1)
        return report();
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
    if (fork() == 0)
        return execl(program, program, "again", NULL);
    while (wait(NULL) > 0)
        ;
    return report();
}
