/* Who may trace or read whom, and that a tracer gains nothing from a set-user-id or unreadable program. */
#include "children.h"
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>

static void try_all(pid_t other)
{
    static long word;
    char path[32];
    struct iovec vector = {&word, sizeof word};
    sprintf(path, "/proc/%d/mem", other);
    SHOW(open(path, O_RDONLY) >= 0 ? 0 : -1);
    SHOW(process_vm_readv(other, &vector, 1, &vector, 1, 0));
    SHOW(process_vm_writev(other, &vector, 1, &vector, 1, 0));
    SHOW(syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, other, 0), 1, 0) >= 0 ? 0 : -1);
    unsigned long stack;
    sprintf(path, "/proc/%d/stat", other);
    FILE *file = fopen(path, "r");
    for (int field = 1; field < 28; field++)
        fscanf(file, "%*s");
    SHOW(fscanf(file, "%lu", &stack) == 1 && stack != 0);
    SHOW(ptrace(PTRACE_SEIZE, other, 0, 0));
}

static void try_child(int is_dumpable)
{
    volatile int *is_ready = shared_words();
    pid_t child = CHILD(prctl(PR_SET_DUMPABLE, is_dumpable); *is_ready = 1; pause());
    wait_for_word(is_ready, 1);
    try_all(child);
    kill(child, SIGKILL);
    SHOW(status_of(child, 0));
}

static void run_program(int program, int is_traced)
{
    pid_t child = CHILD(if (is_traced) ptrace(PTRACE_TRACEME); fexecve(program, (char *[]){"id", "id", 0}, environ));
    int status;
    while (WIFSTOPPED(status = status_of(child, 0)))
        ptrace(PTRACE_CONT, child, 0, 0);
    printf("traced %d, root %d\n", is_traced, WEXITSTATUS(status));
    fflush(stdout);
}

static void peek_at(int program)
{
    pid_t child = CHILD(ptrace(PTRACE_TRACEME); fexecve(program, (char *[]){"id", "id", 0}, environ));
    struct user_regs_struct registers;
    status_of(child, 0);
    ptrace(PTRACE_GETREGS, child, 0, &registers);
    SHOW(ptrace(PTRACE_PEEKDATA, child, registers.rsp, 0));
    kill(child, SIGKILL);
    status_of(child, 0);
}

int main(int count, char **words)
{
    if (count > 1 && strcmp(words[1], "id") == 0)
        return geteuid() == 0;
    int copy = creat("id", 0755);
    sendfile(copy, open("/proc/self/exe", O_RDONLY), 0, 1 << 30);
    fchmod(copy, 04755);
    close(copy);
    int program = open("id", O_RDONLY);
    pid_t root = getpid();
    SHOW(status_of(CHILD(become_stranger(); prctl(PR_SET_DUMPABLE, 1); try_all(root); try_child(1); try_child(0);
                         run_program(program, 0); run_program(program, 1)), 0));
    try_child(0);
    for (int i = 0; i < 2; i++) {
        fchmod(program, i ? 0711 : 0755);
        status_of(CHILD(become_stranger(); peek_at(program)), 0);
    }
}
