/* A guest's only files: an empty standard input, the console, and /dev/urandom, which seeds OCaml's Random. */
#include <fcntl.h>
#include <solo5_nabla.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "shim.h"

enum { RANDOM_FILENO = 3 };

int open(const char *path, int flags, ...)
{
    return strcmp(path, "/dev/urandom") == 0 && (flags & O_ACCMODE) == O_RDONLY ? RANDOM_FILENO : fail_with(ENOSYS);
}

ssize_t read(int fd, void *buffer, size_t size)
{
    if (fd == RANDOM_FILENO)
        return solo5_entropy(buffer, size) == SOLO5_R_OK ? (ssize_t)size : fail_with(EIO);
    return fd == STDIN_FILENO ? 0 : fail_with(EBADF);
}

ssize_t write(int fd, const void *buffer, size_t size)
{
    if (fd != STDOUT_FILENO && fd != STDERR_FILENO)
        return fail_with(EBADF);
    solo5_console_write(buffer, size);
    return size;
}

int close(int fd)
{
    return fd >= 0 && fd <= RANDOM_FILENO ? 0 : fail_with(EBADF);
}

off_t lseek(int fd, off_t offset, int whence)
{
    (void)fd, (void)offset, (void)whence;
    return fail_with(ESPIPE);
}

int isatty(int fd)
{
    (void)fd;
    errno = ENOTTY;
    return 0;
}

ALSO_NAMED(open, open64);
ALSO_NAMED(lseek, lseek64);
ALSO_NAMED(lseek, __lseek);
