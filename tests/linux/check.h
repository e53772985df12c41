/*
 * Each program here prints facts about Linux, and must print the same in a guest.
 * It starts in an empty folder that it may write to.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Prints an expression, its value and, if that is -1, the error. Its own value is the expression's. */
#define SHOW(...) show(#__VA_ARGS__, (errno = 0, (long)(__VA_ARGS__)))

static inline long show(const char *expression, long value)
{
    int error = errno;
    if (value == -1)
        printf("%s = -1 %s\n", expression, strerror(error));
    else
        printf("%s = %ld\n", expression, value);
    fflush(stdout);
    errno = error;
    return value;
}
