/* Which of a file's times each call moves, on a mount with relatime. */
#include "files.h"

#include <pty.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/statvfs.h>
#include <time.h>

static struct statx times_of(const char *path)
{
    struct statx status = {0};
    statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS | STATX_BTIME, &status);
    return status;
}

static int differ(struct statx_timestamp a, struct statx_timestamp b)
{
    return a.tv_sec != b.tv_sec || a.tv_nsec != b.tv_nsec;
}

static void show_moved(const char *action, const char *path, struct statx old)
{
    struct statx new = times_of(path);
    printf("%s moves of %s:%s%s%s%s\n", action, path, differ(old.stx_atime, new.stx_atime) ? " atime" : "",
           differ(old.stx_mtime, new.stx_mtime) ? " mtime" : "", differ(old.stx_ctime, new.stx_ctime) ? " ctime" : "",
           differ(old.stx_btime, new.stx_btime) ? " btime" : "");
}

/* The file is at `before` first, and at `after` then. The pause outlasts a tick of Linux's clock for files. */
#define MOVED(before, after, ...) \
    do { \
        struct statx old = times_of(before); \
        usleep(11000); \
        if ((long)(__VA_ARGS__) == -1) \
            perror(#__VA_ARGS__), exit(1); \
        show_moved(#__VA_ARGS__, after, old); \
    } while (0)
#define MOVES(path, ...) MOVED(path, path, __VA_ARGS__)

static void set_times(const char *path, time_t accessed, time_t modified)
{
    utimensat(AT_FDCWD, path, (struct timespec[]){{accessed, 0}, {modified, 0}}, AT_SYMLINK_NOFOLLOW);
}

static char bytes[4096];

static void reading(void)
{
    int fd = file_with("read", "text"), quiet = open("read", O_RDONLY | O_NOATIME), out = file_with("out", ""), ends[2];
    MOVES("read", pread(quiet, bytes, 1, 0));
    MOVES("read", sendfile(out, quiet, &(off_t){0}, 1));
    MOVES("read", pread(fd, bytes, 1, 0));
    MOVES("read", pread(fd, bytes, 1, 0));
    MOVES("read", pwrite(fd, "x", 1, 0));
    MOVES("read", close(open("read", O_RDONLY)));
    MOVES("read", pread(fd, bytes, 1, 100));
    MOVES("read", fchmod(fd, 0600));
    MOVES("read", sendfile(out, fd, &(off_t){0}, 1));
    MOVES("read", link("read", "also"));
    MOVES("read", copy_file_range(fd, &(off_t){0}, out, &(off_t){0}, 1, 0));
    set_times("read", 1000, 500);
    MOVES("read", pipe(ends) | splice(fd, &(off_t){0}, ends[1], NULL, 1, 0));
    set_times("read", 1000, 500);
    MOVES("read", mmap(NULL, 1, PROT_READ, MAP_PRIVATE, fd, 0));
    set_times("read", time(NULL) + 1000, 500);
    MOVES("read", pread(fd, bytes, 1, 0));
    set_times("read", 1000, 500);
    MOVES("read", fcntl(fd, F_SETFL, O_NOATIME) | pread(fd, bytes, 1, 0));
    MOVES("read", fcntl(quiet, F_SETFL, 0) | pread(quiet, bytes, 1, 0));
}

static void changing(void)
{
    int fd = file_with("file", "text");
    MOVES("file", write(fd, "", 0));
    MOVES("file", ftruncate(fd, 4));
    MOVES("file", truncate("file", 2));
    MOVES("file", close(open("file", O_WRONLY | O_TRUNC)));
    MOVES("file", close(open("file", O_WRONLY | O_TRUNC)));
    MOVES("file", fallocate(fd, 0, 0, 9000));
    MOVES("file", fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, 20000));
    MOVES("file", fallocate(fd, FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE, 0, 5000));
    MOVES("file", fchown(fd, -1, -1));
    MOVES("file", fchown(fd, getuid(), getgid()));
    MOVES("file", futimens(fd, NULL));
    MOVES("file", futimens(fd, (struct timespec[]){{0, UTIME_OMIT}, {0, UTIME_NOW}}));
    MOVES("file", futimens(fd, (struct timespec[]){{0, UTIME_OMIT}, {0, UTIME_OMIT}}));
    MOVES("file", link("file", "second"));
    MOVES("file", unlink("second"));
    MOVED("file", "moved", rename("file", "moved"));
    MOVED("out", "moved", renameat2(AT_FDCWD, "out", AT_FDCWD, "moved", RENAME_EXCHANGE));
    MOVES("read", rename("moved", "also"));
}

static void folders(void)
{
    mkdir("d", 0755);
    mkdir("e", 0755);
    MOVES("d", close(creat("d/f", 0644)));
    MOVES("d", syscall(SYS_getdents64, open("d", O_RDONLY | O_NOATIME), bytes, sizeof bytes));
    MOVES("d", syscall(SYS_getdents64, open("d", O_RDONLY), bytes, sizeof bytes));
    MOVES("d", syscall(SYS_getdents64, open("d", O_RDONLY), bytes, sizeof bytes));
    MOVES("d", close(creat("d/f", 0644)));
    MOVES("d", symlink("f", "d/l"));
    MOVES("d", syscall(SYS_getdents64, open("d", O_RDONLY), bytes, sizeof bytes));
    MOVES("d/l", readlink("d/l", bytes, sizeof bytes));
    set_times("d/l", 1000, 2000);
    MOVES("d/l", access("d/l", F_OK));
    MOVES("d", rename("d/f", "e/f"));
    MOVES("d", rename("e/f", "d/f"));
    MOVED("e", "d/e", rename("e", "d/e"));
    MOVES("d", rmdir("d/e"));
    MOVES("d", unlink("d/f"));
}

static void special_files(void)
{
    mkfifo("fifo", 0600);
    int fifo = open("fifo", O_RDWR), master, slave;
    MOVES("fifo", write(fifo, "x", 1));
    /* A FIFO in a folder of the host is the guest's own, and the host doesn't see it read. */
    if (!getenv("NO_SET_ID"))
        MOVES("fifo", read(fifo, bytes, 1));
    MOVES("/dev/null", write(open("/dev/null", O_WRONLY), "x", 1));
    MOVES("/dev/zero", read(open("/dev/zero", O_RDONLY), bytes, 1));

    openpty(&master, &slave, NULL, NULL, NULL);
    futimens(slave, (struct timespec[]){{1000, 0}, {1000, 0}});
    SHOW(write(slave, "x", 1));
    SHOW(status_of_open(slave).st_atime == 1000 && status_of_open(slave).st_mtime > 1000);
    SHOW(write(master, "\n", 1) + read(slave, bytes, 1));
    SHOW(status_of_open(slave).st_atime > 1000);
}

static void birth(void)
{
    time_t before = time(NULL);
    file_with("new", "");
    set_times("new", 1000, 2000);
    struct statx status = times_of("new");
    SHOW(status.stx_mask & STATX_BTIME);
    SHOW(before <= status.stx_btime.tv_sec && status.stx_btime.tv_sec <= status.stx_ctime.tv_sec);
    SHOW(times_of("/proc/self").stx_mask & STATX_BTIME);
    struct statvfs mount;
    SHOW(statvfs(".", &mount) | (mount.f_flag & (ST_RELATIME | ST_NOATIME)));
}

int main(void)
{
    reading();
    changing();
    folders();
    special_files();
    birth();
}
