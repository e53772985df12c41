/* Flags and settings of processes that are easily accepted and then ignored. */
#include "children.h"

#include <linux/membarrier.h>
#include <linux/sched.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static volatile int *words;

static const char *path_of(pid_t process, const char *name)
{
    static char path[64];
    sprintf(path, "/proc/%d/%s", process, name);
    return path;
}

static long show_file(pid_t process, const char *name, size_t most)
{
    char text[256] = "";
    int file = open(path_of(process, name), O_RDONLY);
    long length = file < 0 ? -1 : read(file, text, most);
    printf("%s\n", text);
    return length;
}

/* The child computes, and then is stopped. */
static void titles(char **arguments)
{
    size_t room = strlen(arguments[0]);
    pid_t child = CHILD({
        strncpy(arguments[0], "worker", room);
        words[0] = 1;
        while (words[0] == 1) {}
        memset(arguments[0], 'x', room + 1);
        strcpy(arguments[0] + room + 1, "yz");
        raise(SIGSTOP);
    });
    wait_for_word(words, 1);
    SHOW(show_file(child, "cmdline", 8));
    words[0] = 0;
    status_of(child, WUNTRACED);
    char text[4096];
    SHOW(read(open(path_of(child, "cmdline"), O_RDONLY), text, sizeof text) - room);
    SHOW(show_file(child, "environ", 3));
    kill(child, SIGKILL);
    waitid(P_PID, child, &(siginfo_t){0}, WEXITED | WNOWAIT);
    SHOW(show_file(child, "cmdline", 8));
    wait(NULL);
}

static void *make_child(void *child)
{
    *(pid_t *)child = CHILD({
        block_signal(SIGUSR1);
        prctl(PR_SET_PDEATHSIG, SIGUSR1);
        words[1] = 1;
        _exit(take_signal(SIGUSR1).si_signo);
    });
    wait_for_word(words + 1, 2);
    return NULL;
}

static void children_of_threads(void)
{
    pthread_t thread;
    pid_t child;
    pthread_create(&thread, NULL, make_child, &child);
    wait_for_word(words + 1, 1);
    SHOW(waitpid(-1, NULL, WNOHANG | __WNOTHREAD));
    SHOW(waitpid(-1, NULL, WNOHANG));
    words[1] = 2;
    pthread_join(thread, NULL);
    waitid(P_PID, child, &(siginfo_t){0}, WEXITED | WNOWAIT);
    SHOW(status_of(child, __WNOTHREAD));
}

static void clone_flags(void)
{
    pid_t child = syscall(SYS_clone, CLONE_VFORK | SIGCHLD, 0, 0, 0, 0);
    if (child == 0) {
        usleep(20000);
        words[2] = 1;
        _exit(0);
    }
    SHOW(words[2]);
    wait(NULL);
    unsigned long long arguments[32] = {[31] = 1};
    SHOW(syscall(SYS_clone3, arguments, sizeof arguments));
    SHOW(syscall(SYS_clone3, &(struct clone_args){.stack_size = 4096}, sizeof(struct clone_args)));
    SHOW(syscall(SYS_clone3, &(struct clone_args){.set_tid_size = 1}, sizeof(struct clone_args)));
}

static void dumpability(void)
{
    struct stat status;
    become_stranger();
    pid_t self = getpid();
    for (int is_dumpable = 0; is_dumpable <= 1; is_dumpable++) {
        prctl(PR_SET_DUMPABLE, is_dumpable);
        SHOW(stat(path_of(self, "environ"), &status) + (status.st_uid == geteuid()));
        SHOW(stat(path_of(self, ""), &status) + (status.st_uid == geteuid()));
        SHOW(close(open("/proc/self/maps", O_RDONLY)) + close(open("/proc/self/fd", O_RDONLY)));
        status_of(CHILD({
            SHOW(open(path_of(self, "environ"), O_RDONLY) >= 0);
            SHOW(open(path_of(self, "maps"), O_RDONLY) >= 0);
            SHOW(open(path_of(self, "fdinfo/1"), O_RDONLY) >= 0);
            SHOW(readlink(path_of(self, "cwd"), (char[1]){0}, 1));
            SHOW(syscall(SYS_get_robust_list, self, &(long){0}, &(long){0}));
        }), 0);
    }
}

static long adjust(const char *text)
{
    return write(open("/proc/self/oom_score_adj", O_WRONLY), text, strlen(text));
}

static void adjustments(void)
{
    become_stranger();
    prctl(PR_SET_DUMPABLE, 1);
    SHOW(adjust("1001"));
    SHOW(adjust("1000\n"));
    SHOW(adjust("-1000"));
    status_of(CHILD(SHOW(show_file(getpid(), "oom_score_adj", 8))), 0);
}

/* Whether /proc names the terminal of the caller's session, and that terminal's foreground group. */
static int stat_has_terminal(int terminal, int foreground)
{
    int found[2];
    fscanf(fopen("/proc/self/stat", "r"), "%*d %*s %*c %*d %*d %*d %d %d", found, found + 1);
    return found[0] == terminal && found[1] == foreground;
}

static void terminals(void)
{
    struct stat status;
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    signal(SIGHUP, SIG_IGN);
    setsid();
    SHOW(stat_has_terminal(0, -1));
    unlockpt(master);
    fstat(open(ptsname(master), O_RDWR), &status);
    SHOW(stat_has_terminal(status.st_rdev, getpid()));
}

int main(int count, char **arguments)
{
    (void)count;
    words = shared_words();
    titles(arguments);
    children_of_threads();
    clone_flags();
    status_of(CHILD(dumpability()), 0);
    status_of(CHILD(adjustments()), 0);
    status_of(CHILD(terminals()), 0);
    SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0));
    SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0));
    SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0));
    SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 1, 0));
    struct sigaction action = {.sa_handler = SIG_IGN, .sa_flags = SA_RESTART | 0x400};
    sigaction(SIGUSR2, &action, NULL);
    SHOW(sigaction(SIGUSR2, NULL, &action) + (action.sa_flags & (SA_RESTART | 0x400)));
    return 0;
}
