/* The flags of open, what descriptors share, and the ways to reach a file that has no name. */
#include "files.h"

#include <sys/mman.h>
#include <sys/resource.h>

static void duplicates(void)
{
    int fd = file_with("shared", "0123456789"), copy = dup(fd), on = 1;
    show_read(fd, 2);
    show_read(copy, 2);
    SHOW(fcntl(fd, F_SETFL, O_APPEND | O_WRONLY | O_CREAT | O_SYNC) | ioctl(fd, FIONBIO, &on) | ioctl(fd, FIOCLEX));
    SHOW(fcntl(copy, F_GETFL));
    SHOW(fcntl(fd, F_GETFD) * 10 + fcntl(copy, F_GETFD));
    SHOW(fcntl(fd, F_DUPFD_CLOEXEC, 50));
    SHOW(fcntl(fd, F_DUPFD, 50));
    SHOW(fcntl(fd, F_DUPFD, -1));
    SHOW(dup2(50, 50) + fcntl(50, F_GETFD));
    SHOW(dup3(50, 50, 0));
    SHOW(dup2(49, 50));
    SHOW(dup2(fd, -1));
    SHOW(dup2(fd, 50) + fcntl(50, F_GETFD));
    SHOW(syscall(SYS_close_range, 51, ~0U, 4) + fcntl(51, F_GETFD));
    SHOW(syscall(SYS_close_range, 50, ~0U, 0));
    SHOW(close(51));
    SHOW(fcntl(fd, 12345));
    SHOW(ioctl(fd, TIOCGWINSZ, &on));
    SHOW(fcntl(open("shared", O_WRONLY | O_SYNC | O_NOFOLLOW | O_CLOEXEC | O_NOCTTY), F_GETFL));
}

static void locations(void)
{
    int place = open("shared", O_PATH | O_RDWR | O_TRUNC), here = open(".", O_PATH);
    SHOW(fcntl(place, F_GETFL));
    SHOW(status_of_open(place).st_size);
    SHOW(lseek(place, 0, SEEK_SET));
    SHOW(fchmod(place, 0600));
    SHOW(fcntl(place, F_SETFL, 0));
    SHOW(fsync(place));
    SHOW(faccessat(here, "shared", R_OK, 0) | fchdir(here));
    SHOW(openat(place, "below", O_RDONLY));
    SHOW(openat(999, "shared", O_RDONLY));
    SHOW(close(openat(999, "/", O_RDONLY)));
    show_content(open(proc_path(place), O_RDONLY));
}

static void without_names(void)
{
    int fd = open(".", O_TMPFILE | O_RDWR, 0640), private = open(".", O_TMPFILE | O_RDWR | O_EXCL, 0640);
    SHOW(open(".", O_TMPFILE | O_RDONLY, 0640));
    SHOW(write(fd, "kept", 4) + status_of_open(fd).st_nlink);
    SHOW(linkat(AT_FDCWD, proc_path(private), AT_FDCWD, "named", AT_SYMLINK_FOLLOW));
    SHOW(linkat(AT_FDCWD, proc_path(fd), AT_FDCWD, "named", AT_SYMLINK_FOLLOW));
    show_status("named");
    fd = open("named", O_RDONLY);
    SHOW(rename("named", "renamed"));
    puts(strrchr(link_text(proc_path(fd)), '/'));
    SHOW(unlink("renamed"));
    puts(strrchr(link_text(proc_path(fd)), '/'));
    SHOW(linkat(AT_FDCWD, proc_path(fd), AT_FDCWD, "named", AT_SYMLINK_FOLLOW));
    show_content(open(proc_path(fd), O_RDONLY));
}

static void seals(void)
{
    int fd = memfd_create("sealed", MFD_ALLOW_SEALING);
    puts(link_text(proc_path(fd)));
    SHOW(write(fd, "0123", 4) + fcntl(fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK));
    SHOW(write(fd, "4", 1));
    SHOW(ftruncate(fd, 3));
    SHOW(pwrite(fd, "x", 1, 0));
    char *map = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    map[1] = 'y';
    SHOW(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE));
    SHOW(munmap(map, 4096) | fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SEAL));
    SHOW(pwrite(fd, "z", 1, 0));
    SHOW(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) == MAP_FAILED ? -1 : 0);
    SHOW(fcntl(fd, F_ADD_SEALS, F_SEAL_GROW));
    SHOW(fcntl(fd, F_GET_SEALS) & 15);
    SHOW(fcntl(memfd_create("plain", 0), F_GET_SEALS) & 15);
    SHOW(memfd_create("strange", 1 << 20));
    show_content(fd);
}

static void too_many(void)
{
    int ends[2], lowest = dup(0);
    close(lowest);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){lowest + 1, lowest + 1});
    SHOW(pipe(ends));
    SHOW(dup(0) == lowest);
    SHOW(creat("never", 0600));
    SHOW(access("never", F_OK));
}

int main(void)
{
    umask(022);
    duplicates();
    locations();
    without_names();
    seals();
    too_many();
    return 0;
}
