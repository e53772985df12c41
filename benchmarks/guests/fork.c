/* fork fork|spawn|pipe COUNT: prints the microseconds that each takes. */
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static char *self;
static int there[2], back[2];

static void await(pid_t child)
{
    int status;
    if (child < 0 || waitpid(child, &status, 0) != child || status != 7 << 8)
        exit(1);
}

static void fork_once(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(7);
    await(child);
}

static void spawn_once(void)
{
    pid_t child;
    await(posix_spawn(&child, self, NULL, NULL, (char *[]){self, NULL}, (char *[]){NULL}) == 0 ? child : -1);
}

static void round_trip(void)
{
    static long sent[8];
    long received[8];
    sent[0]++;
    if (write(there[1], sent, 64) != 64 || read(back[0], received, 64) != 64 || received[0] != sent[0])
        exit(1);
}

static void start_echo(void)
{
    char message[64];
    if (pipe(there) != 0 || pipe(back) != 0)
        exit(1);
    if (fork() == 0) {
        close(there[1]);
        while (read(there[0], message, 64) == 64 && write(back[1], message, 64) == 64)
            continue;
        _exit(0);
    }
    close(back[1]);
}

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

int main(int count, char **words)
{
    if (count != 3)
        return 7;
    self = words[0];
    void (*once)(void) = !strcmp(words[1], "fork") ? fork_once : !strcmp(words[1], "spawn") ? spawn_once : round_trip;
    if (once == round_trip)
        start_echo();
    long turns = atol(words[2]);
    for (long turn = 0; turn < turns / 10; turn++)
        once();
    double start = microseconds();
    for (long turn = 0; turn < turns; turn++)
        once();
    printf("%f\n", (microseconds() - start) / turns);
    return 0;
}
