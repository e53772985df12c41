/* Personalities, timer slack, barriers, and the arguments that prctl wants to be zero. */
#include "children.h"
#include <linux/capability.h>
#include <linux/membarrier.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

/* Where a new program finds its stack. */
static long stack_of_new_program(void)
{
    int ends[2];
    long address = 0;
    pipe(ends);
    status_of(CHILD(dup2(ends[1], 1), execl("/proc/self/exe", "child", "again", NULL)), 0);
    read(ends[0], &address, sizeof address);
    return address;
}

static long barrier(int command)
{
    return syscall(SYS_membarrier, command, 0, 0);
}

int main(int count, char **words)
{
    if (count > 1)
        return write(1, &words, sizeof words) < 0;
    struct utsname names;
    SHOW(personality(PER_LINUX32 | UNAME26 | STICKY_TIMEOUTS | ADDR_NO_RANDOMIZE));
    SHOW(personality(0xffffffff));
    uname(&names);
    printf("%s %.4s\n", names.machine, names.release);
    struct timeval limit = {0, 1000};
    SHOW(syscall(SYS_select, 0, 0, 0, 0, &limit) + limit.tv_usec);
    SHOW(stack_of_new_program() == stack_of_new_program());
    personality(PER_LINUX);
    SHOW(syscall(SYS_select, 0, 0, 0, 0, &limit) + limit.tv_usec);

    SHOW(prctl(PR_SET_TIMERSLACK, 70000));
    SHOW(status_of(CHILD(prctl(PR_SET_TIMERSLACK, 1), prctl(PR_SET_TIMERSLACK, 0), SHOW(prctl(PR_GET_TIMERSLACK))), 0));
    SHOW(prctl(PR_GET_NO_NEW_PRIVS, 1, 0, 0, 0));
    SHOW(prctl(PR_SET_THP_DISABLE, 0, 1, 0, 0));
    SHOW(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 1, 0, 0));
    SHOW(prctl(PR_SET_TIMING, PR_TIMING_TIMESTAMP));
    SHOW(prctl(PR_GET_TSC, &count) + count);
    struct __user_cap_data_struct sets[2];
    SHOW(syscall(SYS_capget, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, -1}, sets));
    SHOW(syscall(SYS_sched_getparam, 0, NULL));

    volatile int *word = shared_words();
    pid_t spinner = CHILD(while (*word == 0) {});
    SHOW(barrier(MEMBARRIER_CMD_GLOBAL_EXPEDITED));
    *word = 1;
    /* What has ended can be asked about until it has been waited for. */
    waitid(P_PID, spinner, &(siginfo_t){0}, WEXITED | WNOWAIT);
    SHOW(syscall(SYS_sched_getscheduler, spinner));
    SHOW(status_of(spinner, 0));
    SHOW(barrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE));
    SHOW(barrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE));
    SHOW(barrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE));
    SHOW(barrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED));
    SHOW(barrier(3));
}
