/* ptrace: stops, registers, memory, events, and calls that go on after a stop. */
#include "children.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <time.h>

#define TRACED(...) \
    ({ \
        pid_t traced_ = CHILD(ptrace(PTRACE_TRACEME); raise(SIGSTOP); __VA_ARGS__); \
        SHOW(status_of(traced_, 0)); \
        traced_; \
    })
#define WORD(name) offsetof(struct user_regs_struct, name)

static volatile long word = 7;

static int go(int request, pid_t child, long signal)
{
    return ptrace(request, child, 0, signal) == 0 ? status_of(child, __WALL) : -1;
}

static long peek(pid_t child, size_t offset)
{
    return ptrace(PTRACE_PEEKUSER, child, offset, 0);
}

static long message(pid_t child)
{
    unsigned long value = -1;
    ptrace(PTRACE_GETEVENTMSG, child, 0, &value);
    return value;
}

static void handler(int signal)
{
    word = signal;
}

static __attribute__((noinline)) int target(int number)
{
    return number + word;
}

static void refusals(void)
{
    SHOW(ptrace(PTRACE_ATTACH, getpid(), 0, 0));
    SHOW(ptrace(PTRACE_CONT, getpid(), 0, 0));
    pid_t child = TRACED(_exit(ptrace(PTRACE_TRACEME) == -1 ? errno : 0));
    SHOW(ptrace(PTRACE_ATTACH, child, 0, 0));
    SHOW(ptrace(PTRACE_INTERRUPT, child, 0, 0));
    SHOW(ptrace(PTRACE_PEEKDATA, child, 8, 0));
    SHOW(ptrace(PTRACE_POKEDATA, child, -8L, 0));
    SHOW(peek(child, 3));
    SHOW(peek(child, sizeof(struct user)));
    SHOW(ptrace(PTRACE_POKEUSER, child, WORD(fs_base), 1UL << 63));
    SHOW(ptrace(PTRACE_SETOPTIONS, child, 0, 1 << 30));
    SHOW(ptrace(PTRACE_CONT, child, 0, 99));
    SHOW(ptrace(0x1234, child, 0, 0));
    SHOW(go(PTRACE_CONT, child, 0));
}

static void signals(void)
{
    siginfo_t info;
    pid_t child = TRACED(signal(SIGUSR2, handler); raise(SIGTERM); raise(SIGWINCH); raise(SIGUSR1); raise(SIGTSTP); _exit(word));
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(ptrace(PTRACE_GETSIGINFO, child, 0, &info) ?: info.si_code);
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(go(PTRACE_CONT, child, SIGWINCH));
    SHOW(go(PTRACE_CONT, child, SIGUSR2));
    SHOW(go(PTRACE_CONT, child, SIGSTOP));
    SHOW(ptrace(PTRACE_GETSIGINFO, child, 0, &info));
    SHOW(go(PTRACE_CONT, child, 0));

    child = TRACED(*(volatile int *)word = 1);
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(ptrace(PTRACE_GETSIGINFO, child, 0, &info) ?: (long)info.si_addr);
    SHOW(go(PTRACE_KILL, child, 0));
}

static void calls(void)
{
    struct __ptrace_syscall_info info;
    pid_t child = TRACED(long closed = syscall(SYS_close, 999); _exit(closed + (syscall(SYS_kill, getpid(), SIGKILL) == -1)));
    SHOW(ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESYSGOOD));
    while (go(PTRACE_SYSCALL, child, 0) == 0x857f && peek(child, WORD(orig_rax)) != SYS_close) {}
    SHOW(peek(child, WORD(rax)));
    SHOW(ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof info, &info));
    printf("%d %lu %lu\n", info.op, info.entry.nr, info.entry.args[0]);
    SHOW(go(PTRACE_SYSCALL, child, 0));
    SHOW(ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof info, &info));
    printf("%d %ld %d\n", info.op, info.exit.rval, info.exit.is_error);
    SHOW(ptrace(PTRACE_POKEUSER, child, WORD(rax), 40));
    while (go(PTRACE_SYSCALL, child, 0) == 0x857f && peek(child, WORD(orig_rax)) != SYS_kill) {}
    SHOW(ptrace(PTRACE_POKEUSER, child, WORD(orig_rax), -1L));
    SHOW(go(PTRACE_CONT, child, 0));
}

