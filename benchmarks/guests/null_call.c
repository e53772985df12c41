/* Prints the nanoseconds that getppid takes, through the C library. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int count, char **words)
{
    long calls = atol(words[count - 1]);
    double start = now();
    for (long i = 0; i < calls; i++)
        getppid();
    printf("%f\n", (now() - start) / calls);
}
