/* Preloaded into trinity, which needs system calls of its own. Its random ones go through syscall(), so they are made
 * here: once for each filter, from an instruction that only that filter tests, after a call that marks it in the trace.
 *
 * Given aims, it also bends each call's arguments until they pass the filter and mean something. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, BUFFER = 16 * PAGE, MOST = 1024, PROLOGUE = 5, SITE = 32, TRIES = 4, CALLS_PER_STAND_IN = 5 };
enum kind { NUMBER, DESCRIPTOR, POINTER, ADDRESS, LENGTH };

struct aim {
    /* A stand-in is a call that trinity never makes. */
    uint32_t number, is_stand_in, kinds[6];
    struct {
        uint32_t mask, bits, least, most;
    } words[12];
};

/* As fuzz.py writes it. */
static const struct job {
    uint32_t filter_count, descriptor_count, aim_count, seed;
    struct {
        uint64_t length;
        struct sock_filter instructions[MOST];
    } filters[32];
    int32_t descriptors[MOST];
    struct aim aims[];
} *job;

static bool fuzzing, is_ready;
static pid_t self;
static uint64_t *buffer, state;

/* Each takes the number and six arguments. There are 32 sites, SITE bytes apart, which end in `syscall; ret`. */
long plain_call(const uint64_t *call), sites(const uint64_t *call);
__asm__(".macro make_call\n"
        "  mov (%rdi), %rax; mov 16(%rdi), %rsi; mov 24(%rdi), %rdx; mov 32(%rdi), %r10\n"
        "  mov 40(%rdi), %r8; mov 48(%rdi), %r9; mov 8(%rdi), %rdi\n"
        "  xchg %ax, %ax; syscall; ret\n"
        ".endm\n"
        ".text; .hidden plain_call, sites\n"
        "plain_call: make_call\n"
        "sites: .rept 32; make_call; .endr\n"
        ".if . - sites != 32 * 32; .error \"a site has the wrong size\"; .endif\n");

static uint64_t draw(uint64_t limit)
{
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

/* Debian's build picks among 46 protocols from a table of 45, and crashes on the word after it, a spent loader's tag. */
static void mend_protocol_table(void)
{
    uintptr_t *table = dlsym(RTLD_DEFAULT, "net_protocols");
    if (table && table[45] == 1 && mprotect((void *)((uintptr_t)&table[45] & -PAGE), PAGE, PROT_READ | PROT_WRITE) == 0)
        table[45] = 0;
}

__attribute__((constructor)) static void read_job(void)
{
    if (getuid() == 0 || geteuid() == 0 || access("/run/lab/job", F_OK) != 0)
        errx(1, "trinity runs only in the lab, and not as root");
    int file = open("../job", O_RDONLY);
    job = mmap(NULL, (size_t)lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    buffer = mmap(NULL, BUFFER + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (job == MAP_FAILED || buffer == MAP_FAILED || mprotect((char *)buffer + BUFFER, PAGE, PROT_NONE) != 0)
        err(1, "can't read the job");
    close(file);
    mend_protocol_table();
    /* The keys that a guest's process has. */
    for (int key = 0; job->aim_count && key < 3; key++)
        pkey_alloc(0, 0);
}

static void install_filter(uint32_t number)
{
    uint64_t site = (uint64_t)sites + (number + 1) * SITE - 1;
    static struct sock_filter program[PROLOGUE + MOST];
    const struct sock_filter prologue[PROLOGUE] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, instruction_pointer)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, (uint32_t)site, 0, 2),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, instruction_pointer) + 4),
        BPF_JUMP(BPF_JMP | BPF_JEQ, (uint32_t)(site >> 32), 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    memcpy(program, prologue, sizeof prologue);
    memcpy(program + PROLOGUE, job->filters[number].instructions, MOST * sizeof *program);
    struct sock_fprog filter = {(unsigned short)(PROLOGUE + job->filters[number].length), program};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0)
        err(1, "can't install the filter");
}

/* Trinity makes these around each random call, and traced they would cost more than it does. */
pid_t getpid(void)
{
    return self ? self : (self = (pid_t)plain_call((uint64_t[7]){SYS_getpid}));
}

uid_t getuid(void)
{
    static uid_t user;
    return user ? user : (user = (uid_t)plain_call((uint64_t[7]){SYS_getuid}));
}

unsigned alarm(unsigned seconds)
{
    (void)seconds;
    return 0;
}

/* Trinity's first fork ends its set-up. It stops there, until it is being traced. */
pid_t fork(void)
{
    static uint64_t children;
    if (!fuzzing) {
        for (uint32_t number = 0; number < job->filter_count; number++)
            install_filter(number);
        fuzzing = true;
        raise(SIGSTOP);
    }
    state = (uint64_t)job->seed << 32 | ++children;
    pid_t child = ((pid_t(*)(void))dlsym(RTLD_NEXT, "fork"))();
    self = 0;
    return child;
}