/* A filter judges the call that the tracer has made of it. */
static void filtered(void)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getsid, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_TRACE | 5),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getuid, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EDOM),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {6, code};
    pid_t child = TRACED(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); prctl(PR_SET_SECCOMP, 2, &filter); SHOW(getsid(0) >= 0);
                         SHOW(getsid(0)); SHOW(syscall(SYS_getgid)));
    ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESECCOMP);
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(message(child));
    SHOW(go(PTRACE_CONT, child, 0));
    ptrace(PTRACE_POKEUSER, child, WORD(orig_rax), SYS_getuid);
    while (go(PTRACE_SYSCALL, child, 0) == 0x57f && peek(child, WORD(orig_rax)) != SYS_getgid) {}
    ptrace(PTRACE_POKEUSER, child, WORD(orig_rax), SYS_getuid);
    SHOW(go(PTRACE_CONT, child, 0));
}

static void breakpoint(void)
{
    struct user_regs_struct registers;
    struct user_fpregs_struct vector;
    pid_t child = TRACED(_exit(target(word)));
    long code = ptrace(PTRACE_PEEKTEXT, child, target, 0);
    SHOW(ptrace(PTRACE_POKETEXT, child, target, (code & ~0xffL) | 0xcc));
    SHOW(*(volatile long *)target == code);
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(ptrace(PTRACE_GETREGS, child, 0, &registers) ?: (long)registers.rip - (long)target);
    registers.rip--;
    registers.rdi += 10;
    SHOW(ptrace(PTRACE_SETREGS, child, 0, &registers));
    SHOW(ptrace(PTRACE_POKETEXT, child, target, code));
    SHOW(ptrace(PTRACE_POKEDATA, child, &word, 100));
    ptrace(PTRACE_GETFPREGS, child, 0, &vector);
    vector.xmm_space[60] = 77;
    SHOW(ptrace(PTRACE_SETFPREGS, child, 0, &vector));
    SHOW(go(PTRACE_SINGLESTEP, child, 0));
    SHOW(peek(child, WORD(rip)) > (long)target && !(peek(child, WORD(eflags)) & 0x100));
    SHOW(ptrace(PTRACE_GETFPREGS, child, 0, &vector) ?: vector.xmm_space[60]);
    SHOW(go(PTRACE_CONT, child, 0));
}

/* The call's site is hot, so a guest has patched it. */
static void steps(void)
{
    for (int count = 0; count < 200; count++)
        getppid();
    pid_t parent = getpid(), child = TRACED(_exit(getppid() == parent));
    int status, calls = 0;
    while ((status = go(PTRACE_SINGLESTEP, child, 0)) == 0x57f)
        calls += peek(child, WORD(orig_rax)) == SYS_getppid;
    printf("status %x after %d calls\n", status, calls);
}

static void *execute(void *path)
{
    execl(path, "tracing", "again", NULL);
    return 0;
}

static void events(void)
{
    pthread_t thread;
    pid_t child = TRACED(block_signal(SIGCHLD); status_of(CHILD(_exit(3)), 0); if (vfork() == 0) _exit(4); wait(0);
                         pthread_create(&thread, 0, execute, "/proc/self/exe"); for (;;) pause());
    int all = PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEVFORKDONE | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC;
    ptrace(PTRACE_SETOPTIONS, child, 0, all);
    for (int round = 0; round < 2; round++) {
        SHOW(go(PTRACE_CONT, child, 0));
        pid_t grandchild = message(child);
        SHOW(status_of(grandchild, __WALL));
        SHOW(go(PTRACE_CONT, grandchild, 0));
    }
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(go(PTRACE_CONT, child, 0));
    pid_t second = message(child);
    SHOW(status_of(second, __WALL));
    ptrace(PTRACE_CONT, child, 0, 0);
    ptrace(PTRACE_CONT, second, 0, 0);
    SHOW(status_of(child, __WALL));
    SHOW(message(child) == second);
    ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACEEXIT);
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(message(child));
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(status_of(-1, __WALL));
}

