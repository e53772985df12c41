/* Barriers, locks, signals and the changes of a process, while a thread of it computes. */
#include "parallel.h"

#include <linux/filter.h>
#include <linux/membarrier.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/time.h>

/* Each thread stores and then loads, and only one has a barrier between the two. One must see the other's store. */
#define TURNS (1 << 16)
static struct {
    volatile int value __attribute__((aligned(64)));
} ours, theirs, lines[64];
static volatile int seen_by_them[TURNS];

static void store_and_load(void)
{
    int turn = theirs.value + 1;
    /* These hold the next store up. */
    for (int i = 0; i < 64; i++)
        lines[i].value = turn;
    theirs.value = turn;
    seen_by_them[turn % TURNS] = ours.value;
}

static void store_barrier_and_load(void)
{
    for (int i = 0; i < 64; i++)
        (void)lines[i].value;
    int stored = ++ours.value;
    wrong += syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) != 0;
    int next = theirs.value + 1;
    while (theirs.value <= next) {
    }
    wrong += seen_by_them[next % TURNS] < stored;
}

static pthread_mutex_t mutex;
static volatile int is_held;

static void hold_mutex(void)
{
    wrong += pthread_mutex_lock(&mutex) != 0 || is_held++;
    for (volatile int i = 0; i < 100; i++) {
    }
    is_held--;
    wrong += pthread_mutex_unlock(&mutex) != 0;
}

static long contend(int protocol)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, protocol);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutex, &attributes);
    return race(hold_mutex, hold_mutex);
}

static volatile struct {
    long count;
    int is_ready, thread;
} *shared;

static void count(void)
{
    shared->count++;
}

static void name_self_and_count(void)
{
    shared->thread = gettid();
    for (;;)
        count();
}

/* A child with a thread that counts, and one that then does `rest`. */
#define COUNTING_CHILD(...) \
    ({ \
        shared->is_ready = 0; \
        pid_t counting = CHILD(start_rival(name_self_and_count); shared->is_ready = 1; __VA_ARGS__); \
        wait_for_word(&shared->is_ready, 1); \
        counting; \
    })

static int still_counts(void)
{
    long before = shared->count;
    usleep(3000);
    return shared->count != before;
}

static long stop_and_continue(pid_t child)
{
    long late = 0;
    for (int i = 0; i < 20; i++) {
        kill(child, SIGSTOP);
        late += !WIFSTOPPED(status_of(child, WUNTRACED)) || still_counts();
        kill(child, SIGCONT);
        while (!still_counts()) {
        }
    }
    return late;
}

static long interrupt_and_continue(pid_t thread)
{
    long late = ptrace(PTRACE_SEIZE, thread, 0, 0);
    for (int i = 0; i < 10; i++) {
        ptrace(PTRACE_INTERRUPT, thread, 0, 0);
        late += !WIFSTOPPED(status_of(thread, __WALL)) || still_counts();
        late += ptrace(PTRACE_PEEKDATA, thread, &shared->count, 0) != shared->count;
        ptrace(i < 9 ? PTRACE_CONT : PTRACE_DETACH, thread, 0, 0);
        while (!still_counts()) {
        }
    }
    return late;
}

static void *kill_process_and_exit(void *unused)
{
    compute(40);
    kill(getpid(), SIGTERM);
    _exit(0);
    return unused;
}

static void end_while_first_thread_computes(void)
{
    pthread_t thread;
    pthread_create(&thread, 0, kill_process_and_exit, 0);
    for (;;)
        count();
}

static void end_while_first_thread_waits(void)
{
    pthread_t thread;
    pthread_create(&thread, 0, kill_process_and_exit, 0);
    pthread_join(thread, 0);
}

static char *program;

static void spawn(void)
{
    pid_t child = vfork();
    if (child == 0) {
        execl(program, program, "exit", NULL);
        _exit(1);
    }
    wrong += status_of(child, 0) != 7 << 8;
}

static atomic_int handled, is_filtered;

static void handle(int signal)
{
    handled = signal;
}

static void call_unless_filtered(void)
{
    int was_filtered = is_filtered;
    wrong += syscall(SYS_getppid) != -1 && was_filtered;
}

static long filter_all_threads(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    pthread_t rival = start_rival(call_unless_filtered);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    wrong = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &(struct sock_fprog){4, rules});
    is_filtered = 1;
    compute(10);
    end_rival(rival);
    return wrong;
}

int main(int count_of_words, char **words)
{
    if (count_of_words > 1)
        return 7;
    program = words[0];
    shared = (void *)shared_words();

    SHOW(syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0));
    SHOW(race(store_barrier_and_load, store_and_load));
    SHOW(contend(PTHREAD_PRIO_NONE));
    SHOW(contend(PTHREAD_PRIO_INHERIT));
    SHOW(race(spawn, count));
    SHOW(race(spawn, spawn));

    /* Its other thread is quick to notice. */
    pid_t child = COUNTING_CHILD(for (;;) getppid());
    SHOW(stop_and_continue(child));
    SHOW(interrupt_and_continue(shared->thread));
    kill(child, SIGKILL);
    SHOW(status_of(child, 0));
    SHOW(still_counts());
    SHOW(status_of(COUNTING_CHILD(exit(3)), 0));
    SHOW(still_counts());
    SHOW(status_of(COUNTING_CHILD(execl(program, program, "exit", NULL)), 0));
    SHOW(still_counts());
    SHOW(status_of(CHILD(end_while_first_thread_computes()), 0));
    SHOW(status_of(CHILD(end_while_first_thread_waits()), 0));

    pthread_t rival = start_rival(count);
    signal(SIGUSR1, handle);
    pthread_kill(rival, SIGUSR1);
    while (handled != SIGUSR1) {
    }
    /* Only the other thread uses time, and only it can take the signal. */
    signal(SIGPROF, handle);
    block_signal(SIGPROF);
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_usec = 20000}, 0);
    while (handled != SIGPROF)
        usleep(5000);
    end_rival(rival);

    SHOW(filter_all_threads());
}
