/* Executes itself: from a second thread, through a script, and through a descriptor. */
#include "check.h"
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/syscall.h>

static char self[4096];

static const char *make(const char *name, int mode, const char *format)
{
    int file = open(name, O_WRONLY | O_CREAT, mode);
    dprintf(file, format, self);
    close(file);
    return name;
}

static int execute(const char *path, char *argument)
{
    return execve(path, (char *[]){"name", argument, NULL}, (char *[]){"A=1", "B=two words", NULL});
}

static void *from_thread(void *unused)
{
    execute(self, "thread");
    return unused;
}

static void failures(void)
{
    static char huge[200000];
    SHOW(execute("missing", NULL));
    SHOW(execute(".", NULL));
    SHOW(execute(make("plain", 0644, "#!%s\n"), NULL));
    SHOW(execute(make("text", 0755, "echo %s\n"), NULL));
    SHOW(execute(make("short", 0755, "\177ELF\2\1%s"), NULL));
    SHOW(execute(make("lost", 0755, "#!%s.lost\n"), NULL));
    SHOW(execute(make("loop", 0755, "#!./loop %s\n"), NULL));
    SHOW(execute(self, memset(huge, 'x', sizeof huge - 1)));
    SHOW(execute(self, (char *)8));
}

int main(int count, char **arguments, char **environment)
{
    readlink("/proc/self/exe", self, sizeof self);
    if (count == 1) {
        SHOW(getauxval(AT_PAGESZ));
        SHOW(getauxval(AT_SYSINFO_EHDR) && getauxval(AT_RANDOM) && getauxval(AT_UID) == getuid());
        failures();
        dup2(1, 10);
        dup3(1, 11, O_CLOEXEC);
        signal(SIGUSR1, SIG_IGN);
        signal(SIGUSR2, exit);
        pthread_t thread;
        pthread_create(&thread, NULL, from_thread, NULL);
        for (;;)
            pause();
    }
    for (int i = 0; i < count; i++)
        printf("argument %s\n", arguments[i]);
    while (*environment)
        puts(*environment++);
    if (!strcmp(arguments[1], "thread")) {
        SHOW(syscall(SYS_gettid) == getpid());
        SHOW(fcntl(10, F_GETFD));
        SHOW(fcntl(11, F_GETFD));
        SHOW(signal(SIGUSR1, SIG_DFL) == SIG_IGN && signal(SIGUSR2, SIG_DFL) == SIG_DFL);
        SHOW(execute(make("./script", 0755, "#! %s  one word \n"), "last"));
    } else if (!strcmp(arguments[1], "one word")) {
        SHOW(puts((char *)getauxval(AT_EXECFN)) >= 0);
        SHOW(fexecve(open(self, O_RDONLY | O_CLOEXEC), (char *[]){"name", "descriptor", NULL}, (char *[]){NULL}));
    }
}
