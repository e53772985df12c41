/* Flags and calls that are seldom used: each has its effect, or is refused. */
#include "files.h"

#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>

static char bytes[4096];

static void direct(void)
{
    mkfifo("fifo", 0600);
    SHOW(open("fifo", O_RDWR | O_DIRECT));
    SHOW(open("/dev/null", O_RDWR | O_DIRECT));
    SHOW(open("/proc/self/status", O_RDONLY | O_DIRECT));
    SHOW(fcntl(socket(AF_UNIX, SOCK_STREAM, 0), F_SETFL, O_DIRECT));
    SHOW(fcntl(open("fifo", O_RDWR), F_SETFL, O_DIRECT));
    SHOW(fsync(open("/proc/self/status", O_RDONLY)));
    SHOW(fcntl(file_with("leased", ""), F_GETLEASE));
}

static int lock_in_child(int fd)
{
    int status;
    if (fork() == 0)
        _exit(fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) ? errno : 0);
    wait(&status);
    return WEXITSTATUS(status);
}

static void files_without_names(void)
{
    int fd = socket(AF_UNIX, SOCK_STREAM, 0), counter = eventfd(0, 0);
    ino_t inode = status_of_open(fd).st_ino;
    SHOW(fchmod(fd, 0660) | fchown(fd, getuid(), -1) | futimens(fd, (struct timespec[]){{1000, 0}, {2000, 0}}));
    struct stat status = status_of_open(fd);
    printf("mode %o, times %ld %ld, same %d\n", status.st_mode, status.st_atime, status.st_mtime, status.st_ino == inode);
    SHOW(bind(fd, (struct sockaddr *)&(struct sockaddr_un){AF_UNIX, "socket"}, sizeof(struct sockaddr_un)));
    show_status("socket");
    SHOW(flock(fd, LOCK_EX) | flock(fd, LOCK_UN) | flock(counter, LOCK_SH) | flock(counter, LOCK_UN));
    SHOW(fcntl(fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}));
    SHOW(lock_in_child(fd));
    SHOW(close(dup(fd)) | lock_in_child(fd));
}

static void mount_roots(void)
{
    struct statx status;
    SHOW(statx(AT_FDCWD, "/proc", AT_STATX_FORCE_SYNC, 0, &status) ?: !!(status.stx_attributes & STATX_ATTR_MOUNT_ROOT));
    SHOW(statx(AT_FDCWD, "fifo", 0, 0, &status) ?: !!(status.stx_attributes & STATX_ATTR_MOUNT_ROOT));
    SHOW(status.stx_attributes_mask & STATX_ATTR_MOUNT_ROOT);
}

static void fixed_times(void)
{
    struct stat system = status_of("/proc/meminfo"), own = status_of("/proc/self/");
    usleep(11000);
    SHOW(system.st_mtim.tv_nsec == status_of("/proc/meminfo").st_mtim.tv_nsec);
    SHOW(own.st_mtim.tv_nsec == status_of("/proc/self/").st_mtim.tv_nsec);
    SHOW(time(NULL) - own.st_mtime < 1000 && status_of_open(eventfd(0, 0)).st_mtime > 0);
}

static void show_events(int watcher)
{
    printf("events:");
    long length = read(watcher, bytes, sizeof bytes);
    for (char *at = bytes; at < bytes + length; at += sizeof(struct inotify_event) + ((struct inotify_event *)at)->len)
        printf(" %x", ((struct inotify_event *)at)->mask);
    puts("");
}

#define EVENTS(path, ...) \
    do { \
        int watcher = inotify_init1(IN_NONBLOCK); \
        inotify_add_watch(watcher, path, IN_ACCESS | IN_MODIFY | IN_ATTRIB); \
        SHOW(__VA_ARGS__); \
        show_events(watcher); \
        close(watcher); \
    } while (0)

static void events(void)
{
    mkdir("folder", 0755);
    int fd = file_with("watched", "text"), fifo = open("fifo", O_RDWR), folder = open("folder", O_RDONLY);
    EVENTS("folder", syscall(SYS_getdents64, folder, bytes, sizeof bytes));
    EVENTS("watched", sendfile(open("/dev/null", O_WRONLY), fd, &(off_t){0}, 4));
    EVENTS("watched", futimens(fd, (struct timespec[]){{1000, 0}, {0, UTIME_OMIT}}));
    EVENTS("watched", futimens(fd, (struct timespec[]){{0, UTIME_OMIT}, {1000, 0}}));
    EVENTS("fifo", write(fifo, "ab", 2));
    EVENTS("fifo", read(fifo, bytes, 1));
}

/* The flag and the seal came with Linux 6.3 and the other flag with 6.9, so these print nothing if all is well. */
static void newer_flags(void)
{
    enum { NOEXEC_SEAL = 8, SEAL_EXEC = 0x20, NOAPPEND = 0x20 };
    int fd = memfd_create("data", NOEXEC_SEAL);
    if (fd >= 0 && (fcntl(fd, F_GET_SEALS) != SEAL_EXEC || fchmod(fd, 0700) != -1 || fchmod(fd, 0600) != 0))
        puts("a memfd that is sealed against execution can be made executable");
    fd = file_with("appended", "ab");
    fcntl(fd, F_SETFL, O_APPEND);
    if (pwritev2(fd, &(struct iovec){"c", 1}, 1, 0, NOAPPEND) == 1 && status_of_open(fd).st_size != 2)
        puts("RWF_NOAPPEND appended");
}

/* Under the test, stdout is a pipe. */
static void standard_output(void)
{
    int fd = file_with("spliced", "from a file\n"), pair[2];
    fflush(stdout);
    SHOW(splice(fd, NULL, 1, NULL, 100, 0));
    SHOW(splice(fd, &(off_t){5}, 1, NULL, 100, SPLICE_F_NONBLOCK));
    SHOW(splice(fd, NULL, 1, &(off_t){0}, 100, 0));
    SHOW(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) ?: write(pair[0], "from a socket\n", 14));
    SHOW(splice(pair[1], NULL, 1, NULL, 100, 0));
    SHOW(vmsplice(1, &(struct iovec){"from memory\n", 12}, 1, 0));
    SHOW(fcntl(1, F_GETPIPE_SZ));
}

int main(void)
{
    direct();
    files_without_names();
    mount_roots();
    fixed_times();
    events();
    newer_flags();
    standard_output();
}
