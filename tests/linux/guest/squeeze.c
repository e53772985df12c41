/*
 * Under --mem=64: a child with 36 MiB and one with 4 sit idle, while a third touches memory until one of the three is
 * killed. The arguments are the oom_score_adj of the first two.
 */
#include "../children.h"

#include <sys/resource.h>

enum { MIB = 1 << 20 };

static volatile int *words;

static char *reserve(void)
{
    return mmap(0, 64 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static pid_t hold(int size, const char *adjustment)
{
    words[0] = 0;
    pid_t child = CHILD({
        if (write(open("/proc/self/oom_score_adj", O_WRONLY), adjustment, strlen(adjustment)) < 0)
            SHOW(errno);
        memset(reserve(), 1, size * MIB);
        words[0] = 1;
        pause();
    });
    wait_for_word(words, 1);
    return child;
}

int main(int count, char **arguments)
{
    (void)count;
    words = shared_words();
    pid_t large = hold(36, arguments[1]), small = hold(4, arguments[2]);
    CHILD(memset(reserve(), 1, 26 * MIB); pause());
    struct rusage usage;
    pid_t victim = wait4(-1, NULL, 0, &usage);
    printf("%s %ld\n", victim == large ? "large" : victim == small ? "small" : "toucher", usage.ru_maxrss >> 10);
    return 0;
}
