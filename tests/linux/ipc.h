/* For programs that use System V's objects. Each is removed again: natively, they are the host's. */
#include "children.h"
#include <sys/ipc.h>
#include <sys/time.h>

static inline void do_nothing(int signal)
{
    (void)signal;
}

/* From now on a handler runs every few milliseconds, or no longer does. It asks for calls to be restarted. */
static inline void keep_interrupting(int is_on)
{
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, is_on ? 5000 : 0}}, NULL);
}

/* Prints the head of a table in /proc/sysvipc, and these characters of the object's row. */
static inline void show_row(const char *path, int id, int from, int length)
{
    char line[256];
    FILE *file = fopen(path, "r");
    fputs(fgets(line, sizeof line, file), stdout);
    while (fgets(line, sizeof line, file))
        if (atoi(line + 11) == id)
            printf("%zu: %.*s\n", strlen(line), length, line + from);
    fclose(file);
}
