/* A process in borrowed memory stops sharing descriptors and folders with its child when it executes a program. */
#include "../check.h"
#include <assert.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/wait.h>

enum { EXECUTED = 20, CHANGED = 22, PLANTED = 30 };
static _Alignas(16) char stacks[2][1 << 16];

static void make_pipe_at(int first)
{
    int ends[2];
    assert(pipe(ends) == 0 && dup2(ends[0], first) == first && dup2(ends[1], first + 1) == first + 1);
}

static int plant(void *unused)
{
    char byte;
    assert(read(EXECUTED, &byte, 1) == 1 && dup2(1, PLANTED) == PLANTED && chdir("/dev") == 0);
    return write(CHANGED + 1, "", 1) != 1 || unused;
}

static int share_and_execute(void *program)
{
    assert(clone(plant, stacks[1] + sizeof *stacks, CLONE_VM | CLONE_FILES | CLONE_FS, NULL) > 0);
    return execl(program, program, "again", NULL);
}

static int look_for_plant(void)
{
    char byte;
    assert(write(EXECUTED + 1, "", 1) == 1 && read(CHANGED, &byte, 1) == 1);
    return fcntl(PLANTED, F_GETFD) != -1 || access("null", F_OK) == 0;
}

int main(int count, char **words)
{
    if (count > 1)
        return look_for_plant();
    int status;
    make_pipe_at(EXECUTED);
    make_pipe_at(CHANGED);
    pid_t child = clone(share_and_execute, stacks[0] + sizeof *stacks, CLONE_VM | SIGCHLD, words[0]);
    assert(child > 0 && waitpid(child, &status, 0) == child);
    return status != 0;
}
