/* A child in its parent's memory can't share its descriptors or folders, since its execve wouldn't end the sharing. */
#include "../check.h"
#include <assert.h>
#include <sched.h>
#include <sys/wait.h>

static _Alignas(16) char stacks[2][1 << 16];

static int leave(void *unused)
{
    return unused != NULL;
}

static int share(void *unused)
{
    const int flags[] = {CLONE_FILES, CLONE_FS};
    for (int index = 0; index < 2; index++)
        if (clone(leave, stacks[1] + sizeof *stacks, CLONE_VM | CLONE_VFORK | flags[index], unused) != -1)
            return 1;
    return clone(leave, stacks[1] + sizeof *stacks, CLONE_VM | CLONE_VFORK, unused) == -1;
}

int main(void)
{
    int status;
    pid_t child = clone(share, stacks[0] + sizeof *stacks, CLONE_VM | SIGCHLD, NULL);
    assert(child > 0 && waitpid(child, &status, 0) == child);
    return status != 0;
}
