/* System calls read and write mapped pages that nobody has touched, and lose nothing over it. */
#include "files.h"

#include <linux/aio_abi.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

enum { PAGE = 4096, MIB = 1 << 20, SIZE = 6 * MIB, RW = PROT_READ | PROT_WRITE };

static int original;

static char *fresh(int fd, int sharing)
{
    return mmap(NULL, SIZE, RW, sharing, fd, 0);
}

static int empty_file(const char *path)
{
    int fd = file_with(path, "");
    ftruncate(fd, SIZE);
    return fd;
}

static int is_original(const char *bytes)
{
    return memcmp(bytes, fresh(original, MAP_PRIVATE), SIZE) == 0;
}

static void large_buffers(int sharing)
{
    int copy = file_with("copy", ""), target = empty_file("target");
    SHOW(write(copy, fresh(original, sharing), SIZE));
    SHOW(is_original(fresh(copy, sharing)));
    char *from = fresh(original, sharing), *to = fresh(target, sharing);
    SHOW(ftruncate(copy, 0) + pwritev(copy, (struct iovec[]){{from, 3 * MIB + 1}, {from + 3 * MIB + 1, 3 * MIB - 1}}, 2, 5));
    SHOW(pread(copy, to, SIZE, 5));
    SHOW(is_original(to) * 10 + is_original(fresh(target, MAP_PRIVATE)));

    int pair[2];
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    if (fork() == 0)
        _exit(send(pair[0], fresh(original, sharing), SIZE, 0) != SIZE);
    close(pair[0]);
    to = fresh(empty_file("received"), sharing);
    SHOW(recv(pair[1], to, SIZE, MSG_WAITALL));
    SHOW(is_original(to));
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    setsockopt(pair[1], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
    struct {
        struct cmsghdr header;
        struct ucred sender;
    } control = {.header = {CMSG_LEN(sizeof(struct ucred)), SOL_SOCKET, SCM_CREDENTIALS}};
    struct iovec whole = {fresh(original, sharing), SIZE};
    struct msghdr message = {.msg_iov = &whole, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    if (fork() == 0) {
        control.sender = (struct ucred){getpid(), getuid(), getgid()};
        _exit(sendmsg(pair[0], &message, 0) != SIZE);
    }
    close(pair[0]);
    whole.iov_base = to = fresh(empty_file("message"), sharing);
    message.msg_name = (char[16]){0}, message.msg_namelen = 16;
    SHOW(recvmsg(pair[1], &message, MSG_WAITALL));
    SHOW(message.msg_controllen + message.msg_flags + (control.sender.pid > 0));
    SHOW(is_original(to));
    shutdown(pair[1], SHUT_RD);
    wait(NULL);
    int *status = (int *)(fresh(original, MAP_PRIVATE) + MIB);
    SHOW((wait(status) > 0) * 10 + *status);
}

static long asynchronously(int operation, int fd, char *bytes)
{
    aio_context_t context = 0;
    struct iocb request = {.aio_lio_opcode = operation, .aio_fildes = fd, .aio_buf = (long)bytes, .aio_nbytes = SIZE};
    struct io_event event = {0};
    syscall(SYS_io_setup, 1, &context);
    syscall(SYS_io_submit, context, 1, (struct iocb *[]){&request});
    syscall(SYS_io_getevents, context, 1, 1, &event, NULL);
    return event.res;
}

static void other_ways_to_copy(int sharing)
{
    int copy = file_with("queued", "");
    char *to = fresh(empty_file("fetched"), sharing);
    SHOW(asynchronously(IOCB_CMD_PWRITE, copy, fresh(original, sharing)));
    SHOW(asynchronously(IOCB_CMD_PREAD, copy, to));
    SHOW(is_original(to));

    struct iovec between = {calloc(1, SIZE), SIZE}, last = {fresh(empty_file("last"), sharing), SIZE};
    SHOW(process_vm_writev(getpid(), &(struct iovec){fresh(original, sharing), SIZE}, 1, &between, 1, 0));
    SHOW(process_vm_readv(getpid(), &last, 1, &between, 1, 0));
    SHOW(is_original(last.iov_base));
}

static void small_arguments(int sharing)
{
    int fd = empty_file("small"), pair[2];
    pwrite(fd, "small", 6, 2 * MIB - 2);
    char *bytes = fresh(fd, sharing);
    SHOW(stat(bytes + 2 * MIB - 2, (struct stat *)(bytes + 3 * MIB - 8)));
    SHOW(((struct stat *)(bytes + 3 * MIB - 8))->st_size);

    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    SHOW(send(pair[0], "datagram", 8, 0));
    SHOW(recvmsg(pair[1], &(struct msghdr){.msg_iov = &(struct iovec){bytes + 4 * MIB, 100}, .msg_iovlen = 1}, MSG_DONTWAIT));
    puts(bytes + 4 * MIB);
    SHOW(syscall(SYS_futex, bytes + 5 * MIB, FUTEX_WAIT, 1, NULL));
    if (fork() == 0)
        _exit(execv("/proc/self/exe", (char *[]){"again", fresh(fd, sharing) + 2 * MIB - 2, NULL}));
    wait(NULL);
}

static void name_and_control(int sharing)
{
    int pair[2];
    char *bytes = fresh(empty_file("control"), sharing), text[8] = "";
    socketpair(AF_UNIX, SOCK_DGRAM, 0, pair);
    bind(pair[0], &(struct sockaddr){.sa_family = AF_UNIX}, sizeof(sa_family_t));
    setsockopt(pair[1], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
    send(pair[0], "first", 5, 0);
    send(pair[0], "second", 6, 0);
    struct msghdr header = {bytes + MIB, 16, &(struct iovec){text, 7}, 1, bytes + 4 * MIB, 64, 0};
    SHOW(recvmsg(pair[1], &header, MSG_DONTWAIT));
    SHOW(header.msg_namelen * 100 + header.msg_controllen);
    puts(text);
}

static void say_handled(int signal)
{
    SHOW(signal);
}

static void signal_stack(int sharing)
{
    sigaltstack(&(stack_t){fresh(empty_file("stack"), sharing), 0, SIZE}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = say_handled, .sa_flags = SA_ONSTACK}, NULL);
    SHOW(raise(SIGUSR1));
}

/* The owner dies with the lock's page gone from its mapping, as when memory is short. */
static void robust_lock(void)
{
    int fd = empty_file("lock");
    pthread_mutex_t *lock = (pthread_mutex_t *)fresh(fd, MAP_SHARED);
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(lock, &kind);
    if (fork() == 0) {
        pthread_mutex_lock(lock);
        _exit(mmap(lock, SIZE, RW, MAP_SHARED | MAP_FIXED, fd, 0) != lock);
    }
    wait(NULL);
    SHOW(pthread_mutex_trylock(lock));
}

/* The sleeper's mapping and the waker's have only the file in common. */
static void futex_in_a_file(void)
{
    int fd = empty_file("futex"), status;
    if (fork() == 0)
        _exit(syscall(SYS_futex, fresh(fd, MAP_SHARED) + MIB, FUTEX_WAIT, 0, NULL));
    char *word = (char *)mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, MIB);
    while (syscall(SYS_futex, word, FUTEX_WAKE, 1) == 0)
        usleep(200);
    SHOW((wait(&status) > 0) * 10 + status);
}

int main(int count, char **words)
{
    if (count > 1)
        return puts(words[1]) < 0;
    static unsigned numbers[SIZE / 4];
    for (unsigned i = 0; i < SIZE / 4; i++)
        numbers[i] = i;
    original = file_with("original", "");
    SHOW(write(original, numbers, SIZE));
    for (int i = 0; i < 2; i++) {
        large_buffers(i ? MAP_SHARED : MAP_PRIVATE);
        other_ways_to_copy(i ? MAP_SHARED : MAP_PRIVATE);
        small_arguments(i ? MAP_SHARED : MAP_PRIVATE);
        name_and_control(i ? MAP_SHARED : MAP_PRIVATE);
        signal_stack(i ? MAP_SHARED : MAP_PRIVATE);
    }
    robust_lock();
    futex_in_a_file();
}
