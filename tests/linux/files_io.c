/* Reading, writing, sizes, holes, times and devices. */
#include "files.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/time.h>

static void vectors(void)
{
    char first[3], second[20];
    struct iovec out[] = {{"ab", 2}, {NULL, 0}, {"cdef", 4}}, in[] = {{first, 3}, {second, 20}};
    int fd = file_with("vectors", "0123456789");
    SHOW(writev(fd, out, 3));
    SHOW(pwritev(fd, out, 3, 12));
    SHOW(pwritev2(fd, out, 1, 0, RWF_APPEND | RWF_DSYNC));
    SHOW(pwritev2(fd, out, 1, 0, -1));
    SHOW(pwritev2(fd, out, 1, 0, 1 << 30));
    SHOW(readv(fd, in, 2));
    show_bytes("second", second, 11);
    SHOW(preadv(fd, in, 2, -1));
    SHOW(preadv2(fd, in, 2, -1, 0));
    SHOW(syscall(SYS_readv, fd, in, 1025));
    SHOW(readv(fd, nowhere, 1));
    SHOW(pread(fd, nowhere, 5, 0));
    SHOW(pwrite(fd, nowhere, 5, 1));
    SHOW(pread(fd, nowhere, 5, 1000));
    show_content(fd);
}

static void holes(void)
{
    const off_t far = 1L << 33;
    int fd = file_with("sparse", "start"), left = 0;
    SHOW(ioctl(fd, FIONREAD, &left) ?: left);
    SHOW(pwrite(fd, "far", 3, far) + ftruncate(fd, 2 * far));
    SHOW(status_of_open(fd).st_blocks < 1000);
    SHOW(lseek(fd, 0, SEEK_HOLE));
    SHOW(lseek(fd, 5000, SEEK_DATA));
    SHOW(lseek(fd, far + 5000, SEEK_HOLE));
    SHOW(lseek(fd, far + 5000, SEEK_DATA));
    SHOW(lseek(fd, 2 * far, SEEK_HOLE));
    SHOW(lseek(fd, 0, 5));
    SHOW(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096));
    SHOW(lseek(fd, 0, SEEK_DATA));
    SHOW(fallocate(fd, FALLOC_FL_PUNCH_HOLE, 0, 1));
    SHOW(ftruncate(fd, 0) | fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, 1 << 16));
    SHOW(status_of_open(fd).st_size);
    SHOW(status_of_open(fd).st_blocks >= 128);
    SHOW(ftruncate(fd, -1));
    SHOW(fsync(fd) | fdatasync(fd) | fsync(open(".", O_RDONLY)) | posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED));
    SHOW(posix_fadvise(fd, 0, 0, 99));
}

static volatile sig_atomic_t too_large;

static void note(int signal)
{
    too_large += signal == SIGXFSZ;
}

static void size_limit(void)
{
    static char bytes[4096];
    int fd = file_with("limited", "");
    struct rlimit old;
    getrlimit(RLIMIT_FSIZE, &old);
    signal(SIGXFSZ, note);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, old.rlim_max});
    SHOW(pwrite(fd, bytes, sizeof bytes, (1 << 20) - 10));
    SHOW(pwrite(fd, bytes, sizeof bytes, 1 << 20));
    SHOW(ftruncate(fd, 2 << 20));
    setrlimit(RLIMIT_FSIZE, &old);
    SHOW(too_large);
}

static void times(void)
{
    int fd = file_with("timed", "x");
    struct statx extended;
    SHOW(futimens(fd, (struct timespec[]){{1000, 1}, {2000, 2}}));
    SHOW(utimensat(AT_FDCWD, "timed", (struct timespec[]){{0, UTIME_OMIT}, {-3000, 3}}, 0));
    SHOW(status_of("timed").st_atim.tv_nsec);
    SHOW(statx(AT_FDCWD, "timed", 0, STATX_BASIC_STATS, &extended));
    SHOW(extended.stx_mtime.tv_sec + extended.stx_mtime.tv_nsec + extended.stx_size + extended.stx_mode);
    SHOW(futimens(fd, (struct timespec[]){{0, 1000000000}, {0, 0}}));
    SHOW(syscall(SYS_utimes, "timed", (struct timeval[]){{1, 5}, {2, 6}}));
    SHOW(status_of("timed").st_mtim.tv_nsec);
    SHOW(symlink("timed", "link") | utimensat(AT_FDCWD, "link", NULL, AT_SYMLINK_NOFOLLOW));
    SHOW(status_of("timed").st_mtime);
    SHOW(write(fd, "y", 1) && status_of("timed").st_mtime > 1000000);
    SHOW(utimes(".", (struct timeval[]){{1, 0}, {1, 0}}) | unlink("link"));
    SHOW(status_of(".").st_mtime > 1000000);
}

static void devices(void)
{
    char first[32], second[32];
    int null = open("/dev/null", O_RDWR | O_TRUNC), full = open("/dev/full", O_RDWR), random = open("/dev/urandom", 0);
    SHOW(write(null, "gone", 4) + read(null, first, 4) + lseek(null, 10, SEEK_SET));
    SHOW(status_of_open(null).st_rdev);
    SHOW(isatty(null));
    SHOW(fsync(null));
    SHOW(write(full, "x", 1));
    show_read(open("/dev/zero", O_RDONLY), 3);
    SHOW(read(random, first, 32) + read(random, second, 32));
    SHOW(memcmp(first, second, 32) != 0);
}

int main(void)
{
    struct statvfs room;
    vectors();
    holes();
    size_limit();
    times();
    devices();
    SHOW(statvfs(".", &room) ?: room.f_bavail > 0 && room.f_bavail <= room.f_blocks && room.f_namemax == 255);
    return 0;
}
