/* Pipes and FIFOs, and the calls that move bytes between descriptors. */
#include "files.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/sendfile.h>

static char plenty[1 << 20];

static int events(int fd)
{
    struct pollfd one = {fd, POLLIN | POLLOUT, 0};
    poll(&one, 1, 0);
    return one.revents;
}

static void capacity(void)
{
    int ends[2], waiting = 0;
    long total = 0;
    SHOW(pipe2(ends, O_NONBLOCK));
    SHOW(fcntl(ends[0], F_GETFL) + fcntl(ends[1], F_GETFL));
    SHOW(read(ends[0], plenty, 1));
    SHOW(read(ends[1], plenty, 1));
    SHOW(pread(ends[0], plenty, 1, 0));
    SHOW(lseek(ends[0], 0, SEEK_CUR));
    while (write(ends[1], plenty, 3000) > 0)
        total += 3000;
    SHOW(total);
    SHOW(events(ends[1]));
    SHOW(write(ends[1], plenty, 1000));
    SHOW(ioctl(ends[0], FIONREAD, &waiting) ?: waiting);
    SHOW(fcntl(ends[1], F_SETPIPE_SZ, 4096));
    SHOW(read(ends[0], nowhere, 10));
    SHOW(read(ends[0], plenty, sizeof plenty));
    SHOW(fcntl(ends[1], F_SETPIPE_SZ, 9000));
    SHOW(write(ends[1], plenty, sizeof plenty));
    SHOW(close(ends[1]) + events(ends[0]));
    SHOW(read(ends[0], plenty, sizeof plenty) + read(ends[0], plenty, 1));
    SHOW(events(ends[0]));
    SHOW(status_of_open(ends[0]).st_mode);
    SHOW(strncmp(link_text(proc_path(ends[0])), "pipe:[", 6));
    SHOW(pipe(nowhere));
    SHOW(pipe2(ends, O_APPEND));
}

static volatile sig_atomic_t broken;

static void note(int signal)
{
    broken += signal == SIGPIPE;
}

static void packets_and_breaking(void)
{
    int ends[2];
    signal(SIGPIPE, note);
    SHOW(pipe2(ends, O_DIRECT) + write(ends[1], "first", 5) + write(ends[1], "second", 6));
    show_read(ends[0], 3);
    show_read(ends[0], 100);
    SHOW(close(ends[0]) + events(ends[1]));
    SHOW(write(ends[1], "x", 0));
    SHOW(write(ends[1], "x", 1));
    SHOW(broken);
}

static void *write_to_fifo(void *path)
{
    int fd = open(path, O_WRONLY);
    ssize_t written = write(fd, plenty, sizeof plenty);
    close(fd);
    return (void *)written;
}

static void fifos(void)
{
    static char piece[7000];
    pthread_t writer;
    void *written;
    long total = 0, wrong = 0;
    SHOW(mkfifo("fifo", 0600));
    SHOW(open("fifo", O_WRONLY | O_NONBLOCK));
    int fd = open("fifo", O_RDONLY | O_NONBLOCK);
    SHOW(events(fd) + read(fd, piece, 1));
    SHOW(close(open("fifo", O_WRONLY)) + events(fd));
    close(fd);

    for (size_t i = 0; i < sizeof plenty; i++)
        plenty[i] = i % 101;
    pthread_create(&writer, NULL, write_to_fifo, "fifo");
    fd = open("fifo", O_RDONLY);
    for (long count; (count = read(fd, piece, sizeof piece)) > 0; total += count)
        wrong += memcmp(piece, plenty + total, count) != 0;
    pthread_join(writer, &written);
    printf("wrote %ld, read %ld, %ld pieces wrong\n", (long)written, total, wrong);
}

static void between_files(void)
{
    int from = file_with("from", "0123456789"), to = file_with("to", "");
    off_t offset = 6, target = 20;
    SHOW(sendfile(to, from, NULL, 3) + sendfile(to, from, &offset, 100));
    SHOW(offset * 100 + lseek(from, 0, SEEK_CUR));
    SHOW(sendfile(open("to", O_WRONLY | O_APPEND), from, NULL, 1));
    SHOW(sendfile(to, open("from", O_WRONLY), NULL, 1));
    SHOW(sendfile(to, open(".", O_RDONLY), NULL, 1));
    SHOW(copy_file_range(from, NULL, to, &target, 100, 0));
    SHOW(target * 100 + lseek(from, 0, SEEK_CUR));
    SHOW(copy_file_range(from, &(off_t){0}, from, &(off_t){2}, 5, 0));
    SHOW(copy_file_range(from, NULL, to, NULL, 1, 1));
    SHOW(copy_file_range(from, NULL, open("/dev/null", O_WRONLY), NULL, 1, 0));
    show_content(to);

    static char copy[sizeof plenty];
    SHOW(pwrite(from, plenty, 300000, 0) + pwrite(from, plenty, 300000, 600000));
    SHOW(ftruncate(to, 0) + lseek(to, 0, SEEK_SET) + sendfile(to, from, &(off_t){0}, sizeof plenty));
    SHOW(pread(to, copy, sizeof copy, 0));
    SHOW(memcmp(copy, plenty, 300000) | copy[450000] | memcmp(copy + 600000, plenty, 300000));
}

static void through_pipes(void)
{
    int first[2], second[2], from = file_with("source", "0123456789"), to = file_with("target", "");
    off_t offset = 2;
    SHOW(pipe(first) | pipe(second));
    SHOW(splice(first[0], NULL, to, NULL, 5, SPLICE_F_NONBLOCK));
    SHOW(splice(from, &offset, first[1], NULL, 5, 0) + offset);
    SHOW(sendfile(first[1], from, NULL, 2) + vmsplice(first[1], &(struct iovec){"vm", 2}, 1, 0));
    SHOW(tee(first[0], second[1], 6, 0) + write(second[1], "+", 1));
    SHOW(splice(first[0], NULL, second[1], NULL, 1, 0));
    SHOW(splice(first[0], NULL, to, NULL, 100, 0));
    show_content(to);
    show_read(second[0], 100);
    SHOW(splice(from, NULL, to, NULL, 1, 0));
    SHOW(splice(first[0], &offset, to, NULL, 1, 0));
    SHOW(splice(open(".", O_RDONLY), NULL, first[1], NULL, 1, 0));
    SHOW(splice(first[0], NULL, eventfd(0, 0), NULL, 8, SPLICE_F_NONBLOCK));
    SHOW(sendfile(eventfd(0, 0), from, &(off_t){0}, 8));
    SHOW(tee(first[0], first[1], 1, 0));
    SHOW(sendfile(to, first[0], &offset, 1));
    static _Alignas(4096) char more_than_fits[1 << 17];
    SHOW(vmsplice(first[1], &(struct iovec){more_than_fits, sizeof more_than_fits}, 1, 0));
}

int main(void)
{
    capacity();
    packets_and_breaking();
    fifos();
    between_files();
    through_pipes();
    return 0;
}
