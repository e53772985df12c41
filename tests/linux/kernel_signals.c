#include "check.h"
#include "faults.h"
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/time.h>
#include <time.h>
#include <ucontext.h>

static volatile int count, last_code, values, on_spare_stack, blocked_inside;
static char spare_stack[65536];
static int ends[2];

static void note(int signal, siginfo_t *info, void *context)
{
    (void)context;
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    blocked_inside = sigismember(&mask, signal);
    on_spare_stack = (size_t)((char *)&mask - spare_stack) < sizeof spare_stack;
    last_code = info->si_code;
    if (info->si_code == SI_QUEUE)
        values = values * 10 + info->si_value.sival_int;
    count++;
}

static void feed(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info, (void)context;
    write(ends[1], "x", 1);
}

static void step_over(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    registers[REG_RIP] += 2;
    registers[REG_RAX] = 99;
}

static int handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags)
{
    return sigaction(signal, &(struct sigaction){.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags}, NULL);
}

static sigset_t *only(int signal)
{
    static sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    return &set;
}

/* It repeats, so that one signal is sure to come while the call waits. */
static void ring_every(int which, int microseconds)
{
    setitimer(which, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static void handlers(void)
{
    SHOW(handle(SIGKILL, note, 0));
    SHOW(kill(getpid(), 65));
    handle(SIGUSR1, note, 0);
    SHOW(kill(getpid(), SIGUSR1) + count);
    SHOW(last_code * 10 + blocked_inside);
    handle(SIGUSR1, note, SA_NODEFER | SA_RESETHAND | SA_ONSTACK);
    SHOW(sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = 100}, NULL));
    SHOW(sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = sizeof spare_stack}, NULL));
    SHOW(raise(SIGUSR1) + on_spare_stack * 10 + blocked_inside);
    SHOW(signal(SIGUSR1, SIG_IGN) == SIG_DFL);
    SHOW(raise(SIGUSR1) + raise(SIGCHLD) + raise(SIGWINCH));
}

static void queues(void)
{
    sigset_t pending;
    int signals[] = {SIGUSR2, SIGRTMIN + 1};
    for (int i = 0; i < 2; i++) {
        handle(signals[i], note, 0);
        sigprocmask(SIG_BLOCK, only(signals[i]), NULL);
        values = 0;
        for (int value = 1; value <= 3; value++)
            sigqueue(getpid(), signals[i], (union sigval){.sival_int = value});
        SHOW(sigpending(&pending) + sigismember(&pending, signals[i]) + values);
        SHOW(sigprocmask(SIG_UNBLOCK, only(signals[i]), NULL) + values);
    }
    siginfo_t info;
    sigprocmask(SIG_BLOCK, only(SIGUSR2), NULL);
    SHOW(sigtimedwait(only(SIGUSR2), &info, &(struct timespec){0, 1000}));
    kill(getpid(), SIGUSR2);
    SHOW(sigwaitinfo(only(SIGUSR2), &info) + (info.si_pid != getpid()));

    struct signalfd_siginfo records[2];
    int file = signalfd(-1, only(SIGUSR2), SFD_NONBLOCK);
    SHOW(read(file, records, sizeof records));
    raise(SIGUSR2);
    SHOW(poll(&(struct pollfd){file, POLLIN, 0}, 1, -1));
    SHOW(read(file, records, sizeof records) + records[0].ssi_signo);

    raise(SIGUSR2);
    count = 0;
    SHOW(sigsuspend(only(SIGHUP)));
    raise(SIGUSR2);
    SHOW(ppoll(NULL, 0, NULL, only(SIGHUP)));
    SHOW(sigprocmask(SIG_BLOCK, NULL, &pending) + sigismember(&pending, SIGUSR2) * 10 + count);
}

static void interruptions(void)
{
    char byte;
    struct timespec left;
    pipe(ends);
    /* Often enough for the call's site to be patched on the way. */
    int interrupted = 0, restarted = 0;
    handle(SIGALRM, note, 0);
    ring_every(ITIMER_REAL, 500);
    for (int i = 0; i < 100; i++)
        interrupted += read(ends[0], &byte, 1) == -1 && errno == EINTR;
    handle(SIGALRM, feed, SA_RESTART);
    for (int i = 0; i < 100; i++)
        restarted += read(ends[0], &byte, 1) == 1;
    SHOW(interrupted * 1000 + restarted);
    SHOW(nanosleep(&(struct timespec){1000, 0}, &left));
    SHOW(left.tv_sec > 900);
    SHOW(pause());
    ring_every(ITIMER_REAL, 0);

    int timers[][2] = {{ITIMER_REAL, SIGALRM}, {ITIMER_VIRTUAL, SIGVTALRM}, {ITIMER_PROF, SIGPROF}};
    for (int i = 0; i < 3; i++) {
        handle(timers[i][1], note, 0);
        ring_every(timers[i][0], 1000);
        for (count = 0; count < 3;)
            ;
        ring_every(timers[i][0], 0);
        SHOW(last_code);
    }
}

int main(void)
{
    handlers();
    queues();
    interruptions();
    catch_faults();
    volatile int zero = 0;
    SHOW(FAULT(zero = 7 / zero));
    SHOW(FAULT(__asm__("ud2")));
    SHOW(FAULT(__asm__("int3")));
    SHOW(FAULT(__asm__("hlt")));
    handle(SIGILL, step_over, 0);
    long result;
    __asm__ volatile("ud2" : "=a"(result));
    SHOW(result);
}
