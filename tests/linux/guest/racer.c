/* racer WHAT THREAD: the first or the second thread does that, while the other computes. */
#include "../parallel.h"

#include <sys/syscall.h>

__asm__(".text\n.fill 128, 1, 0x90\nsite: mov %edi, %eax; syscall; cmp $-4096, %rax; ret\n");
extern const volatile char site[];

static char **words;
static atomic_int is_due;
static int *page;

static int is(const char *name)
{
    return !strcmp(words[1], name);
}

static void act(void)
{
    if (is("segv"))
        *(volatile int *)page = 1;
    /* The other thread makes the store possible, so that it can't be left to fault once more. */
    while (is("mended")) {
        mprotect(page, PAGE, PROT_NONE);
        *(volatile int *)page = 1;
        /* A guest that is about to end has closed its files. */
        if (fcntl(1, F_GETFD) < 0)
            _exit(1);
    }
    if (is("abort"))
        abort();
    if (is("exec"))
        execl(words[0], words[0], "exit", words[2], NULL);
    while (is("hot") && site[2] != '\xe9')
        ((long (*)(int))site)(SYS_getpid);
    exit(42);
}

static void act_if_due(void)
{
    if (is_due)
        act();
    if (is("mended"))
        mprotect(page, PAGE, READ_WRITE);
}

int main(int count, char **arguments)
{
    words = arguments;
    page = anonymous(PAGE, PROT_NONE);
    start_rival(act_if_due);
    if (!strcmp(words[count - 1], "first"))
        act();
    for (;;)
        is_due = 1;
}
