/* A child that runs beside its parent in the same memory, and stops its threads to read their registers. */
#include "children.h"
#include <elf.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>

static _Alignas(16) char stack[1 << 16];
static volatile int word, descriptor, spinner, turns;

static pid_t start(int (*work)(void *), int flags)
{
    return clone(work, stack + sizeof stack, CLONE_VM | flags, 0);
}

static int change_things(void *unused)
{
    (void)unused;
    while (word == 0)
        syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, 0);
    descriptor = dup(0);
    umask(077);
    return word;
}

static int execute(void *unused)
{
    (void)unused;
    descriptor = fcntl(0, F_DUPFD_CLOEXEC, 50);
    return execl("/proc/self/exe", "child", "again", NULL);
}

static void share(int flags)
{
    word = 0;
    pid_t child = start(change_things, flags);
    wait_until_asleep(child);
    word = 3;
    SHOW(syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1));
    SHOW(status_of(child, __WALL));
    SHOW(close(descriptor));
    SHOW(umask(022));
}

static void *spin(void *unused)
{
    spinner = gettid();
    __asm__ volatile("mov $77, %%r13d; movq %%r13, %%xmm5; 1: incl %0; cmpl $0, %1; jne 1b" : "+m"(turns) : "m"(word) : "r13", "xmm5");
    return unused;
}

static int look(void *unused)
{
    (void)unused;
    struct user_regs_struct general;
    struct user_fpregs_struct vector;
    struct iovec room = {&(long[64]){0}, 512};
    SHOW(ptrace(PTRACE_GETREGS, spinner, 0, &general));
    SHOW(ptrace(PTRACE_ATTACH, getpid(), 0, 0));
    SHOW(ptrace(PTRACE_ATTACH, spinner, 0, 0));
    SHOW(status_of(spinner, __WALL));
    SHOW(ptrace(PTRACE_ATTACH, spinner, 0, 0));
    int before = turns;
    usleep(10000);
    SHOW(turns - before);
    SHOW(ptrace(PTRACE_GETREGS, spinner, 0, &general) + general.r13);
    SHOW(ptrace(PTRACE_GETFPREGS, spinner, 0, &vector) + vector.xmm_space[5 * 4]);
    SHOW(ptrace(PTRACE_GETREGSET, spinner, NT_PRSTATUS, &room) + room.iov_len);
    SHOW(memcmp(room.iov_base, &general, sizeof general));
    SHOW(ptrace(PTRACE_DETACH, spinner, 0, 0));
    while (turns == before)
        sched_yield();
    /* A tracer's end lets its tracees go. */
    SHOW(ptrace(PTRACE_ATTACH, spinner, 0, 0));
    SHOW(status_of(spinner, __WALL));
    return 0;
}

int main(int count, char **words)
{
    (void)words;
    if (count > 1)
        return close(0);
    share(0);
    share(CLONE_FILES | CLONE_FS);
    SHOW(status_of(start(execute, CLONE_FILES), __WALL));
    SHOW(close(descriptor) + fcntl(0, F_GETFD));

    pthread_t thread;
    pthread_create(&thread, NULL, spin, NULL);
    while (turns == 0)
        usleep(200);
    /* For a host with Yama, which lets no child trace its parent unasked. */
    syscall(SYS_prctl, 0x59616d61, -1L, 0, 0, 0);
    SHOW(status_of(start(look, CLONE_FILES | CLONE_FS | CLONE_UNTRACED), __WALL));
    word = 0;
    SHOW(pthread_join(thread, NULL));
}
