/*
 * cores_stress SEED ROUNDS: threads do random things at once, and each checks what comes of them. A lost wake-up hangs.
 * The seed decides what each thread does, but not how they interleave.
 */
#include "cores.h"
#include <linux/futex.h>
#include <poll.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>

#define ADD(total, amount) __atomic_fetch_add(&(total), amount, __ATOMIC_SEQ_CST)
#define RETRY(...) TEMP_FAILURE_RETRY(__VA_ARGS__)

enum { WORKERS = 6, STEPS_IN_A_ROUND = 20, PAGE = 4096, RW = PROT_READ | PROT_WRITE };

static char *self;
static int rounds, shared_pipe[2];
static pthread_t workers[WORKERS];
static pthread_barrier_t barrier;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
/* Each pair must be equal in the end. */
static long added, guarded, signals_sent, signals_taken, piped_in, piped_out;
static __thread unsigned seed;

static int below(int limit)
{
    return rand_r(&seed) % limit;
}

static void compute(void)
{
    long count = below(400000);
    double sum = 0;
    for (volatile long i = 0; i < count; i++)
        sum += i;
    MUST(sum == count * (count - 1) / 2);
}

static void contend(void)
{
    for (int turns = below(200); turns > 0; turns--) {
        pthread_mutex_lock(&mutex);
        long before = *(volatile long *)&guarded;
        if (below(50) == 0)
            sched_yield();
        guarded = before + 1;
        pthread_mutex_unlock(&mutex);
        ADD(added, 1);
    }
}

/* Raises the word from each even or each odd value below `end`, and sleeps in between. */
static void rally(int *word, int from, int end, int flags)
{
    for (int mine = from; mine < end; mine += 2) {
        for (int seen; (seen = __atomic_load_n(word, __ATOMIC_SEQ_CST)) != mine;) {
            MUST(seen == mine - 1);
            MUST(syscall(SYS_futex, word, FUTEX_WAIT | flags, seen, NULL) == 0 || errno == EAGAIN || errno == EINTR);
        }
        ADD(*word, 1);
        MUST(syscall(SYS_futex, word, FUTEX_WAKE | flags, 1) >= 0);
    }
}

static void *return_rally(void *word)
{
    rally(word, 1, 40, FUTEX_PRIVATE_FLAG);
    return word;
}

static void rally_with_thread(void)
{
    int word = 0;
    pthread_t other = start_thread(return_rally, &word);
    rally(&word, 0, 40, FUTEX_PRIVATE_FLAG);
    MUST(join_thread(other) == &word && word == 40);
}

static void take_value(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)context;
    ADD(signals_taken, info->si_value.sival_int);
}

static void send_signal(void)
{
    union sigval value = {.sival_int = 1 + below(1000)};
    int target = below(WORKERS + 1);
    MUST(target < WORKERS ? !pthread_sigqueue(workers[target], SIGRTMIN, value) : !sigqueue(getpid(), SIGRTMIN, value));
    ADD(signals_sent, value.sival_int);
}

static void check_pages(const char *start, int pages, char value)
{
    for (int page = 0; page < pages; page++)
        MUST(start[page * PAGE] == value && start[page * PAGE + PAGE - 1] == value);
}

