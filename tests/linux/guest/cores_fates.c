/* cores_fates NAME: makes or ends a process while other threads compute. It must print the same on Linux. */
#include "cores.h"
#include <dirent.h>
#include <spawn.h>
#include <sys/syscall.h>

enum { ROUNDS = 10, PAGE = 4096 };

static char *self;
static volatile int counter, zero;
/* A thread raises each in turn, so at any moment they differ by 1 at most. */
static volatile struct {
    long value;
} __attribute__((aligned(PAGE))) steps[64];

static int threads(void)
{
    DIR *folder = opendir("/proc/self/task");
    int count = -2;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void *climb(void *unused)
{
    for (long level = 0; !zero; level++)
        for (int i = 0; i < 64; i++, counter++)
            MUST(steps[i].value++ == level);
    return unused;
}

static void check_copy(void)
{
    for (int i = 1; i < 64; i++)
        MUST(steps[i].value <= steps[i - 1].value && steps[i].value >= steps[0].value - 1);
    MUST(threads() == 1);
}

static void forks(void)
{
    pthread_t climber = start_thread(climb, NULL);
    for (int round = 0; round < 5 * ROUNDS; round++) {
        if (round % ROUNDS == 0)
            watch_it_count(&counter);
        MUST(status_of(CHILD(check_copy(), steps[round].value = -1), 0) == 0);
    }
    SHOW(status_of(CHILD(_exit(stands_still(&counter))), 0));
    /* The next child needs both cores. */
    zero = 1;
    join_thread(climber);
    SHOW(status_of(CHILD(start_counting(&counter, 2), _exit(5)), 0));
}

static int vfork_once(int executes)
{
    static volatile int stored;
    pid_t child = vfork();
    if (child == 0) {
        stored = 1;
        if (executes)
            execl(self, self, "leave", NULL);
        _exit(8);
    }
    MUST(stored--);
    return status_of(child, 0);
}

static void vforks(void)
{
    start_counting(&counter, 3);
    for (int round = 0; round < ROUNDS; round++)
        SHOW(vfork_once(round % 2));
    watch_it_count(&counter);
}

static void *spawn_some(void *unused)
{
    for (int round = 0; round < ROUNDS; round++) {
        pid_t child;
        MUST(posix_spawn(&child, "/absent", NULL, NULL, (char *[]){self, NULL}, environ) == ENOENT);
        MUST(posix_spawn(&child, self, NULL, NULL, (char *[]){self, "leave", NULL}, environ) == 0);
        MUST(status_of(child, 0) == 7 << 8);
    }
    return unused;
}

static void spawns(void)
{
    start_counting(&counter, 2);
    pthread_t other = start_thread(spawn_some, NULL);
    spawn_some(NULL);
    SHOW(join_thread(other));
}

/* The page of standard input, which outlasts an exec. */
static volatile int *inherited_counter(void)
{
    return mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, 0, 0);
}

static void *execute(void *unused)
{
    MUST(dup2(memfd_create("counter", 0), 0) == 0 && ftruncate(0, PAGE) == 0);
    start_counting(inherited_counter(), 3);
    execl(self, self, "executed", NULL);
    return unused;
}

static void executed(void)
{
    SHOW(stands_still(inherited_counter()));
    SHOW(threads());
    SHOW(gettid() == getpid());
    start_counting(&counter, 2);
    exit(4);
}

static void exec_in_first(void) { execute(NULL); }
static void exec_in_other(void) { count_for_ever((start_thread(execute, NULL), (void *)&counter)); }

static void *outlive(void *first)
{
    join_thread((pthread_t)first);
    watch_it_count(&counter);
    SHOW(0);
    exit(6);
}

static void first_thread_exits(void)
{
    start_counting(&counter, 2);
    start_thread(outlive, (void *)pthread_self());
    pthread_exit(NULL);
}

static void *count_and_exit(void *unused)
{
    while (!zero)
        counter++;
    syscall(SYS_exit, 9);
    return unused;
}

static void all_threads_exit(void)
{
    for (int i = 0; i < 4; i++)
        start_thread(count_and_exit, NULL);
    watch_it_count(&counter);
    zero = 1;
    count_and_exit(NULL);
}

static void *exit_group(void *shared)
{
    start_counting(shared, 2);
    _exit(42);
}

static void exit_in_first(void) { exit_group((void *)&counter); }
static void exit_in_other(void) { count_for_ever((start_thread(exit_group, (void *)&counter), (void *)&counter)); }

static void exit_in_child(void)
{
    volatile int *shared = shared_words();
    for (int round = 0; round < 3; round++) {
        SHOW(status_of(CHILD(start_thread(exit_group, (void *)shared), count_for_ever((void *)shared)), 0));
        SHOW(stands_still(shared));
    }
}

static void *fault(void *unused)
{
    start_counting(&counter, 2);
    *(volatile int *)(long)(zero + 16) = 1;
    return unused;
}

static void fault_in_first(void) { fault(NULL); }
static void fault_in_other(void) { count_for_ever((start_thread(fault, NULL), (void *)&counter)); }
static void fault_in_child(void) { SHOW(WTERMSIG(status_of(CHILD(fault_in_other()), 0))); }
static void aborts(void) { start_counting(&counter, 3), abort(); }
static void kills_itself(void) { start_counting(&counter, 3), kill(getpid(), SIGKILL), pause(); }

static void signalled_child(int last_signal, int stops)
{
    volatile int *shared = shared_words();
    pid_t child = counting_child(shared);
    for (int round = 0; round < stops; round++) {
        SHOW(kill(child, SIGSTOP) ?: status_of(child, WUNTRACED));
        SHOW(stands_still(shared));
        /* The last signal meets it stopped. */
        if (round == stops - 1)
            break;
        SHOW(kill(child, SIGCONT) ?: status_of(child, WCONTINUED));
        while (stands_still(shared))
            continue;
    }
    SHOW(kill(child, last_signal) ?: status_of(child, 0));
    SHOW(stands_still(shared));
}

static void stop_child(void) { signalled_child(SIGKILL, 5); }
static void kill_child(void) { signalled_child(SIGKILL, 0); }
static void terminate_child(void) { signalled_child(SIGTERM, 0); }

static void note(int signal)
{
    zero = signal;
}

static void signal_computing_thread(void)
{
    signal(SIGUSR1, note);
    pthread_t other = start_thread(count_for_ever, (void *)&counter);
    watch_it_count(&counter);
    for (int round = 0; round < ROUNDS; round++, zero = 0)
        for (pthread_kill(other, SIGUSR1); !zero;)
            continue;
    SHOW(0);
}

static void leave(void) { _exit(7); }

#define FATE(name) {#name, name}
static const struct {
    const char *name;
    void (*meet)(void);
} fates[] = {
    FATE(forks), FATE(vforks), FATE(spawns), FATE(leave), FATE(exec_in_first), FATE(exec_in_other), FATE(executed),
    FATE(first_thread_exits), FATE(all_threads_exit), FATE(exit_in_first), FATE(exit_in_other), FATE(exit_in_child),
    FATE(fault_in_first), FATE(fault_in_other), FATE(fault_in_child), FATE(aborts), FATE(kills_itself),
    FATE(stop_child), FATE(kill_child), FATE(terminate_child), FATE(signal_computing_thread),
};

int main(int count, char **words)
{
    self = words[0];
    for (size_t i = 0; count == 2 && i < sizeof fates / sizeof *fates; i++)
        if (!strcmp(words[1], fates[i].name))
            return fates[i].meet(), 0;
    MUST(!"there is no such fate");
}
