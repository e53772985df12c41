/* Resource limits take effect. Each is tried in a child of its own. */
#include "children.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>

#define LIMIT(resource, soft, hard) setrlimit(resource, &(struct rlimit){soft, hard})

static void show_soft_limit(int signal)
{
    struct rlimit limit;
    getrlimit(RLIMIT_CPU, &limit);
    printf("%s, and the limit is now %lu\n", strsignal(signal), limit.rlim_cur);
    fflush(stdout);
}

static void compute(void)
{
    LIMIT(RLIMIT_CORE, 0, 0);
    LIMIT(RLIMIT_CPU, 0, 1);
    for (;;) {}
}

static void *idle(void *unused)
{
    pause();
    return unused;
}

static void threads(void)
{
    pthread_t thread;
    become_stranger();
    LIMIT(RLIMIT_NPROC, 2, 2);
    SHOW(pthread_create(&thread, NULL, idle, NULL));
    SHOW(pthread_create(&thread, NULL, idle, NULL));
    SHOW(CHILD());
    SHOW(LIMIT(RLIMIT_NPROC, 3, 3));
    SHOW(prlimit(getppid(), RLIMIT_NPROC, NULL, &(struct rlimit){0}));
}

static void queued_signals(void)
{
    timer_t timer;
    become_stranger();
    block_signal(SIGRTMIN);
    block_signal(SIGRTMIN + 1);
    LIMIT(RLIMIT_SIGPENDING, 2, 2);
    SHOW(timer_create(CLOCK_MONOTONIC, NULL, &timer));
    SHOW(sigqueue(getpid(), SIGRTMIN, (union sigval){0}));
    SHOW(sigqueue(getpid(), SIGRTMIN + 1, (union sigval){0}));
    SHOW(kill(getpid(), SIGRTMIN + 1));
    SHOW(take_signal(SIGRTMIN + 1).si_code);
    status_of(CHILD(SHOW(timer_create(CLOCK_MONOTONIC, NULL, &timer))), 0);
    take_signal(SIGRTMIN);
    SHOW(timer_create(CLOCK_MONOTONIC, NULL, &timer));
}

static void priorities(void)
{
    const struct sched_param none = {0};
    LIMIT(RLIMIT_NICE, 0, 0);
    LIMIT(RLIMIT_RTPRIO, 0, 0);
    become_stranger();
    SHOW(setpriority(PRIO_PROCESS, 0, 19));
    SHOW(setpriority(PRIO_PROCESS, 0, 18));
    SHOW(setpriority(PRIO_PROCESS, getppid(), 19));
    SHOW(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}));
    SHOW(sched_setscheduler(0, SCHED_BATCH | SCHED_RESET_ON_FORK, &none));
    SHOW(sched_setscheduler(0, SCHED_BATCH, &none));
    SHOW(sched_getscheduler(0));
    status_of(CHILD({
        SHOW(sched_getscheduler(0));
        SHOW(sched_setscheduler(0, SCHED_IDLE, &none));
        SHOW(sched_setscheduler(0, SCHED_OTHER, &none));
    }), 0);
}

static void programs_over_the_limit(void)
{
    volatile int *step = shared_words();
    int user = 50000 + getpid() % 10000;
    pid_t other = CHILD(setuid(user); *step = 1; wait_for_word(step, 2));
    wait_for_word(step, 1);
    LIMIT(RLIMIT_NPROC, 0, 9);
    SHOW(setuid(user));
    SHOW(execl("/missing", "missing", NULL));
    LIMIT(RLIMIT_NPROC, 2, 9);
    SHOW(execl("/missing", "missing", NULL));
    /* Only a change of user makes it count. */
    LIMIT(RLIMIT_NPROC, 0, 9);
    SHOW(execl("/missing", "missing", NULL));
    *step = 2;
    SHOW(status_of(other, 0));
}

static void own_descriptors(void)
{
    struct stat found;
    char parents[32];
    sprintf(parents, "/proc/%d/fd", getppid());
    SHOW(stat("/proc/self/fd", &found) + (found.st_mode & 0777));
    become_stranger();
    SHOW(stat("/proc/self/fd", &found) + found.st_uid);
    SHOW(open("/proc/self/fd", O_RDONLY) > 0);
    SHOW(lstat("/proc/self/fd/1", &found));
    SHOW(open(parents, O_RDONLY));
}

static void faults(void)
{
    enum { SIZE = 8 << 20 };
    struct rusage before, after;
    char *memory = mmap(0, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, SIZE, MADV_NOHUGEPAGE);
    getrusage(RUSAGE_SELF, &before);
    memset(memory, 1, SIZE);
    getrusage(RUSAGE_THREAD, &after);
    SHOW((after.ru_minflt - before.ru_minflt + 128) / 256);
    SHOW(after.ru_oublock - before.ru_oublock);
}

int main(void)
{
    struct rusage usage;
    int status;
    SHOW(status_of(CHILD(compute()), 0));
    wait4(CHILD(signal(SIGXCPU, show_soft_limit); compute()), &status, 0, &usage);
    SHOW(status);
    SHOW((usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000000 + usage.ru_utime.tv_usec + usage.ru_stime.tv_usec > 500000);
    SHOW(status_of(CHILD(threads()), 0));
    SHOW(status_of(CHILD(queued_signals()), 0));
    SHOW(status_of(CHILD(priorities()), 0));
    SHOW(status_of(CHILD(programs_over_the_limit()), 0));
    SHOW(status_of(CHILD(own_descriptors()), 0));
    SHOW(status_of(CHILD(faults()), 0));
    return 0;
}
