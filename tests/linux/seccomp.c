/* A program confines itself with seccomp. */
#include "check.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(verdict) BPF_STMT(BPF_RET | BPF_K, verdict)
#define ALU(operation, k) BPF_STMT(BPF_ALU | operation, k)
#define ONLY(call) LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ, call, 1, 0), RETURN(SECCOMP_RET_ALLOW)
#define ADD(flags, ...) add(flags, (struct sock_filter[]){__VA_ARGS__}, sizeof((struct sock_filter[]){__VA_ARGS__}) / 8)

static long add(int flags, struct sock_filter *code, int length)
{
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){length, code});
}

static long judge(int call, unsigned verdict)
{
    return ADD(0, ONLY(call), RETURN(verdict));
}

static void bad_programs(void)
{
    SHOW(add(0, NULL, 0));
    SHOW(add(1 << 20, &(struct sock_filter)RETURN(SECCOMP_RET_ALLOW), 1));
    struct sock_filter bad[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 64), BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 2), BPF_STMT(BPF_LD | BPF_B | BPF_ABS, 0),
        BPF_STMT(BPF_LD | BPF_MEM, 0), BPF_STMT(BPF_ST, 16), BPF_STMT(BPF_JMP | BPF_JA, 1), BPF_STMT(BPF_JMP | BPF_JA, -1),
        BPF_JUMP(BPF_JMP | BPF_JEQ, 0, 0, 1), ALU(BPF_DIV, 0), ALU(BPF_LSH, 32), ALU(BPF_MOD, 2), BPF_STMT(BPF_RET | BPF_X, 0),
    };
    for (unsigned i = 0; i < sizeof bad / sizeof *bad; i++)
        show("a bad instruction", ADD(0, bad[i], RETURN(SECCOMP_RET_ALLOW)));
    show("no return", ADD(0, LOAD(nr)));
    show("a store that is jumped over", ADD(0, BPF_JUMP(BPF_JMP | BPF_JEQ, 0, 1, 0), BPF_STMT(BPF_ST, 0),
                                            BPF_STMT(BPF_LD | BPF_MEM, 0), RETURN(SECCOMP_RET_ALLOW)));
}

static void arguments(void)
{
    /* The error is a sum over the first argument, unless that is 0. */
    show("added", ADD(0, ONLY(SYS_getpgid), LOAD(args[0]), BPF_JUMP(BPF_JMP | BPF_JSET, 0xff, 1, 0), RETURN(SECCOMP_RET_ALLOW),
                      BPF_STMT(BPF_ST, 3), ALU(BPF_MUL, 7), ALU(BPF_XOR, 5), ALU(BPF_LSH, 3), ALU(BPF_DIV, 3), ALU(BPF_NEG, 0),
                      BPF_STMT(BPF_LDX | BPF_MEM, 3), ALU(BPF_SUB | BPF_X, 0), BPF_STMT(BPF_MISC | BPF_TAX, 0),
                      BPF_STMT(BPF_LD | BPF_W | BPF_LEN, 0), ALU(BPF_ADD | BPF_X, 0), ALU(BPF_RSH, 1), ALU(BPF_AND, 31),
                      ALU(BPF_OR, SECCOMP_RET_ERRNO), BPF_STMT(BPF_RET | BPF_A, 0)));
    for (int i = 0; i < 4; i++)
        SHOW(syscall(SYS_getpgid, i) > 0 ? 0 : errno);
}

static void stacked(void)
{
    SHOW(syscall(SYS_umask, 0) >= 0);
    SHOW(judge(SYS_umask, SECCOMP_RET_LOG) | (syscall(SYS_umask, 0) < 0));
    SHOW(judge(SYS_umask, SECCOMP_RET_TRACE) | syscall(SYS_umask, 0));
    SHOW(judge(SYS_umask, SECCOMP_RET_ERRNO | EDOM) | syscall(SYS_umask, 0));
    SHOW(judge(SYS_umask, SECCOMP_RET_ERRNO | EINTR) | syscall(SYS_umask, 0));
    SHOW(judge(SYS_umask, SECCOMP_RET_ALLOW) | syscall(SYS_umask, 0));
    SHOW(judge(SYS_chdir, SECCOMP_RET_ERRNO) | chdir("/nowhere"));
    SHOW(prctl(PR_GET_SECCOMP));
    SHOW(prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT));
    execl("/proc/self/exe", "seccomp", "again", NULL);
}

static void on_trap(int number, siginfo_t *info, void *context)
{
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    printf("signal %d, code %d, data %d, call %d, architecture %x, rax %lld, at rip %d\n", number, info->si_code, info->si_errno,
           info->si_syscall, info->si_arch, registers[REG_RAX], info->si_call_addr == (void *)registers[REG_RIP]);
    registers[REG_RAX] = 42;
}

static void trapped(void)
{
    /* Often enough for the library OS to rewrite the place of the call. */
    for (int i = 0; i < 1000; i++)
        getppid();
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    SHOW(judge(SYS_getppid, SECCOMP_RET_TRAP | 9) | getppid());
    signal(SIGSYS, SIG_IGN);
    SHOW(getppid());
}

static pthread_barrier_t meeting;

static void *doomed(void *verdict)
{
    judge(SYS_getppid, (long)verdict);
    return (void *)SHOW(getppid());
}

static void killed(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, doomed, (void *)SECCOMP_RET_KILL_THREAD);
    SHOW(pthread_join(thread, NULL) == 0 && getppid() > 0);
    pthread_create(&thread, NULL, doomed, (void *)SECCOMP_RET_KILL_PROCESS);
    SHOW(pthread_join(thread, NULL));
}

static void last_thread_killed(void)
{
    doomed((void *)SECCOMP_RET_KILL_THREAD);
}

static void *sibling(void *unused)
{
    pthread_barrier_wait(&meeting);
    SHOW(syscall(SYS_umask, 0));
    judge(SYS_getppid, SECCOMP_RET_ERRNO);
    pthread_barrier_wait(&meeting);
    pause();
    return unused;
}

static void synchronised(void)
{
    pthread_t thread;
    pthread_barrier_init(&meeting, NULL, 2);
    pthread_create(&thread, NULL, sibling, NULL);
    show("for all", ADD(SECCOMP_FILTER_FLAG_TSYNC, ONLY(SYS_umask), RETURN(SECCOMP_RET_ERRNO | EDOM)));
    pthread_barrier_wait(&meeting);
    pthread_barrier_wait(&meeting);
    show("one has strayed", ADD(SECCOMP_FILTER_FLAG_TSYNC, RETURN(SECCOMP_RET_ALLOW)) > 0);
}

static void too_many(void)
{
    static struct sock_filter code[4000];
    for (int i = 0; i < 4000; i++)
        code[i] = (struct sock_filter)RETURN(SECCOMP_RET_ALLOW);
    while (add(0, code, 4000) == 0) {}
    show("one too many", -1);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        return SHOW(syscall(SYS_umask, 0)) == 0;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    SHOW(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    SHOW(syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &(unsigned){SECCOMP_RET_KILL_PROCESS}));
    SHOW(syscall(SYS_seccomp, SECCOMP_GET_ACTION_AVAIL, 0, &(unsigned){1}));
    void (*cases[])(void) = {bad_programs, arguments, stacked, trapped, killed, last_thread_killed, synchronised, too_many};
    for (unsigned i = 0; i < sizeof cases / sizeof *cases; i++) {
        int status;
        if (fork() == 0) {
            cases[i]();
            exit(0);
        }
        wait(&status);
        SHOW(status & ~WCOREFLAG);
    }
    (void)argv;
}
