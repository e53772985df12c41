/* exec_names CHILD   counts the children that /proc still shows with this program's names after their exec. */
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int has_old_names(pid_t child)
{
    char path[64], exe[256] = "", comm[32] = "";
    snprintf(path, sizeof path, "/proc/%d/exe", child);
    int is_bad = readlink(path, exe, sizeof exe - 1) < 0;
    snprintf(path, sizeof path, "/proc/%d/comm", child);
    int file = open(path, O_RDONLY);
    is_bad |= read(file, comm, sizeof comm - 1) < 0;
    close(file);
    return is_bad || strstr(exe, "exec_names") || strstr(comm, "exec_names");
}

int main(int count, char **words)
{
    int old[2] = {0}, pipes[2];
    for (int round = 0; count == 2 && round < 20; round++) {
        char byte;
        pid_t child;
        if (pipe(pipes) || fcntl(pipes[1], F_SETFD, FD_CLOEXEC))
            return 1;
        if (round % 2 ? posix_spawn(&child, words[1], 0, 0, words + 1, words + 2) : (child = fork()) == 0)
            return execv(words[1], words + 1);
        close(pipes[1]);
        if (round % 2 == 0 && read(pipes[0], &byte, 1) != 0)
            return 1;
        old[round % 2] += has_old_names(child);
        close(pipes[0]);
        kill(child, SIGKILL);
        waitpid(child, 0, 0);
    }
    printf("%d after fork, %d after posix_spawn\n", old[0], old[1]);
    return 0;
}
