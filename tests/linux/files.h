/* What the tests of files share. */
#pragma once

#include "check.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* They leave their files behind, so one that is tried by hand mustn't run in the checkout. */
__attribute__((constructor)) static void refuse_a_checkout(void)
{
    int error = errno;
    if (access(".git", F_OK) == 0) {
        fputs("run this program in an empty folder\n", stderr);
        exit(1);
    }
    errno = error;
}

/* An address that is never mapped, hidden from the compiler's checks. */
static void *volatile const nowhere __attribute__((unused)) = (void *)8;

/* Returns a descriptor for reading and writing, at the start of the file. */
static inline int file_with(const char *path, const char *text)
{
    int fd = open(path, O_RDWR | O_CREAT | O_TRUNC, 0644);
    if (fd < 0 || pwrite(fd, text, strlen(text), 0) != (ssize_t)strlen(text))
        abort();
    return fd;
}

static inline void show_bytes(const char *label, const char *bytes, long length)
{
    printf("%s: %ld \"", label, length);
    for (long i = 0; i < length; i++)
        printf(bytes[i] >= ' ' ? "%c" : "\\%d", bytes[i]);
    puts("\"");
}

static inline void show_content(int fd)
{
    char bytes[200];
    show_bytes("content", bytes, pread(fd, bytes, sizeof bytes, 0));
}

static inline void show_read(int fd, size_t length)
{
    char bytes[200];
    show_bytes("read", bytes, read(fd, bytes, length));
}

/* All zeroes if there is no such file. */
static inline struct stat status_of(const char *path)
{
    struct stat status = {0};
    lstat(path, &status);
    return status;
}

static inline struct stat status_of_open(int fd)
{
    struct stat status = {0};
    fstat(fd, &status);
    return status;
}

/* Leaves out what differs between kinds of file system: a directory's size and links. */
static inline void show_status(const char *path)
{
    struct stat status = status_of(path);
    printf("%s: mode %o", path, status.st_mode);
    if (!S_ISDIR(status.st_mode))
        printf(", %lu links, %ld bytes", (unsigned long)status.st_nlink, (long)status.st_size);
    puts("");
}

static inline void show_listing(const char *path)
{
    struct dirent **entries;
    int count = scandir(path, &entries, NULL, alphasort);
    printf("%s holds", path);
    for (int i = 0; i < count; i++)
        printf(" %s:%d", entries[i]->d_name, entries[i]->d_type);
    puts("");
}

/* Returns the text of a link, until the next call. */
static inline const char *link_text(const char *path)
{
    static char text[4096];
    ssize_t length = readlink(path, text, sizeof text - 1);
    text[length < 0 ? 0 : length] = 0;
    return text;
}

/* Returns the descriptor's path in /proc, until the next call. */
static inline const char *proc_path(int fd)
{
    static char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}
