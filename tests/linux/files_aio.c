/* Linux's asynchronous I/O, through libaio. */
#include "children.h"
#include <libaio.h>
#include <poll.h>
#include <stdint.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/uio.h>

static io_context_t context;
static struct iocb request;
static struct timespec no_wait;

static int submit(void)
{
    return io_submit(context, 1, (struct iocb *[]){&request});
}

static long result(void)
{
    struct io_event event;
    return io_getevents(context, 1, 1, &event, 0) == 1 && event.obj == &request ? (long)event.res : -9999;
}

static void transfers(int file)
{
    char text[16] = "", other[4] = "";
    io_prep_pwrite(&request, file, "hello world", 11, 5);
    SHOW(submit());
    SHOW(result());
    io_prep_pwritev(&request, file, (struct iovec[]){{"ab", 2}, {"cde", 3}}, 2, 0);
    SHOW(submit());
    SHOW(result());
    struct iovec parts[] = {{other, 3}, {text, 15}};
    io_prep_preadv(&request, file, parts, 2, 0);
    SHOW(submit());
    SHOW(result());
    printf("%s %s\n", other, text);
    SHOW(lseek(file, 0, SEEK_CUR));
    io_prep_pread(&request, file, text, 4, 99);
    SHOW(submit());
    SHOW(result());
    io_prep_fdsync(&request, file);
    SHOW(submit());
    SHOW(result());
    io_prep_pread(&request, file, (void *)8, 4, 0);
    SHOW(submit());
    SHOW(result());
}

static void refusals(int file)
{
    char byte;
    io_context_t other = 0;
    SHOW(io_setup(0, &other));
    SHOW(io_setup(-1, &other));
    SHOW(io_setup(1, &context));
    SHOW(io_submit(context, -1, 0));
    SHOW(io_submit(context, 0, 0));
    SHOW(io_submit(context, 1, 0));
    io_prep_pread(&request, 999, &byte, 1, 0);
    SHOW(submit());
    io_prep_pwrite(&request, open("file", O_RDONLY), &byte, 1, 0);
    SHOW(submit());
    io_prep_pread(&request, file, &byte, 1, -1);
    SHOW(submit());
    io_prep_pread(&request, file, &byte, 1, 0);
    io_set_eventfd(&request, file);
    SHOW(submit());
    io_prep_pread(&request, file, &byte, 1, 0);
    request.aio_lio_opcode = 99;
    SHOW(submit());
    SHOW(syscall(SYS_io_getevents, context, 2, 1, 0, 0));
    SHOW(status_of(CHILD(_exit(syscall(SYS_io_getevents, context, 0, 0, 0, 0) == -1 ? errno : 0)), 0));
}

static void batch(int file)
{
    struct iocb all[4], *list[4];
    struct io_event events[8];
    uint64_t count = 0;
    int counter = eventfd(0, 0);
    for (long index = 0; index < 4; index++) {
        io_prep_pwrite(list[index] = all + index, index == 3 ? -1 : file, "x", 1, index);
        io_set_eventfd(all + index, counter);
        all[index].data = (void *)(1L << index);
    }
    SHOW(io_submit(context, 4, list));
    SHOW(io_getevents(context, 3, 8, events, 0));
    SHOW((long)events[0].data + (long)events[1].data + (long)events[2].data);
    SHOW(read(counter, &count, 8) == 8 ? count : 0);
    SHOW(io_getevents(context, 0, 8, events, &no_wait));
    SHOW(io_getevents(context, 1, 8, events, &(struct timespec){0, 1000000}));

    write(counter, &(uint64_t){UINT64_MAX - 1}, 8);
    SHOW(io_submit(context, 2, list));
    SHOW(io_getevents(context, 2, 8, events, 0));
    struct pollfd overflow = {counter, POLLIN | POLLOUT, 0};
    SHOW(poll(&overflow, 1, 0) == 1 ? overflow.revents : -1);
    SHOW(read(counter, &count, 8) == 8 && count == UINT64_MAX);

    int accepted = 0, error;
    io_prep_pwrite(&request, file, "x", 1, 0);
    while ((error = submit()) == 1)
        accepted++;
    printf("%d %d\n", error, accepted >= 8);
    while (accepted--)
        result();
    SHOW(submit());
    SHOW(result());
}

static void handler(int signal)
{
    (void)signal;
}

static void polls(void)
{
    struct io_event event;
    int ends[2], counter = eventfd(0, 0);
    pipe(ends);
    io_prep_poll(&request, ends[0], POLLIN);
    SHOW(submit());
    SHOW(io_getevents(context, 0, 1, &event, &no_wait));
    SHOW(syscall(SYS_io_cancel, context, &request, &event));
    SHOW(result());
    SHOW(syscall(SYS_io_cancel, context, &request, &event));
    io_set_eventfd(&request, counter);
    SHOW(submit());
    pid_t child = CHILD(write(ends[1], "", 1));
    SHOW(poll(&(struct pollfd){counter, POLLIN, 0}, 1, -1));
    SHOW(result() & POLLIN);
    status_of(child, 0);

    sigset_t none;
    sigemptyset(&none);
    signal(SIGUSR1, handler);
    block_signal(SIGUSR1);
    raise(SIGUSR1);
    SHOW(io_pgetevents(context, 1, 1, &event, 0, &none));
}

int main(void)
{
    int file = open("file", O_RDWR | O_CREAT, 0644);
    SHOW(io_setup(8, &context));
    transfers(file);
    refusals(file);
    batch(file);
    polls();
    SHOW(io_destroy(context));
    SHOW(io_destroy(context));
}
