/* A process and its nice child compute until the first has had 0.4 s. Prints the child's time in thousandths of that. */
#include "../children.h"
#include <sys/resource.h>
#include <time.h>

static long microseconds(void)
{
    struct timespec now;
    for (volatile int turn = 0; turn < 100000; turn++) {
    }
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int main(int count, char **words)
{
    volatile int *childs = shared_words();
    pid_t child = CHILD(nice(atoi(words[count - 1])); for (;;) *childs = microseconds());
    while (microseconds() < 400000) {
    }
    printf("%d\n", *childs / 400);
    kill(child, SIGKILL);
}