static void map_memory(void)
{
    int pages = 1 + below(48), more = 1 + below(48);
    char mark = 1 + below(100), *start = mmap(0, pages * PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(start != MAP_FAILED);
    check_pages(start, below(pages), 0);
    memset(start, mark, pages * PAGE);
    MUST(mprotect(start, pages * PAGE, PROT_READ) == 0 && mprotect(start, pages * PAGE, RW) == 0);
    MUST((start = mremap(start, pages * PAGE, (pages + more) * PAGE, MREMAP_MAYMOVE)) != MAP_FAILED);
    check_pages(start, pages, mark);
    check_pages(start + pages * PAGE, more, 0);
    MUST(madvise(start, pages * PAGE, MADV_DONTNEED) == 0);
    check_pages(start, pages, 0);
    MUST(munmap(start, (pages + more) * PAGE) == 0);
}

/* Each worker writes before it reads, so there is always a record, though it may be another's. */
static void use_pipe(void)
{
    for (int turns = below(50); turns > 0; turns--) {
        long record[64] = {[0] = below(1 << 20)};
        record[63] = ~record[0];
        ADD(piped_in, record[0]);
        MUST(write(shared_pipe[1], record, sizeof record) == sizeof record);
        MUST(read(shared_pipe[0], record, sizeof record) == sizeof record && record[63] == ~record[0]);
        ADD(piped_out, record[0]);
    }
}

static void wait_for_timer(void)
{
    long end = nanoseconds() + 1000 * below(1500), expirations;
    struct itimerspec once = {.it_value = {end / 1000000000, end % 1000000000}};
    int kind = below(3), word = 0;
    if (kind == 0) {
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &once.it_value, NULL) == EINTR)
            continue;
    } else if (kind == 1) {
        /* A wake-up that was meant for an earlier word at this address may come late. */
        while (RETRY(syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, 0, &once.it_value, NULL, -1)) == 0)
            continue;
        MUST(errno == ETIMEDOUT);
    } else {
        struct pollfd timer = {timerfd_create(CLOCK_MONOTONIC, 0), POLLIN, 0};
        MUST(timerfd_settime(timer.fd, TFD_TIMER_ABSTIME, &once, NULL) == 0 && RETRY(poll(&timer, 1, -1)) == 1);
        MUST(read(timer.fd, &expirations, 8) == 8 && expirations == 1 && close(timer.fd) == 0);
    }
    MUST(nanoseconds() >= end);
}

static void make_child(void)
{
    static __thread char own[3 * PAGE];
    int *shared = (int *)shared_words(), kind = below(4);
    char mark = below(100);
    memset(own, mark, sizeof own);
    pid_t child;
    if (kind == 0) {
        MUST(posix_spawn(&child, self, NULL, NULL, (char *[]){self, NULL}, environ) == 0);
    } else {
        MUST((child = fork()) >= 0);
        if (child == 0) {
            for (int threads = below(3); threads > 0; threads--)
                start_thread(count_for_ever, &shared[64]);
            rally(shared, 1, 6, 0);
            check_pages(own, 3, mark);
            while (kind == 1)
                map_memory();
            _exit(7);
        }
        memset(own, mark + 1, sizeof own);
        rally(shared, 0, 7, 0);
    }
    MUST(kind != 1 || kill(child, SIGKILL) == 0);
    MUST(status_of(child, 0) == (kind == 1 ? SIGKILL : 7 << 8));
    check_pages(own, 3, mark + (kind != 0));
    MUST(munmap(shared, PAGE) == 0);
}

static void *work(void *first_seed)
{
    static void (*const steps[])(void) = {
        compute, contend, rally_with_thread, send_signal, map_memory, use_pipe, wait_for_timer,
    };
    seed = (long)first_seed;
    for (int round = 0; round < rounds; round++) {
        pthread_barrier_wait(&barrier);
        for (int step = 0; step < STEPS_IN_A_ROUND; step++)
            below(40) ? steps[below(sizeof steps / sizeof *steps)]() : make_child();
    }
    /* No worker may end while a signal is on its way to it. */
    pthread_barrier_wait(&barrier);
    while (ADD(signals_taken, 0) < signals_sent)
        usleep(1000);
    return NULL;
}

int main(int count, char **words)
{
    if (count != 3)
        return 7;
    self = words[0];
    rounds = atoi(words[2]);
    struct sigaction action = {.sa_sigaction = take_value, .sa_flags = SA_SIGINFO | SA_RESTART};
    MUST(pipe(shared_pipe) == 0 && sigaction(SIGRTMIN, &action, NULL) == 0);
    pthread_barrier_init(&barrier, NULL, WORKERS);
    long first_seed = atol(words[1]) * WORKERS;
    workers[0] = pthread_self();
    for (int i = 1; i < WORKERS; i++)
        workers[i] = start_thread(work, (void *)(first_seed + i));
    work((void *)first_seed);
    for (int i = 1; i < WORKERS; i++)
        join_thread(workers[i]);
    MUST(added == guarded && signals_sent == signals_taken && piped_in == piped_out);
    printf("%ld %ld %ld\n", guarded, signals_taken, piped_out);
}
