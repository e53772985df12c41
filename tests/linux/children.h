/* For programs that make children. Process ids differ between Linux and a guest, so none is printed. */
#include "check.h"
#include <fcntl.h>
#include <grp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

/* Runs the statements in a child, which then exits with 0. The value is the child's id. */
#define CHILD(...) \
    ({ \
        pid_t child_ = fork(); \
        if (child_ == 0) { \
            __VA_ARGS__; \
            _exit(0); \
        } \
        child_; \
    })

/* The status of the child's next change, or -1. */
static inline int status_of(pid_t child, int options)
{
    int status;
    return waitpid(child, &status, options) > 0 ? status : -1;
}

static inline volatile int *shared_words(void)
{
    return mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static inline void wait_for_word(volatile int *word, int value)
{
    while (*word != value)
        usleep(200);
}

static inline void block_signal(int signal)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    sigprocmask(SIG_BLOCK, &set, 0);
}

static inline siginfo_t take_signal(int signal)
{
    sigset_t set;
    siginfo_t info;
    sigemptyset(&set);
    sigaddset(&set, signal);
    sigwaitinfo(&set, &info);
    return info;
}

/* Gives up root, for ids that nothing else on the host has: some limits count all that a user does. */
static inline void become_stranger(void)
{
    int id = 50000 + getpid() % 10000;
    if (setgroups(0, NULL) != 0 || setgid(id) != 0 || setuid(id) != 0)
        abort();
}

static inline void wait_until_asleep(pid_t child)
{
    char path[32], state = 0;
    sprintf(path, "/proc/%d/stat", child);
    while (state != 'S') {
        FILE *file = fopen(path, "r");
        fscanf(file, "%*d %*s %c", &state);
        fclose(file);
        usleep(200);
    }
}
