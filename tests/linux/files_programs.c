/* A program that runs can't be written, and a file that is being written can't be run. */
#include "files.h"

#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

static int fill(int fd, const char *path)
{
    int source = open(path, O_RDONLY);
    while (sendfile(fd, source, NULL, 1 << 20) > 0)
        ;
    close(source);
    return fd;
}

static int input;

/* Returns 0 once the program runs, or else -1 with the error of its execve. */
static int start(const char *path)
{
    int in[2], out[2], error = 0;
    if (pipe2(in, O_CLOEXEC) | pipe2(out, O_CLOEXEC))
        abort();
    if (fork() == 0) {
        dup2(in[0], 0);
        dup2(out[1], 1);
        execl(path, path, "wait", NULL);
        _exit(write(1, &errno, sizeof errno));
    }
    input = in[1];
    if (close(in[0]) | close(out[1]) || read(out[0], &error, sizeof error) != sizeof error)
        abort();
    if (error)
        wait(NULL);
    errno = error;
    return error ? -1 : 0;
}

static void stop(void)
{
    close(input);
    wait(NULL);
}

static int can_open(const char *path, int flags)
{
    int fd = open(path, flags);
    return fd < 0 ? -1 : close(fd);
}

int main(int count, char **words)
{
    (void)words;
    if (count > 1)
        return write(1, &(int){0}, sizeof(int)) + read(0, &count, 1);

    int fd = fill(open("program", O_RDWR | O_CREAT, 0755), "/proc/self/exe");
    SHOW(start("./program"));
    void *mapping = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    SHOW(start("./program"));
    munmap(mapping, 1);

    SHOW(link("program", "alias"));
    SHOW(start("./program"));
    SHOW(can_open("program", O_WRONLY));
    SHOW(can_open("alias", O_RDWR | O_APPEND));
    SHOW(can_open("program", O_RDONLY | O_TRUNC));
    SHOW(truncate("program", 0));
    SHOW(can_open("program", O_RDONLY) | can_open("program", O_PATH | O_WRONLY) | access("program", W_OK));
    SHOW(chmod("program", 0700) | unlink("alias"));
    stop();
    SHOW(can_open("program", O_WRONLY));
    SHOW(can_open("/proc/self/exe", O_WRONLY));

    fd = file_with("script", "#!./program\n");
    SHOW(fchmod(fd, 0755) | start("./script"));
    SHOW(close(fd) | start("./script"));
    SHOW(can_open("script", O_WRONLY));
    SHOW(can_open("program", O_WRONLY));
    stop();
    fd = open("program", O_WRONLY);
    SHOW(start("./script"));

    SHOW(start(proc_path(fill(memfd_create("program", 0), "program"))));
    stop();
}
