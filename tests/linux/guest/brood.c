/*
 * brood limit     forks until that fails, twice over, and prints how often it didn't and why it did.
 * brood spin      leaves children, an orphan among them, that spin, and waits for the end of its input.
 * brood blocked   has a child that is blocked in a write to a pipe, and prints what follows from its death.
 */
#include "../children.h"
#include <sys/ioctl.h>

static void spin(volatile int *started)
{
    __sync_fetch_and_add(started, 1);
    for (;;)
        continue;
}

int main(int count, char **words)
{
    static char bytes[100000];
    volatile int *started = shared_words();
    if (count != 2)
        return 2;
    if (!strcmp(words[1], "limit")) {
        for (int round = 0, children = 0; round < 2; round++, children = 0) {
            while (CHILD(pause()) > 0)
                children++;
            printf("%d %s\n", children, strerror(errno));
            kill(-1, SIGKILL);
            while (wait(0) > 0)
                continue;
        }
    } else if (!strcmp(words[1], "spin")) {
        CHILD(spin(started));
        status_of(CHILD(setsid(), CHILD(spin(started))), 0);
        wait_for_word(started, 2);
        dprintf(1, "ready\n");
        read(0, bytes, 1);
        return 3;
    } else {
        int ends[2], unread = 0, total = 0;
        pipe(ends);
        pid_t child = CHILD(write(ends[1], bytes, sizeof bytes));
        close(ends[1]);
        while (ioctl(ends[0], FIONREAD, &unread) == 0 && unread == 0)
            usleep(100);
        dprintf(1, "ready\n");
        SHOW(status_of(child, 0));
        while ((unread = read(ends[0], bytes, sizeof bytes)) > 0)
            total += unread;
        SHOW(total);
    }
    return 0;
}
