/* FAULT(statement) is the signal that the statement raises, times 1000, plus its code; or 0. */
#include <setjmp.h>
#include <signal.h>

static sigjmp_buf after_fault;
static void *volatile fault_address;

static inline void leave_fault(int signal, siginfo_t *info, void *context)
{
    (void)context;
    fault_address = info->si_addr;
    siglongjmp(after_fault, signal * 1000 + info->si_code);
}

static inline void catch_faults(void)
{
    struct sigaction action = {.sa_sigaction = leave_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigaction(faults[i], &action, NULL);
}

#pragma GCC diagnostic ignored "-Wclobbered"
#define FAULT(statement)                                                                                               \
    ({                                                                                                                 \
        int raised = sigsetjmp(after_fault, 1);                                                                        \
        if (!raised) {                                                                                                 \
            statement;                                                                                                 \
        }                                                                                                              \
        raised;                                                                                                        \
    })
