/*
 * Threads, and then processes, use pipes, sockets, counters and files at once, and check every byte. One more closes,
 * replaces, truncates and polls what they use. Each draws from a sequence of its own that starts from a fixed seed.
 */
#include "check.h"
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>

enum { WORKERS = 3, MOST_ROUNDS = 30000, LONGEST = 9000, FILE_SIZE = 40000, QUEUES = 3, FILES = 2, VICTIM = 200 };

/* An argument asks for fewer. */
static unsigned rounds = MOST_ROUNDS;

#define NEED(...) ((__VA_ARGS__) ? (void)0 : fail(#__VA_ARGS__, __LINE__))

static void fail(const char *condition, int line)
{
    printf("line %d: not %s (%s)\n", line, condition, strerror(errno));
    fflush(stdout);
    _exit(1);
}

static __thread uint64_t state;

static unsigned draw(unsigned bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

/* Mostly short, so that a buffer that was just emptied will do for the next. */
static size_t draw_length(void)
{
    return 1 + draw(draw(16) ? 64 : LONGEST);
}

/* Never 0, which is what a hole has. */
static unsigned char byte_at(uint64_t offset)
{
    return 1 + (offset * 31 + (offset >> 8)) % 255;
}

static void fill(unsigned char *bytes, size_t length, uint64_t offset)
{
    for (size_t i = 0; i < length; i++)
        bytes[i] = byte_at(offset + i);
}

static int matches(const unsigned char *bytes, size_t length, uint64_t offset, int may_be_holes)
{
    for (size_t i = 0; i < length; i++)
        if (bytes[i] != byte_at(offset + i) && !(may_be_holes && !bytes[i]))
            return 0;
    return 1;
}

/* One of the calls that can do it. */
static ssize_t move(int writes, int descriptor, int is_socket, unsigned char *bytes, size_t length)
{
    size_t cut = draw(length + 1);
    struct iovec vector[] = {{bytes, cut}, {bytes + cut, length - cut}};
    switch (draw(2 + is_socket)) {
    case 0:
        return writes ? write(descriptor, bytes, length) : read(descriptor, bytes, length);
    case 1:
        return writes ? writev(descriptor, vector, 2) : readv(descriptor, vector, 2);
    default:
        return writes ? send(descriptor, bytes, length, MSG_NOSIGNAL) : recv(descriptor, bytes, length, MSG_DONTWAIT);
    }
}

/* A pipe, a stream, or datagrams. */
static void make_queue(int kind, int ends[2])
{
    int type = (kind == 1 ? SOCK_STREAM : SOCK_DGRAM) | SOCK_NONBLOCK;
    NEED((kind == 0 ? pipe2(ends, O_NONBLOCK) : socketpair(AF_UNIX, type, 0, ends)) == 0);
}

/* On the disk, or in memory. */
static int make_file(int kind, off_t size)
{
    char name[] = "fileXXXXXX";
    int file = kind == 0 ? mkstemp(name) : memfd_create(name, 0);
    NEED(file >= 0 && (kind != 0 || unlink(name) == 0));
    static const char zeroes[4096];
    for (off_t done = 0; done < size; done += sizeof zeroes)
        NEED(pwrite(file, zeroes, sizeof zeroes, done) == sizeof zeroes);
    NEED(ftruncate(file, size) == 0);
    return file;
}

struct record {
    uint32_t writer, number;
    unsigned char bytes[56];
};

static struct record make_record(int writer, int number)
{
    struct record record = {writer, number, {0}};
    fill(record.bytes, sizeof record.bytes, writer * rounds + number);
    return record;
}

/* What all of them use. */
static int queues[QUEUES][2], logs[FILES], shrinking[FILES], counter;
static struct {
    /* How often each record has been read, from each queue and then from each log. */
    atomic_uchar seen[QUEUES + FILES][WORKERS][MOST_ROUNDS];
    int sent[QUEUES][WORKERS];
    atomic_long counted;
    atomic_int finished;
    pthread_barrier_t barrier;
} *all;

/* False if there is none. A reader meets each writer's records in their order. */
static int take_record(int descriptor, int place, long latest[WORKERS])
{
    struct record record;
    ssize_t count = move(0, descriptor, place == 1 || place == 2, (void *)&record, sizeof record);
    if (place < QUEUES ? count == -1 && errno == EAGAIN : count == 0)
        return 0;
    NEED(count == sizeof record && record.writer < WORKERS && record.number < rounds);
    NEED(matches(record.bytes, sizeof record.bytes, record.writer * rounds + record.number, 0));
    NEED(record.number >= latest[record.writer]);
    latest[record.writer] = record.number + 1;
    all->seen[place][record.writer][record.number]++;
    return 1;
}

static void use_what_is_shared(int me)
{
    long latest[QUEUES + FILES][WORKERS] = {0};
    unsigned char bytes[LONGEST];
    for (unsigned round = 0; round < rounds; round++) {
        int kind = round / 500 % QUEUES, *sent = &all->sent[kind][me];
        struct record record = make_record(me, *sent);
        ssize_t count = move(1, queues[kind][1], kind != 0, (void *)&record, sizeof record);
        NEED(count == sizeof record || (count == -1 && errno == EAGAIN));
        *sent += count > 0;
        take_record(queues[kind][0], kind, latest[kind]);

        record = make_record(me, round);
        for (int log = 0; log < FILES; log++)
            NEED(move(1, logs[log], 0, (void *)&record, sizeof record) == sizeof record);

        eventfd_t taken;
        NEED(eventfd_write(counter, 3) == 0);
        if (eventfd_read(counter, &taken) == 0)
            all->counted += taken;

        size_t length = draw_length(), offset = draw(FILE_SIZE);
        fill(bytes, length, offset);
        NEED(pwrite(shrinking[draw(FILES)], bytes, length, offset) == (ssize_t)length);
        offset = draw(FILE_SIZE);
        count = pread(draw(2) ? VICTIM : shrinking[draw(FILES)], bytes, length, offset);
        NEED(count == -1 ? errno == EBADF : matches(bytes, count, offset, 1));
    }
    if (pthread_barrier_wait(&all->barrier) == PTHREAD_BARRIER_SERIAL_THREAD)
        for (int log = 0; log < FILES; log++)
            NEED(lseek(logs[log], 0, SEEK_CUR) == (off_t)(WORKERS * rounds * sizeof(struct record)) &&
                 lseek(logs[log], 0, SEEK_SET) == 0);
    pthread_barrier_wait(&all->barrier);
    for (int place = 0; place < QUEUES + FILES; place++)
        while (take_record(place < QUEUES ? queues[place][0] : logs[place - QUEUES], place, latest[place])) {}
}

/* Now and then the buffer's pages have never been touched, so that a copy faults on its way. */
static unsigned char *draw_buffer(unsigned char *usual, unsigned char *other)
{
    if (draw(200))
        return usual;
    NEED(madvise(other + 4096, LONGEST, MADV_DONTNEED) == 0);
    return other + 4096 - draw(32);
}

static void use_own_queue(int kind, unsigned char *other)
{
    int ends[2];
    make_queue(kind, ends);
    unsigned char usual[LONGEST];
    uint64_t written = 0, taken = 0;
    for (unsigned round = 0; round < rounds; round++) {
        size_t length = draw_length();
        fill(usual, length, written);
        NEED(move(1, ends[1], kind != 0, usual, length) == (ssize_t)length);
        written += length;
        while (written - taken > (kind == 2 || draw(4) ? 0 : 100)) {
            unsigned char *bytes = draw_buffer(usual, other);
            size_t room = draw_length(), left = written - taken, wanted = room < left ? room : left;
            NEED(move(0, ends[0], kind != 0, bytes, room) == (ssize_t)wanted && matches(bytes, wanted, taken, 0));
            taken += kind == 2 ? left : wanted;
        }
        if (written == taken && !draw(8))
            NEED(read(ends[0], usual, 1) == -1 && errno == EAGAIN);
    }
    close(ends[0]);
    close(ends[1]);
}

/* Linux may deliver a segment a little later, so a read may be short. */
static void use_own_connection(unsigned char *other)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), ends[2] = {socket(AF_INET, SOCK_STREAM, 0)};
    NEED(bind(listener, &address, size) == 0 && listen(listener, 1) == 0 && getsockname(listener, &address, &size) == 0);
    NEED(connect(ends[0], &address, size) == 0 && (ends[1] = accept(listener, NULL, NULL)) >= 0);
    for (int end = 0; end < 2; end++)
        NEED(setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    unsigned char usual[LONGEST];
    uint64_t written[2] = {0}, taken[2] = {0};
    for (unsigned round = 0; round < rounds; round++) {
        int end = draw(2);
        size_t length = draw_length();
        fill(usual, length, written[end]);
        NEED(move(1, ends[end], 1, usual, length) == (ssize_t)length);
        written[end] += length;
        while (written[end] - taken[end] > (draw(4) ? 0 : 100)) {
            unsigned char *bytes = draw_buffer(usual, other);
            ssize_t count = move(0, ends[!end], 0, bytes, draw_length());
            NEED(count > 0 && matches(bytes, count, taken[end], 0));
            taken[end] += count;
        }
    }
    NEED(shutdown(ends[0], SHUT_WR) == 0);
    NEED(recv(ends[1], usual, LONGEST, MSG_WAITALL) == (ssize_t)(written[0] - taken[0]));
    close(listener);
    close(ends[0]);
    close(ends[1]);
}

