/* Which CPUs a thread may run on. Their numbers and count differ between Linux and a guest, so none is printed. */
#include "children.h"
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>

static cpu_set_t all, last;
static int last_cpu;

static int has(pid_t thread, const cpu_set_t *wanted)
{
    cpu_set_t set;
    return sched_getaffinity(thread, sizeof set, &set) == 0 && CPU_EQUAL(&set, wanted);
}

static int cpu_in_stat(void)
{
    int cpu = -1;
    FILE *file = fopen("/proc/thread-self/stat", "r");
    for (int field = 1; field < 39; field++)
        fscanf(file, "%*s");
    fscanf(file, "%d", &cpu);
    fclose(file);
    return cpu;
}

static int status_lists_only(int cpu)
{
    char line[4096], wanted[64];
    int is_found = 0;
    snprintf(wanted, sizeof wanted, "Cpus_allowed_list:\t%d\n", cpu);
    FILE *file = fopen("/proc/thread-self/status", "r");
    while (fgets(line, sizeof line, file))
        is_found |= strcmp(line, wanted) == 0;
    fclose(file);
    return is_found;
}

static void *inherit_and_widen(void *main_thread)
{
    SHOW(has(0, &last));
    SHOW(sched_getcpu() == last_cpu);
    SHOW(sched_setaffinity(0, sizeof all, &all));
    SHOW(has(0, &all) && has(*(pid_t *)main_thread, &last));
    return NULL;
}

static void bad_requests(void)
{
    cpu_set_t set = {0};
    SHOW(syscall(SYS_sched_getaffinity, 0, 0, &set));
    SHOW(syscall(SYS_sched_getaffinity, 0, sizeof set - 4, &set));
    SHOW(syscall(SYS_sched_getaffinity, 0, sizeof set, NULL));
    SHOW(syscall(SYS_sched_getaffinity, -1, sizeof set, &set));
    SHOW(syscall(SYS_sched_setaffinity, 0, sizeof set, &set));
    SHOW(syscall(SYS_sched_setaffinity, 0, 0, &all));
    SHOW(syscall(SYS_sched_setaffinity, -1, sizeof set, NULL));
    SHOW(syscall(SYS_sched_setaffinity, -1, sizeof set, &set));
    CPU_SET(CPU_SETSIZE - 1, &set);
    SHOW(sched_setaffinity(0, sizeof set, &set));
    SHOW(has(0, &all));
    pid_t parent = getpid();
    status_of(CHILD(become_stranger(); SHOW(has(parent, &all)); SHOW(sched_setaffinity(parent, sizeof all, &all))), 0);
}

int main(int count, char **words)
{
    if (count > 1)
        return sched_getaffinity(0, sizeof all, &all), CPU_COUNT(&all);
    SHOW(syscall(SYS_sched_getaffinity, 0, sizeof all, &all) % 8);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        last_cpu = CPU_ISSET(cpu, &all) ? cpu : last_cpu;
    CPU_SET(last_cpu, &last);
    SHOW(CPU_COUNT(&all) <= sysconf(_SC_NPROCESSORS_ONLN) && last_cpu < sysconf(_SC_NPROCESSORS_CONF));
    bad_requests();

    /* A CPU that isn't there is dropped, and a mask may end at any byte. */
    cpu_set_t more = last;
    CPU_SET(CPU_SETSIZE - 1, &more);
    SHOW(sched_setaffinity(0, sizeof more, &more) == 0 && has(0, &last));
    SHOW(sched_setaffinity(0, last_cpu / 8 + 1, &all) == 0 && has(0, &all));

    SHOW(sched_setaffinity(0, sizeof last, &last));
    SHOW(sched_getcpu() == last_cpu && cpu_in_stat() == last_cpu);
    SHOW(status_lists_only(last_cpu));
    pthread_t thread;
    pid_t own = getpid();
    pthread_create(&thread, NULL, inherit_and_widen, &own);
    pthread_join(thread, NULL);
    SHOW(WEXITSTATUS(status_of(CHILD(execl("/proc/self/exe", words[0], "count", NULL)), 0)));

    pid_t child = CHILD(pause());
    SHOW(sched_setaffinity(child, sizeof all, &all) == 0 && has(child, &all) && has(0, &last));
    kill(child, SIGKILL);
}
