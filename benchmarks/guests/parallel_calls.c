/*
 * parallel_calls threads|processes SECONDS pipe|unix|tcp|FOLDER
 * Prints the calls a second of one worker, and then of two. Each writes 1 KiB to its own channel and reads it back.
 */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

enum { MESSAGE = 1024, FILE_SIZE = 256 * MESSAGE, TURNS_BETWEEN_LOOKS = 16 };

struct channel {
    int out, in;
    char path[4096];
};

static const char *kind;
/* Both workers count the calls between the same two moments, so that taking turns on one core gains nothing. */
static double begin, end;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void connect_on_loopback(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    MUST(bind(listener, &address, length) == 0 && listen(listener, 1) == 0);
    MUST(getsockname(listener, &address, &length) == 0);
    MUST(connect(ends[1] = socket(AF_INET, SOCK_STREAM, 0), &address, length) == 0);
    MUST(setsockopt(ends[1], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    MUST((ends[0] = accept(listener, NULL, NULL)) >= 0);
    close(listener);
}

static void open_channel(struct channel *channel)
{
    int ends[2];
    if (!strcmp(kind, "pipe")) {
        MUST(pipe(ends) == 0);
    } else if (!strcmp(kind, "unix")) {
        MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    } else if (!strcmp(kind, "tcp")) {
        connect_on_loopback(ends);
    } else {
        snprintf(channel->path, sizeof channel->path, "%s/calls-XXXXXX", kind);
        MUST((ends[0] = ends[1] = mkstemp(channel->path)) >= 0);
    }
    channel->in = ends[0];
    channel->out = ends[1];
}

static void write_and_read(const struct channel *channel, long *message, long turn)
{
    long received[MESSAGE / sizeof(long)];
    off_t offset = turn * MESSAGE % FILE_SIZE;
    message[0] = turn;
    if (channel->path[0])
        MUST(pwrite(channel->out, message, MESSAGE, offset) == MESSAGE &&
             pread(channel->in, received, MESSAGE, offset) == MESSAGE);
    else
        MUST(write(channel->out, message, MESSAGE) == MESSAGE && read(channel->in, received, MESSAGE) == MESSAGE);
    MUST(received[0] == turn);
}

static void *work(void *calls)
{
    struct channel channel = {0};
    long message[MESSAGE / sizeof(long)] = {0}, turn = 0, counted = 0;
    open_channel(&channel);
    for (double time; (time = now()) < end; counted += time >= begin ? 2 * TURNS_BETWEEN_LOOKS : 0)
        for (int i = 0; i < TURNS_BETWEEN_LOOKS; i++)
            write_and_read(&channel, message, ++turn);
    MUST(!channel.path[0] || unlink(channel.path) == 0);
    *(long *)calls = counted;
    return NULL;
}

/* The calls before `begin` make the file, and give a runtime the time to patch them and to find a second core. */
static void schedule(double seconds)
{
    begin = now() + seconds / 3;
    end = begin + seconds;
}

int main(int count, char **words)
{
    if (count != 4)
        return 2;
    double seconds = atof(words[2]);
    long *calls = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    MUST(calls != MAP_FAILED);
    kind = words[3];
    schedule(seconds);
    work(&calls[0]);

    /* A runtime may serve calls another way once there is a second process. The better of the two rates counts. */
    int gate[2];
    MUST(pipe(gate) == 0);
    pid_t sleeper = fork();
    if (sleeper == 0)
        _exit(read(gate[0], gate, 1) != 1);
    schedule(seconds);
    work(&calls[3]);
    MUST(write(gate[1], "", 1) == 1 && wait(NULL) == sleeper);

    schedule(seconds);
    if (!strcmp(words[1], "threads")) {
        pthread_t other;
        MUST(pthread_create(&other, NULL, work, &calls[1]) == 0);
        work(&calls[2]);
        pthread_join(other, NULL);
    } else {
        int status;
        if (fork() == 0)
            _exit(work(&calls[1]) != NULL);
        work(&calls[2]);
        MUST(wait(&status) > 0 && status == 0);
    }
    printf("%f %f\n", (calls[0] > calls[3] ? calls[0] : calls[3]) / seconds, (calls[1] + calls[2]) / seconds);
    return 0;
}
