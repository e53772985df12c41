/* Priorities for I/O, NUMA policies, and calls that compare, borrow from or ask about other things. */
#include "children.h"
#include <linux/futex.h>
#include <linux/kcmp.h>
#include <linux/mempolicy.h>
#include <linux/nsfs.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/timex.h>
#include <time.h>

static void io_priorities(void)
{
    SHOW(syscall(SYS_ioprio_set, 1, 0, 2 << 13 | 6));
    SHOW(syscall(SYS_ioprio_get, 1, 0));
    SHOW(status_of(CHILD(_exit(syscall(SYS_ioprio_get, 1, 0) & 7)), 0));
    SHOW(syscall(SYS_ioprio_set, 1, 0, 5 << 13));
    SHOW(syscall(SYS_ioprio_set, 1, 0, 3));
    SHOW(syscall(SYS_ioprio_get, 9, 0));
    SHOW(syscall(SYS_ioprio_get, 1, 1 << 30));
}

static void show_policy(void *address, int flags)
{
    int mode = -1;
    unsigned long mask[16] = {9};
    SHOW(syscall(SYS_get_mempolicy, &mode, mask, 1024, address, flags));
    printf("mode %x, node 0: %lu\n", mode, mask[0] & 1);
    fflush(stdout);
}

static void numa(void)
{
    unsigned long first = 1, absent = 1UL << 60;
    char *pages = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    show_policy(0, 0);
    show_policy(0, MPOL_F_MEMS_ALLOWED);
    SHOW(syscall(SYS_set_mempolicy, MPOL_INTERLEAVE | MPOL_F_STATIC_NODES, &first, 64));
    status_of(CHILD(show_policy(0, 0)), 0);
    SHOW(syscall(SYS_set_mempolicy, MPOL_BIND, &absent, 64));
    SHOW(syscall(SYS_set_mempolicy, MPOL_BIND, 0, 0));
    SHOW(syscall(SYS_set_mempolicy, MPOL_DEFAULT, &first, 64));
    SHOW(syscall(SYS_set_mempolicy, 99, 0, 0));
    SHOW(syscall(SYS_mbind, pages, 4096, MPOL_BIND, &first, 64, MPOL_MF_MOVE));
    show_policy(pages, MPOL_F_ADDR);
    show_policy(pages + 4096, MPOL_F_ADDR);
    SHOW(syscall(SYS_mbind, pages + 1, 4096, MPOL_BIND, &first, 64, 0));
    munmap(pages + 4096, 4096);
    SHOW(syscall(SYS_mbind, pages, 8192, MPOL_BIND, &first, 64, 0));
    int statuses[2];
    *pages = 1;
    SHOW(syscall(SYS_move_pages, 0, 2, (char *[]){pages, pages + 4096}, 0, statuses, 0));
    printf("%d %d\n", statuses[0], statuses[1]);
    SHOW(syscall(SYS_migrate_pages, 0, 64, &first, &first));
}

static void others_files(void)
{
    int file = memfd_create("file", 0);
    pid_t child = CHILD(pause());
    int pidfd = syscall(SYS_pidfd_open, child, 0), copy = syscall(SYS_pidfd_getfd, pidfd, file, 0);
    SHOW(fcntl(copy, F_GETFD));
    SHOW(syscall(SYS_pidfd_getfd, pidfd, 999, 0));
    SHOW(syscall(SYS_pidfd_getfd, file, 0, 0));
    SHOW(syscall(SYS_kcmp, getpid(), child, KCMP_FILE, copy, file));
    SHOW(syscall(SYS_kcmp, getpid(), child, KCMP_FILE, pidfd, file) + syscall(SYS_kcmp, child, getpid(), KCMP_FILE, file, pidfd));
    SHOW(syscall(SYS_kcmp, getpid(), child, KCMP_VM, 0, 0) > 0);
    SHOW(syscall(SYS_kcmp, getpid(), child, KCMP_FILE, 999, file));
    SHOW(syscall(SYS_kcmp, getpid(), child, 99, 0, 0));
    char path[32];
    sprintf(path, "/proc/%d", child);
    SHOW(syscall(SYS_pidfd_send_signal, pidfd, SIGKILL, &(siginfo_t){.si_signo = SIGTERM, .si_code = SI_QUEUE}, 0));
    SHOW(syscall(SYS_pidfd_send_signal, open(path, O_DIRECTORY), SIGKILL, 0, 0));
    SHOW(status_of(child, 0));
    int names = open("/proc/self/ns/uts", O_RDONLY);
    SHOW(ioctl(names, NS_GET_PARENT));
    SHOW(ioctl(ioctl(names, NS_GET_USERNS), NS_GET_PARENT));
    SHOW(syscall(SYS_pidfd_getfd, pidfd, file, 0));

    pwrite(file, "b", 1, 4096);
    char *pages = mmap(0, 8192, PROT_READ, MAP_SHARED, file, 0);
    SHOW(remap_file_pages(pages, 4096, 0, 1, 0));
    SHOW(pages[0]);
    SHOW(remap_file_pages(pages, 4096, PROT_READ, 1, 0));
    SHOW(remap_file_pages(mmap(0, 4096, PROT_READ, MAP_PRIVATE, file, 0), 4096, 0, 1, 0));
}

static void several_futexes(void)
{
    volatile int *words = shared_words();
    struct futex_waitv list[] = {{0, (long)words, FUTEX_32, 0}, {0, (long)(words + 1), FUTEX_32, 0}};
    SHOW(syscall(SYS_futex_waitv, list, 2, 0, &(struct timespec){0, 1}, CLOCK_MONOTONIC));
    pid_t child = CHILD(while (syscall(SYS_futex, words + 1, FUTEX_WAKE, 1) == 0) usleep(200));
    SHOW(syscall(SYS_futex_waitv, list, 2, 0, 0, 0));
    status_of(child, 0);
    SHOW(syscall(SYS_futex, words, FUTEX_WAKE, 1));
    list[1].val = 1;
    SHOW(syscall(SYS_futex_waitv, list, 2, 0, 0, 0));
    list[0].flags = 0;
    SHOW(syscall(SYS_futex_waitv, list, 2, 0, 0, 0));
}

static void clock_discipline(void)
{
    struct timex state = {0};
    SHOW(adjtimex(&state) >= 0 && labs(state.time.tv_sec - time(0)) < 100 && labs(state.tick - 10000) <= 1000);
    SHOW(clock_adjtime(CLOCK_MONOTONIC, &state));
    SHOW(syscall(SYS_adjtimex, 8));
}

/* In a session of its own, whose terminal is a new one. */
static void hang_up(void)
{
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    unlockpt(master);
    SHOW(status_of(CHILD(setsid(); int terminal = open(ptsname(master), O_RDWR); block_signal(SIGHUP);
                         if (SHOW(vhangup()) == 0) SHOW(take_signal(SIGHUP).si_signo);
                         SHOW(write(terminal, "a", 1))), 0));
}

int main(void)
{
    io_priorities();
    numa();
    others_files();
    several_futexes();
    clock_discipline();
    hang_up();
}
