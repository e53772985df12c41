/* A seeded stream of calls on a few names. They collide all the time, so it finds which of two errors comes first. */
#include "files.h"

#include <errno.h>

enum { STEPS = 30000, OPEN_FILES = 6, PATH_ROOM = 64 };

static unsigned pick(unsigned count)
{
    static unsigned long long state = 1;
    state = state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (state >> 33) % count;
}

/* No path climbs: ".." only follows a directory that is never moved or removed. */
static void pick_path(char *path)
{
    static const char *const names[] = {"a", "a", "b", "b", "c", "."};
    static const char *const ends[] = {"/", "//", "/."};
    strcpy(path, pick(20) ? "" : "fixed/../");
    for (unsigned left = (unsigned[]){1, 1, 1, 2, 2, 3}[pick(6)]; left > 0; left--)
        strcat(strcat(path, names[pick(6)]), left > 1 ? "/" : "");
    strcat(path, pick(8) ? "" : ends[pick(3)]);
}

static int pick_flags(void)
{
    static const int extras[] = {O_CREAT, O_CREAT, O_EXCL, O_TRUNC, O_APPEND, O_NOFOLLOW, O_DIRECTORY, O_PATH};
    int flags = pick(3);
    for (unsigned i = 0; i < sizeof extras / sizeof *extras; i++)
        flags |= pick(5) ? 0 : extras[i];
    /* Linux 6.4 changed what these two do together. */
    return flags & O_CREAT ? flags & ~O_DIRECTORY : flags;
}

static long digest(const struct stat *status)
{
    return status->st_mode + (S_ISDIR(status->st_mode) ? 0 : (status->st_size * 100 + status->st_nlink) * 1000000);
}

static long read_digest(int fd, long offset, size_t length)
{
    static unsigned char bytes[10000];
    long count = offset % 2 ? read(fd, bytes, length) : pread(fd, bytes, length, offset), sum = count;
    for (long i = 0; i < count; i++)
        sum = (sum * 31 + bytes[i]) % 1000000007;
    return sum;
}

static long call_on_names(unsigned call, const char *path, const char *other)
{
    struct stat status;
    char text[PATH_ROOM];
    switch (call) {
    case 0: return mkdir(path, 0755);
    case 1: return rmdir(path);
    case 2: return unlink(path);
    case 3: return rename(path, other);
    case 4: return syscall(SYS_renameat2, AT_FDCWD, path, AT_FDCWD, other, 1 + pick(2));
    case 5: return linkat(AT_FDCWD, path, AT_FDCWD, other, pick(2) ? AT_SYMLINK_FOLLOW : 0);
    case 6: return pick(3) ? 0 : symlink(other, path);
    case 7: return fstatat(AT_FDCWD, path, &status, pick(2) ? AT_SYMLINK_NOFOLLOW : 0) ?: digest(&status);
    case 8: return readlink(path, text, sizeof text);
    case 9: return truncate(path, pick(20000));
    default: return unlinkat(AT_FDCWD, path, pick(2) ? AT_REMOVEDIR : 0);
    }
}

static int replace(int *fd, int opened)
{
    if (opened >= 0) {
        close(*fd);
        *fd = opened;
    }
    return opened;
}

static long call_on_file(unsigned call, int *fd, const char *path)
{
    static char bytes[10000];
    long offset = pick(20000), length = pick(sizeof bytes);
    struct stat status;
    switch (call) {
    case 0:
    case 1:
        return replace(fd, open(path, pick_flags(), 0644));
    case 2: return write(*fd, memset(bytes, 1 + pick(255), length), length);
    case 3: return pwrite(*fd, memset(bytes, 1 + pick(255), length), length, offset);
    case 4: return read_digest(*fd, offset, length);
    case 5: return ftruncate(*fd, offset);
    case 6: return S_ISREG(status_of_open(*fd).st_mode) ? lseek(*fd, offset - 5000, pick(3)) : 0;
    case 7: return fallocate(*fd, pick(2) ? 0 : FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length);
    case 8: return fstatat(*fd, path[0] == 'f' ? "" : path, &status, AT_EMPTY_PATH) ?: digest(&status);
    default: return fstat(*fd, &status) ?: digest(&status);
    }
}

int main(void)
{
    int files[OPEN_FILES];
    char path[PATH_ROOM], other[PATH_ROOM];
    memset(files, -1, sizeof files);
    umask(022);
    for (int step = 0; step < STEPS; step++) {
        /* A fresh directory now and then, since an old one fills up with names that nothing can be done with. */
        if (step % 300 == 0) {
            snprintf(path, sizeof path, "%sround-%d", step ? "../" : "", step);
            if (mkdir(path, 0755) || chdir(path) || mkdir("fixed", 0755))
                return 1;
        }
        unsigned call = pick(21);
        pick_path(path);
        pick_path(other);
        long result = call < 11 ? call_on_names(call, path, other) : call_on_file(call - 11, &files[pick(OPEN_FILES)], path);
        printf("%d: call %u %s %s = %ld\n", step, call, path, other, result < 0 ? -errno : result);
    }
    return 0;
}
