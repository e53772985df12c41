/* Children with memory of their own that share descriptors, folders or a parent, and those that share handlers. */
#include "children.h"
#include <linux/close_range.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define CLONED(flags, ...) \
    ({ \
        pid_t child_ = syscall(SYS_clone, (flags) | SIGCHLD, 0, 0, 0, 0); \
        if (child_ == 0) { \
            __VA_ARGS__; \
            _exit(0); \
        } \
        child_; \
    })

static _Alignas(16) char stack[1 << 16];

static int ignore_signal(void *unused)
{
    (void)unused;
    return signal(SIGUSR1, SIG_IGN) == SIG_ERR;
}

static int is_ignored_after_child(int flags)
{
    status_of(clone(ignore_signal, stack + sizeof stack, CLONE_VM | SIGCHLD | flags, 0), 0);
    return signal(SIGUSR1, SIG_DFL) == SIG_IGN;
}

int main(int count, char **words)
{
    (void)words;
    if (count > 1)
        return close(40);
    SHOW(status_of(CLONED(CLONE_FILES | CLONE_FS, dup2(0, 40), umask(077)), 0));
    SHOW(fcntl(40, F_GETFD));
    SHOW(umask(022));
    SHOW(status_of(CLONED(CLONE_FILES | CLONE_FS, unshare(CLONE_FILES | CLONE_FS), close(40), umask(077)), 0));
    SHOW(status_of(CLONED(CLONE_FILES, syscall(SYS_close_range, 40, 40, CLOSE_RANGE_UNSHARE)), 0));
    SHOW(status_of(CLONED(CLONE_FILES, execl("/proc/self/exe", "child", "again", NULL)), 0));
    SHOW(fcntl(40, F_GETFD));
    SHOW(umask(022));

    /* The parent may be the one who leaves, and the child may outlive it. */
    volatile int *word = shared_words();
    pid_t child = CLONED(CLONE_FILES, wait_for_word(word, 1), _exit(close(40) != 0));
    SHOW(unshare(CLONE_FILES) + close(40));
    *word = 1;
    SHOW(status_of(child, 0));
    child = CHILD(dup2(0, 41), CLONED(CLONE_FILES | CLONE_PARENT, wait_for_word(word, 2), _exit(close(41) ? 1 : 7)));
    SHOW(status_of(child, 0));
    *word = 2;
    SHOW(status_of(-1, 0));

    SHOW(is_ignored_after_child(0));
    SHOW(is_ignored_after_child(CLONE_SIGHAND));
    SHOW(syscall(SYS_clone, CLONE_SIGHAND | SIGCHLD, 0, 0, 0, 0));
}