static void ignore(int signal)
{
    (void)signal;
}

/* Trinity would wait a second for each call that blocks. */
static void cut_waits_short(void)
{
    const struct timespec period = {.tv_nsec = job->aim_count ? 4000000 : 20000000};
    timer_t timer;
    sigaction(SIGRTMAX, &(struct sigaction){.sa_handler = ignore}, NULL);
    signal(SIGVTALRM, SIG_IGN);
    if (timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGRTMAX}, &timer) == 0)
        timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL);
}

/* Returns the first success, or else the last error. */
static long marked_call(const uint64_t *call)
{
    long outcome = -EPERM;
    for (uint32_t number = 0; number < job->filter_count; number++) {
        plain_call((uint64_t[7]){SYS_getpgrp});
        long result = ((long (*)(const uint64_t *))((uintptr_t)sites + number * SITE))(call);
        outcome = outcome < 0 ? result : outcome;
    }
    return outcome;
}

static uint64_t real_descriptor(void)
{
    return (uint64_t)job->descriptors[draw(job->descriptor_count)];
}

/* Each argument is sometimes left as trinity made it, and sometimes made one that the kernel will accept. */
static uint64_t likely(enum kind kind, uint64_t given)
{
    switch (kind) {
    case DESCRIPTOR:
        return real_descriptor();
    case POINTER:
        return draw(2) ? given : draw(8) ? (uint64_t)buffer : 0;
    case ADDRESS:
        return draw(4) ? (0x10000 + draw(256)) * PAGE : given;
    case LENGTH:
        return draw(4) ? (1 + draw(64)) * PAGE : given;
    default:
        return (uint64_t[]){given, 0, draw(4), 8, draw(PAGE), draw(16) * PAGE}[draw(6)];
    }
}

static void make_aimed_call(const struct aim *aim, const uint64_t *given)
{
    uint64_t call[7] = {aim->number};
    /* Small numbers make valid times. */
    for (int at = 0; at < 8; at++)
        buffer[at] = at % 2 ? draw(1000000) : 0;
    for (int at = 0; at < 6; at++)
        call[1 + at] = aim->is_stand_in && aim->kinds[at] != POINTER ? 0 : likely(aim->kinds[at], given[1 + at]);
    if (aim->number == SYS_ppoll) {
        struct pollfd *watches = (struct pollfd *)(buffer + 8);
        call[1] = (uint64_t)watches;
        call[2] = draw(4) ? draw(4) : draw(200);
        for (uint64_t at = 0; at < call[2]; at++)
            watches[at] = (struct pollfd){(int)real_descriptor(), (short)draw(8), 0};
    } else if (aim->number == SYS_arch_prctl) {
        __asm__("mov %%fs:0, %0" : "=r"(call[2]));
    }
    for (int at = 0; at < 12; at++) {
        uint32_t word, least = aim->words[at].least, most = aim->words[at].most;
        char *place = (char *)(call + 1) + at * sizeof word;
        memcpy(&word, place, sizeof word);
        if (word < least || word > most)
            word = least + word % (most - least + 1);
        word = (word & ~aim->words[at].mask) | aim->words[at].bits;
        memcpy(place, &word, sizeof word);
    }
    long result = marked_call(call);
    if (aim->number == SYS_clone && result == 0)
        _exit(0);
    while (aim->number == SYS_clone && result > 0 && waitpid((pid_t)result, NULL, __WALL) < 0 && errno == EINTR) {}
}

static void aim_at(const uint64_t *given, bool stand_in)
{
    const struct aim *chosen = NULL;
    uint64_t candidates = 0;
    for (const struct aim *aim = job->aims; aim < job->aims + job->aim_count; aim++)
        if ((stand_in ? aim->is_stand_in : aim->number == given[0]) && draw(++candidates) == 0)
            chosen = aim;
    if (chosen)
        make_aimed_call(chosen, given);
}

long syscall(long number, ...)
{
    uint64_t call[7] = {(uint64_t)number};
    va_list arguments;
    va_start(arguments, number);
    for (int at = 1; at < 7; at++)
        call[at] = va_arg(arguments, uint64_t);
    va_end(arguments);

    if (fuzzing && !is_ready) {
        is_ready = true;
        cut_waits_short();
    }
    /* Trinity is told that an aimed call failed, or it would use what it thinks the call made. */
    long result = -EPERM;
    if (fuzzing && job->aim_count) {
        for (int try = 0; try < TRIES; try++)
            aim_at(call, false);
        if (draw(CALLS_PER_STAND_IN) == 0)
            aim_at(call, true);
    } else {
        result = fuzzing ? marked_call(call) : plain_call(call);
    }
    if (result >= 0 || result < -4095)
        return result;
    errno = (int)-result;
    return -1;
}
