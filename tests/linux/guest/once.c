// Makes, over and over, the calls that would fail or show if they took effect twice. It ends once "stop" exists.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MUST(call) ((call) ? (void)0 : (perror(#call), exit(1)))

static int is_folder(const char *name)
{
    struct stat status;
    MUST(lstat(name, &status) == 0);
    return S_ISDIR(status.st_mode);
}

int main(void)
{
    int log = open("log", O_WRONLY | O_CREAT | O_APPEND, 0644);
    MUST(log >= 0 && puts("ready") >= 0 && fflush(stdout) == 0);
    for (int turn = 0; access("stop", F_OK) != 0; turn++) {
        if (access("pause", F_OK) == 0) {
            MUST(puts("paused") >= 0 && fflush(stdout) == 0);
            while (access("stop", F_OK) != 0)
                usleep(10000);
            break;
        }
        int file = open("a", O_WRONLY | O_CREAT | O_EXCL, 0444);
        MUST(file >= 0 && write(file, "x", 1) == 1 && close(file) == 0);
        MUST(mkdir("b", 0755) == 0);
        MUST(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", RENAME_EXCHANGE) == 0);
        MUST(is_folder("a") && !is_folder("b"));
        MUST(link("b", "c") == 0);
        MUST(rename("c", "d") == 0);
        MUST(symlink("d", "e") == 0);
        MUST(rmdir("a") == 0 && unlink("b") == 0 && unlink("d") == 0 && unlink("e") == 0);
        MUST(dprintf(log, "%d\n", turn) > 0);
        MUST(turn % 64 != 0 || fdatasync(log) == 0);
    }
    return 0;
}