static void use_own_file(int kind, unsigned char *other)
{
    int file = make_file(kind, FILE_SIZE);
    unsigned char usual[LONGEST], expected[FILE_SIZE + LONGEST] = {0};
    size_t size = FILE_SIZE;
    for (unsigned round = 0; round < rounds; round++) {
        size_t length = draw_length(), offset = draw(FILE_SIZE);
        unsigned char *bytes = draw_buffer(usual, other);
        int at_position = draw(2);
        if (at_position)
            NEED(lseek(file, offset, SEEK_SET) == (off_t)offset);
        if (draw(2)) {
            fill(bytes, length, round);
            NEED((at_position ? move(1, file, 0, bytes, length) : pwrite(file, bytes, length, offset)) == (long)length);
            memcpy(expected + offset, bytes, length);
            size = offset + length > size ? offset + length : size;
        } else {
            ssize_t count = at_position ? move(0, file, 0, bytes, length) : pread(file, bytes, length, offset);
            length = offset + length > size ? size - offset : length;
            NEED(count == (ssize_t)length && memcmp(bytes, expected + offset, length) == 0);
        }
        if (at_position)
            NEED(lseek(file, 0, SEEK_CUR) == (off_t)(offset + length));
    }
    close(file);
}

static void *work(void *argument)
{
    int me = (long)argument;
    state = 17 + me;
    unsigned char *other = mmap(NULL, 4096 + LONGEST, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int kind = 0; kind < QUEUES; kind++)
        use_own_queue(kind, other);
    for (int kind = 0; kind < FILES; kind++)
        use_own_file(kind, other);
    use_own_connection(other);
    pthread_barrier_wait(&all->barrier);
    use_what_is_shared(me);
    all->finished++;
    return NULL;
}

