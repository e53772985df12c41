/* System V's shared memory. Each segment is removed again: natively, they are the host's. */
#include "ipc.h"

#include <sys/shm.h>

static void show_segment(int id)
{
    struct shmid_ds status;
    if (SHOW(shmctl(id, IPC_STAT, &status)) == 0)
        printf("%zu bytes, mode %o, attached %lu times, ours: %d\n", status.shm_segsz, status.shm_perm.mode,
            status.shm_nattch, status.shm_cpid == getpid() && status.shm_perm.uid == geteuid());
}

int main(void)
{
    const key_t key = 0x53350000 ^ getpid();
    SHOW(shmget(key, 100, 0600));
    SHOW(shmget(key, 0, IPC_CREAT | 0600));
    SHOW(shmget(key, 100, IPC_CREAT | SHM_HUGETLB | 1 << MAP_HUGE_SHIFT | 0600));
    int id = shmget(key, 1000000, IPC_CREAT | IPC_EXCL | 0600);
    SHOW(shmget(key, 100, 0) == id);
    SHOW(shmget(key, 1000001, 0));
    SHOW(shmget(key, 100, IPC_CREAT | IPC_EXCL));
    show_segment(id);

    char *first = shmat(id, NULL, 0), *second = shmat(id, NULL, SHM_RDONLY);
    first[999999] = 7;
    SHOW(second[999999]);
    SHOW(mprotect(second, 4096, PROT_WRITE));
    SHOW(shmat(id, first, 0));
    SHOW(shmat(id, first + 1, SHM_REMAP));
    if (fork() == 0) {
        first[0] = 9;
        show_segment(id);
        _exit(0);
    }
    wait(NULL);
    SHOW(second[0]);
    SHOW(shmctl(id, IPC_SET, &(struct shmid_ds){.shm_perm = {.uid = geteuid(), .gid = getegid(), .mode = 0640}}));
    show_row("/proc/sysvipc/shm", id, 22, 27);
    struct shm_info summary;
    int highest = shmctl(0, SHM_INFO, (void *)&summary), found = 0;
    SHOW(summary.used_ids >= 1 && summary.shm_tot >= 245 && summary.shm_rss >= 2);
    for (int index = 0; index <= highest; index++)
        found += shmctl(index, SHM_STAT, &(struct shmid_ds){0}) == id;
    SHOW(found);
    SHOW(shmctl(id, SHM_LOCK, NULL));
    show_segment(id);
    SHOW(shmctl(id, SHM_UNLOCK, NULL));

    SHOW(shmctl(id, IPC_RMID, NULL));
    SHOW(shmget(key, 100, 0));
    show_segment(id);
    SHOW(shmdt(first + 4096));
    SHOW(shmdt(first));
    SHOW(msync(first + 999424, 4096, MS_ASYNC));
    SHOW(shmat(id, first, 0) == first && shmdt(first) == 0);
    SHOW(shmdt(second));
    show_segment(id);
    return 0;
}
