/*
 * storm inside COUNT   kills that many of its workers, one after another, and ends.
 * storm outside        only replaces those that die, and says so, until its input ends.
 *
 * The workers are busy in the working folder, or blocked in calls. A death counts once the worker's pipe has reached
 * its end and its lock is free, so whatever a dead worker keeps open makes this hang.
 */
#include "../children.h"
#include <poll.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>

enum { WORKERS = 6 };
static struct { pid_t id; int life; } workers[WORKERS];
static char bytes[300000];

static void need(long result, const char *what)
{
    if (result < 0) {
        perror(what);
        exit(1);
    }
}

static void use_files(int number)
{
    char folder[32];
    sprintf(folder, "worker%d", number);
    mkdir(folder, 0700);
    need(chdir(folder), "chdir");
    for (unsigned turn = getpid();; turn++) {
        char name[32];
        sprintf(name, "file%u", turn % 7);
        int file = open("new", O_WRONLY | O_CREAT | O_TRUNC, 0600);
        need(write(file, bytes, turn * 7919 % 40000), "write");
        need(turn % 3 ? 0 : fsync(file), "fsync");
        need(rename("new", name), "rename");
        need(turn % 5 ? 0 : unlink(name), "unlink");
        close(file);
    }
}

static void *fill(void *life)
{
    write((long)life, bytes, sizeof bytes);
    return 0;
}

static void work(int number, int life)
{
    pthread_t thread;
    /* This one stays in a call that holds the pipe. */
    pthread_create(&thread, 0, fill, (void *)(long)life);
    if (number < 3)
        use_files(number);
    for (volatile long turn = 0; number == 3; turn++)
        continue;
    while (number == 4)
        usleep(100);
    pause();
}

static void start(int number)
{
    char name[32];
    int ends[2];
    sprintf(name, "lock%d", number);
    int lock = open(name, O_RDWR | O_CREAT, 0600);
    need(flock(lock, LOCK_EX), "flock");
    need(pipe(ends), "pipe");
    need(workers[number].id = CHILD(work(number, ends[1])), "fork");
    workers[number].life = ends[0];
    close(ends[1]);
    close(lock);
}

static void replace(pid_t dead, int status)
{
    for (int number = 0; number < WORKERS; number++) {
        if (workers[number].id != dead)
            continue;
        need(status == SIGKILL ? 0 : -1, "a worker ended by itself");
        while (read(workers[number].life, bytes, sizeof bytes) > 0)
            continue;
        close(workers[number].life);
        start(number);
    }
}

int main(int count, char **words)
{
    for (int number = 0; number < WORKERS; number++)
        start(number);
    for (int kills = count > 2 ? atoi(words[2]) : 0; kills > 0; kills--) {
        pid_t victim = workers[rand() % WORKERS].id;
        usleep(rand() % 3000);
        kill(victim, SIGKILL);
        replace(victim, status_of(victim, 0));
    }
    dprintf(1, "ready\n");
    while (count == 2 && poll(&(struct pollfd){0, POLLIN, 0}, 1, 2) == 0) {
        int status;
        pid_t dead = waitpid(-1, &status, WNOHANG);
        if (dead > 0) {
            replace(dead, status);
            dprintf(1, "replaced\n");
        }
    }
    return 0;
}