static void disturb(void)
{
    int watcher = epoll_create1(0);
    while (all->finished < WORKERS) {
        int *ends = queues[draw(QUEUES)], file = shrinking[draw(FILES)], copy;
        struct epoll_event event = {.events = EPOLLIN | (draw(2) ? EPOLLET : 0)};
        struct stat status;
        switch (draw(6)) {
        case 0:
            close(VICTIM);
            break;
        case 1:
            NEED(dup2(file, VICTIM) == VICTIM);
            break;
        case 2:
            NEED(ftruncate(file, draw(FILE_SIZE)) == 0 && fstat(logs[draw(FILES)], &status) == 0);
            break;
        case 3:
            NEED((copy = dup(ends[0])) >= 0 && dup2(copy, ends[0]) == ends[0] && close(copy) == 0);
            break;
        case 4:
            NEED(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, 1) >= 0 || errno == EINTR);
            break;
        default:
            NEED(epoll_ctl(watcher, EPOLL_CTL_ADD, ends[0], &event) == 0);
            NEED(epoll_wait(watcher, &event, 1, 1) >= 0 || errno == EINTR);
            usleep(100);
            NEED(epoll_ctl(watcher, EPOLL_CTL_DEL, ends[0], NULL) == 0);
        }
        usleep(100);
    }
    close(watcher);
}

static void run(int as_processes)
{
    all = mmap(NULL, sizeof *all, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&all->barrier, &shared, WORKERS);
    for (int kind = 0; kind < QUEUES; kind++)
        make_queue(kind, queues[kind]);
    for (int kind = 0; kind < FILES; kind++) {
        logs[kind] = make_file(kind, WORKERS * rounds * sizeof(struct record));
        shrinking[kind] = make_file(kind, FILE_SIZE);
    }
    counter = eventfd(0, EFD_NONBLOCK);

    pthread_t threads[WORKERS];
    for (long me = 0; me < WORKERS; me++)
        if (!as_processes)
            NEED(pthread_create(&threads[me], NULL, work, (void *)me) == 0);
        else if (fork() == 0)
            _exit(work((void *)me) != NULL);
    disturb();
    for (int me = 0, status; me < WORKERS; me++)
        NEED(as_processes ? wait(&status) > 0 && status == 0 : pthread_join(threads[me], NULL) == 0);

    long wrong = 0;
    for (int place = 0; place < QUEUES + FILES; place++)
        for (int writer = 0; writer < WORKERS; writer++)
            for (int number = 0; number < (int)rounds; number++)
                wrong += all->seen[place][writer][number] != (place >= QUEUES || number < all->sent[place][writer]);
    printf("%s: %ld records lost or repeated, counted to %ld\n", as_processes ? "processes" : "threads", wrong,
           (long)all->counted);
    fflush(stdout);
}

/* The others would wait for it for ever. */
static void on_child(int signal, siginfo_t *child, void *context)
{
    (void)signal, (void)context;
    if (child->si_status != 0)
        _exit(1);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        rounds = atoi(argv[1]);
    NEED(rounds > 0 && rounds <= MOST_ROUNDS);
    sigaction(SIGCHLD, &(struct sigaction){.sa_sigaction = on_child, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    run(0);
    run(1);
}