static void seizing(void)
{
    int ends[2];
    pipe(ends);
    pid_t child = CHILD(SHOW(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, 1000000)); _exit(9));
    wait_until_asleep(child);
    SHOW(ptrace(PTRACE_SEIZE, child, 0, 0));
    SHOW(peek(child, WORD(rax)));
    SHOW(go(PTRACE_INTERRUPT, child, 0));
    SHOW(peek(child, WORD(rax)));
    SHOW(go(PTRACE_SYSCALL, child, 0));
    SHOW(peek(child, WORD(orig_rax)));
    ptrace(PTRACE_CONT, child, 0, 0);
    kill(child, SIGSTOP);
    SHOW(status_of(child, 0));
    SHOW(go(PTRACE_CONT, child, SIGSTOP));
    SHOW(ptrace(PTRACE_LISTEN, child, 0, 0));
    SHOW(peek(child, WORD(rax)));
    kill(child, SIGCONT);
    SHOW(status_of(child, 0));
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(ptrace(PTRACE_DETACH, child, 0, 0));
    write(ends[1], "", 1);
    SHOW(status_of(child, 0));

    /* However often it is stopped, the sleep ends. */
    child = CHILD(_exit(nanosleep(&(struct timespec){0, 100000000}, 0) == 0));
    int status = ptrace(PTRACE_SEIZE, child, 0, 0) == 0 ? go(PTRACE_INTERRUPT, child, 0) : status_of(child, 0);
    while (WIFSTOPPED(status)) {
        ptrace(PTRACE_CONT, child, 0, 0);
        usleep(5000);
        ptrace(PTRACE_INTERRUPT, child, 0, 0);
        status = status_of(child, 0);
    }
    SHOW(status);
}

static void tracers_end(void)
{
    volatile int *step = shared_words();
    pid_t spared = CHILD(prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); step[0] = 1; wait_for_word(step, 2); _exit(5));
    pid_t doomed = CHILD(prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); step[1] = 1; pause());
    wait_for_word(step, 1);
    wait_for_word(step + 1, 1);
    status_of(CHILD(SHOW(go(PTRACE_ATTACH, spared, 0)); SHOW(ptrace(PTRACE_SEIZE, doomed, 0, PTRACE_O_EXITKILL))), 0);
    *step = 2;
    SHOW(status_of(spared, 0));
    SHOW(status_of(doomed, 0));
}

static void memory(void)
{
    static char text[600000], copy[sizeof text];
    char *pages = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), path[32];
    mprotect(pages + 4096, 4096, PROT_NONE);
    pid_t child = TRACED(strcpy(text + 500000, "far"); raise(SIGSTOP); SHOW(pages[4095]); execute("/proc/self/exe"));
    go(PTRACE_CONT, child, 0);
    struct iovec ours = {copy, sizeof copy}, theirs = {text, sizeof text}, edge = {pages + 4090, 20}, beyond = {pages + 4096, 1};
    SHOW(process_vm_readv(child, &ours, 1, &theirs, 1, 0));
    puts(copy + 500000);
    SHOW(process_vm_writev(child, &(struct iovec){"abcdefghij", 10}, 1, &edge, 1, 0));
    SHOW(process_vm_readv(child, &ours, 1, &beyond, 1, 0));
    SHOW(process_vm_writev(child, &ours, 1, &(struct iovec){target, 1}, 1, 0));
    SHOW(process_vm_readv(child, &ours, 1, &theirs, 1, 1));
    SHOW(process_vm_readv(-5, &ours, 1, &theirs, 1, 0));
    sprintf(path, "/proc/%d/mem", child);
    int file = open(path, O_RDWR);
    SHOW(pwrite(file, "k", 1, (long)pages + 4096));
    SHOW(pread(file, copy, 2, (long)pages + 4095) == 2 ? copy[0] << 8 | copy[1] : -1);
    SHOW(pread(file, copy, 1, 8));
    SHOW(go(PTRACE_CONT, child, 0));
    SHOW(pread(file, copy, 1, peek(child, WORD(rsp))));
    SHOW(go(PTRACE_DETACH, child, 0));
}

int main(int count, char **words)
{
    if (count > 1 && strcmp(words[1], "again") == 0)
        return 6;
    void (*parts[])(void) = {refusals, signals, calls, filtered, breakpoint, steps, events, seizing, tracers_end, memory};
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) {
        SHOW(part);
        parts[part]();
    }
}
