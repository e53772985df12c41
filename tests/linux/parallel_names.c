/*
 * One thread looks names up, and opens and closes files, while another changes the names and the descriptors. The rival
 * pauses between its steps, so that the first thread's calls mostly find the library OS's lock free to share.
 */
#include "parallel.h"
#include <fcntl.h>
#include <sys/stat.h>

static int folder;

static void pause_briefly(void)
{
    static __thread unsigned turn;
    for (volatile unsigned turns = ++turn * 7919 % 4000; turns > 0; turns--) {
    }
}

/* Its size and each of its bytes are its number. */
static void make_file(const char *name, int number)
{
    char bytes[16];
    int file = open(name, O_WRONLY | O_CREAT | O_EXCL, 0644);
    if (write(file, memset(bytes, number, number), number) != number || close(file) != 0)
        abort();
}

/* Returns the number of a file that is whole, and else 0. */
static int number_of(int file)
{
    struct stat status;
    char bytes[16];
    int length = pread(file, bytes, sizeof bytes, 0);
    return length > 0 && fstat(file, &status) == 0 && status.st_size == length && bytes[length - 1] == length ? length : 0;
}

static void replace_file_and_link(void)
{
    static int turn;
    make_file("a/next", 1 + ++turn % 9);
    wrong += rename("a/next", "a/file") != 0;
    wrong += symlink(turn % 2 ? "a/file" : "./a/../a/file", "next") != 0 || rename("next", "link") != 0;
    pause_briefly();
}

static void find_file(void)
{
    struct stat status;
    struct statx extended;
    char text[32];
    int file = open("link", O_RDONLY);
    wrong += !number_of(file) || close(file) != 0;
    wrong += stat("link", &status) != 0 || status.st_size < 1 || status.st_size > 9;
    wrong += statx(folder, "a/file", 0, STATX_SIZE, &extended) != 0 || extended.stx_size < 1 || extended.stx_size > 9;
    wrong += access("a/file", R_OK) != 0;
    int length = readlink("link", text, sizeof text);
    wrong += length < 6 || memcmp(text + length - 6, "a/file", 6) != 0;
}

/* The name exists while this is 1 modulo 4, and doesn't while it is 3. */
static atomic_long phase = 3;

static void make_and_remove(void)
{
    phase++;
    wrong += mkdir("b", 0755) != 0;
    make_file("b/file", 5);
    wrong += rename("b", "a/b") != 0;
    phase++;
    pause_briefly();
    phase++;
    wrong += unlink("a/b/file") != 0 || rmdir("a/b") != 0;
    phase++;
    pause_briefly();
}

static void look_for_file(void)
{
    struct stat status;
    long before = phase;
    int file = open("a/b/file", O_RDONLY), found = (file >= 0) + (stat("a/b/file", &status) == 0);
    wrong += found < 2 && errno != ENOENT;
    wrong += before == phase && before % 2 && found != (before % 4 == 1 ? 2 : 0);
    wrong += file >= 0 && (number_of(file) != 5 || close(file) != 0);
}

/* No descriptor is given to both threads, and with two threads none is above the second that is free. */
static int lowest;

static void use_own_descriptor(const char *name, int number)
{
    int file = open(name, O_RDONLY | (number == 1 ? O_CLOEXEC : 0));
    wrong += file < lowest || file > lowest + 1 || number_of(file) != number;
    wrong += fcntl(file, F_GETFD) != (number == 1) || close(file) != 0;
}

static void use_one(void)
{
    use_own_descriptor("one", 1);
}

static void use_two(void)
{
    use_own_descriptor("two", 2);
}

/* The lowest descriptor is closed, opened and replaced under the other thread's reads. */
static int two;

static void churn_descriptor(void)
{
    static int turn;
    wrong += open("one", O_RDONLY) != lowest;
    if (++turn % 8 == 0)
        wrong += dup2(two, lowest) != lowest;
    pause_briefly();
    wrong += close(lowest) != 0;
}

static void read_descriptor(void)
{
    char bytes[16];
    int length = pread(lowest, bytes, sizeof bytes, 0);
    wrong += length < 0 ? errno != EBADF : length < 1 || length > 2 || bytes[length - 1] != length;
}

/* A child has what was open at the fork, and the new program has only those that stay open at an exec. */
static void start_program(void)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        execl("/proc/self/exe", "child", "child", NULL);
        _exit(1);
    }
    wrong += waitpid(child, &status, 0) != child || status != 0;
}

static void use_one_and_two(void)
{
    use_one();
    use_two();
}

static int check_inheritance(void)
{
    for (int file = 3; file < 16; file++)
        if (fcntl(file, F_GETFD) >= 0 && number_of(file) != 2)
            return 1;
    return 0;
}

/* Each thread's records are whole and in order, and a read never gets past the last. */
static int log_file;
static atomic_long appended;

static void append(void)
{
    static __thread long count;
    long record[2] = {++count, pthread_self()}, found[2];
    wrong += write(log_file, record, sizeof record) != sizeof record;
    int length = pread(log_file, found, sizeof found, lseek(log_file, 0, SEEK_CUR));
    wrong += length != 0 && (length != sizeof found || found[0] == 0 || found[1] == 0);
    appended++;
}

static long race_appends(void)
{
    log_file = open("log", O_RDWR | O_CREAT | O_APPEND, 0644);
    appended = 0;
    long faults = race(append, append), record[2], last[2] = {0};
    FILE *log = fopen("log", "r");
    for (; fread(record, sizeof record, 1, log) == 1; appended--) {
        long *former = &last[record[1] == (long)pthread_self()];
        faults += *former != 0 && record[0] != *former + 1;
        *former = record[0];
    }
    return faults + labs(appended) + (fclose(log) | close(log_file) | unlink("log"));
}

static void race_in(const char *parent)
{
    char name[64];
    snprintf(name, sizeof name, "%s/namesXXXXXX", parent);
    int former = open(".", O_RDONLY | O_CLOEXEC);
    if (!mkdtemp(name) || chdir(name) != 0 || mkdir("a", 0755) != 0)
        abort();
    folder = open(".", O_RDONLY | O_CLOEXEC);
    make_file("one", 1);
    make_file("two", 2);
    two = open("two", O_RDONLY);
    close(lowest = dup(two));
    replace_file_and_link();

    SHOW(race(find_file, replace_file_and_link));
    SHOW(race(look_for_file, make_and_remove));
    SHOW(race(use_one, use_two));
    SHOW(race(read_descriptor, churn_descriptor));
    SHOW(race(start_program, use_one_and_two));
    SHOW(race_appends());

    SHOW(close(two) | close(folder) | unlink("one") | unlink("two") | unlink("link") | unlink("a/file") | rmdir("a"));
    SHOW(fchdir(former) | close(former) | rmdir(name));
}

int main(int count, char **words)
{
    (void)words;
    if (count > 1)
        return check_inheritance();
    close_range(3, ~0u, 0);
    race_in(".");
    race_in("/dev/shm");
    return 0;
}
