/* What the kernel does to a futex's word is atomic, also against processes that run at the same time. */
#include "children.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>

enum { CHILDREN = 3, ROUNDS = 20000 };

static struct {
    pthread_mutex_t lock;
    volatile int ready, count;
    int word;
} *shared;

static void race(int number)
{
    __atomic_add_fetch(&shared->ready, 1, __ATOMIC_SEQ_CST);
    wait_for_word(&shared->ready, CHILDREN);
    for (int round = 0; round < ROUNDS; round++) {
        if (pthread_mutex_lock(&shared->lock) != 0)
            _exit(1);
        shared->count++;
        if (pthread_mutex_unlock(&shared->lock) != 0)
            _exit(2);
        if (number == 0)
            syscall(SYS_futex, &shared->word, FUTEX_WAKE_OP, 1, 1, &shared->word, FUTEX_OP(FUTEX_OP_ADD, 1, 0, 0));
        else
            __atomic_add_fetch(&shared->word, 1, __ATOMIC_SEQ_CST);
    }
}

/* A lock that isn't robust goes to its waiter too, when its owner ends. */
static void orphan(void)
{
    volatile int *word = shared_words();
    pid_t owner = CHILD({
        syscall(SYS_futex, word, FUTEX_LOCK_PI, 0, NULL);
        wait_for_word(word, getpid() | FUTEX_WAITERS);
    });
    wait_for_word(word, owner);
    SHOW(syscall(SYS_futex, word, FUTEX_LOCK_PI, 0, NULL));
    SHOW((*word & FUTEX_TID_MASK) == getpid());
    SHOW((*word & FUTEX_OWNER_DIED) != 0);
    SHOW(status_of(owner, 0));
}

int main(void)
{
    pthread_mutexattr_t kind;
    shared = (void *)shared_words();
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&shared->lock, &kind);
    for (int number = 0; number < CHILDREN; number++)
        CHILD(race(number));
    for (int number = 0; number < CHILDREN; number++)
        SHOW(status_of(-1, 0));
    SHOW(shared->count);
    SHOW(shared->word);

    pid_t holder = CHILD(pthread_mutex_lock(&shared->lock); shared->ready = 0; usleep(10000));
    wait_for_word(&shared->ready, 0);
    SHOW(pthread_mutex_lock(&shared->lock));
    SHOW(status_of(holder, 0));
    SHOW(syscall(SYS_futex, &shared->word, FUTEX_WAKE | FUTEX_CLOCK_REALTIME, 1));
    static const int constant = 0;
    SHOW(syscall(SYS_futex, &constant, FUTEX_TRYLOCK_PI_PRIVATE));
    orphan();
    return 0;
}
