/* System V's semaphores. */
#include "ipc.h"

#include <pthread.h>
#include <sys/sem.h>

#define OPERATE(...) semop(id, (struct sembuf[]){__VA_ARGS__}, sizeof((struct sembuf[]){__VA_ARGS__}) / sizeof(struct sembuf))

static int id;

static void show_values(void)
{
    unsigned short values[3];
    semctl(id, 0, GETALL, values);
    printf("%d %d %d\n", values[0], values[1], values[2]);
    fflush(stdout);
}

static void wait_for_waiters(int number, int command, int count)
{
    while (semctl(id, number, command) != count)
        usleep(200);
}

static void *raise_with_undo(void *unused)
{
    OPERATE({0, 1, SEM_UNDO});
    return unused;
}

static void operations(void)
{
    SHOW(semctl(id, 0, SETALL, (unsigned short[]){1, 0, 32767}));
    SHOW(semctl(id, 0, SETALL, (unsigned short[]){5, 0, 32768}));
    SHOW(semctl(id, 0, SETVAL, -1));
    SHOW(semctl(id, 3, SETVAL, 1));
    SHOW(semctl(id, -1, GETVAL));
    SHOW(semctl(id, 0, 99));
    SHOW(OPERATE({0, -1, SEM_UNDO}, {1, -1, IPC_NOWAIT}));
    SHOW(OPERATE({0, -1, 0}, {2, 1, 0}));
    SHOW(OPERATE({0, 0, IPC_NOWAIT}));
    SHOW(OPERATE({3, 1, 0}));
    SHOW(semop(id, NULL, 0));
    SHOW(semop(id, NULL, 1));
    SHOW(semop(id, NULL, 501));
    show_values();
    SHOW(OPERATE({1, 2, 0}, {1, -1, 0}, {0, -1, 0}, {0, 0, 0}));
    SHOW(semctl(id, 1, GETPID) == getpid());
    show_values();
    SHOW(semtimedop(id, &(struct sembuf){0, -1, 0}, 1, &(struct timespec){0, 1000000}));
    SHOW(semtimedop(id, &(struct sembuf){0, -1, 0}, 1, &(struct timespec){0, -1}));
    keep_interrupting(1);
    SHOW(OPERATE({0, -1, 0}));
    keep_interrupting(0);
    SHOW(semctl(id, 0, GETNCNT));
}

static void waiting(void)
{
    semctl(id, 0, SETALL, (unsigned short[]){0, 1, 0});
    pid_t first = CHILD(OPERATE({0, -1, 0}));
    wait_for_waiters(0, GETNCNT, 1);
    pid_t second = CHILD(OPERATE({0, -1, 0}, {2, 5, 0}));
    wait_for_waiters(0, GETNCNT, 2);
    pid_t watcher = CHILD(OPERATE({1, 0, 0}));
    wait_for_waiters(1, GETZCNT, 1);

    /* The oldest has been served by the time that the call returns, and a passing zero is seen. */
    SHOW(OPERATE({0, 1, 0}));
    SHOW(semctl(id, 0, GETPID) == first);
    show_values();
    SHOW(OPERATE({1, -1, 0}) + OPERATE({1, 1, 0}));
    SHOW(semctl(id, 0, SETVAL, 1));
    show_values();
    SHOW(status_of(first, 0) + status_of(second, 0) + status_of(watcher, 0));
}

static void undoing(void)
{
    semctl(id, 0, SETALL, (unsigned short[]){1, 0, 0});
    pid_t holder = CHILD(OPERATE({0, -1, SEM_UNDO}, {1, 3, SEM_UNDO}, {2, 4, SEM_UNDO}); pause());
    OPERATE({1, -2, 0});
    SHOW(semctl(id, 2, SETVAL, 9));
    pid_t heir = CHILD(OPERATE({0, -1, 0}));
    wait_for_waiters(0, GETNCNT, 1);
    kill(holder, SIGKILL);
    SHOW(status_of(holder, 0) + status_of(heir, 0));
    show_values();

    /* Threads have one list between them, and a child has its own. */
    status_of(CHILD({
        pthread_t thread;
        pthread_create(&thread, NULL, raise_with_undo, NULL);
        pthread_join(thread, NULL);
        status_of(CHILD(), 0);
        show_values();
        SHOW(OPERATE({1, 32767, SEM_UNDO}, {1, -32767, 0}, {1, 2, SEM_UNDO}));
    }), 0);
    show_values();
}

static void describing(void)
{
    struct semid_ds status;
    struct seminfo summary;
    SHOW(semctl(id, 0, IPC_STAT, &status));
    SHOW(status.sem_nsems);
    SHOW(status.sem_otime != 0 && status.sem_ctime != 0 && status.sem_perm.cuid == geteuid());
    status.sem_perm.mode = 0604;
    SHOW(semctl(id, 0, IPC_SET, &status));
    show_row("/proc/sysvipc/sem", id, 22, 16);
    semctl(0, 0, IPC_INFO, &summary);
    SHOW(summary.semvmx + summary.semaem + summary.semusz);
    int highest = semctl(0, 0, SEM_INFO, &summary), found = 0;
    SHOW(summary.semusz >= 1 && summary.semaem >= 3);
    for (int index = 0; index <= highest; index++)
        found += (semctl(index, 0, SEM_STAT, &status) == id) + (semctl(index, 0, SEM_STAT_ANY, &status) == id);
    SHOW(found);
    status_of(CHILD({
        become_stranger();
        SHOW(OPERATE({0, 0, 0}));
        SHOW(OPERATE({0, 1, 0}));
        SHOW(semctl(id, 0, SETVAL, 1));
        SHOW(semctl(id, 0, IPC_RMID));
    }), 0);
}

int main(void)
{
    const key_t key = 0x53360000 ^ getpid();
    SHOW(semget(key, 1, 0600));
    SHOW(semget(key, 0, IPC_CREAT | 0600));
    SHOW(semget(key, -1, IPC_CREAT | 0600));
    id = semget(key, 3, IPC_CREAT | IPC_EXCL | 0600);
    SHOW(semget(key, 0, 0) == id);
    SHOW(semget(key, 4, 0));
    SHOW(semget(key, 3, IPC_CREAT | IPC_EXCL));
    operations();
    waiting();
    undoing();
    describing();

    pid_t waiter = CHILD(SHOW(OPERATE({0, -1, 0})));
    wait_for_waiters(0, GETNCNT, 1);
    SHOW(semctl(id, 0, IPC_RMID) + status_of(waiter, 0));
    SHOW(OPERATE({0, 1, 0}));
    SHOW(semget(key, 1, 0));
    return 0;
}
