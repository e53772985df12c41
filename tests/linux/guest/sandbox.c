/* Sandboxed children, hostile ones among them. The first argument names what to try; the test judges what is printed. */
#include "../check.h"

#include "../../../libos/include/nabla_sandbox.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/shm.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

enum { PAGE = 4096 };

static char *self;

static const char *outcome(long result)
{
    return result < 0 ? strerrorname_np(errno) : "ok";
}

#define TRY(what, ...) dprintf(1, "%s: %s\n", what, outcome(__VA_ARGS__))

/* Runs the statement in the child of that fork, and says so if a signal ends it. */
#define IN_CHILD(forked, ...)                                                                                          \
    do {                                                                                                               \
        int status;                                                                                                    \
        pid_t child = forked;                                                                                          \
        if (child == 0) {                                                                                              \
            __VA_ARGS__;                                                                                               \
            _exit(0);                                                                                                  \
        }                                                                                                              \
        if (child < 0 || waitpid(child, &status, 0) < 0)                                                               \
            TRY("fork", -1);                                                                                           \
        else if (WIFSIGNALED(status))                                                                                  \
            dprintf(1, "killed: %s\n", sigabbrev_np(WTERMSIG(status)));                                                \
    } while (0)

static struct nabla_sandbox denying(const char *calls)
{
    struct nabla_sandbox sandbox = {0};
    if (nabla_sandbox_deny(&sandbox, calls) != 0)
        exit(1);
    return sandbox;
}

static char *map(size_t size, int sharing, char fill)
{
    return memset(mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0), fill, size);
}

/* The byte there, or ! if it isn't mapped. The library OS reads it, and the processor too where it can. */
static char peek(const volatile char *address)
{
    int ends[2];
    pipe(ends);
    int is_mapped = write(ends[1], (const char *)address, 1) == 1;
    close(ends[0]), close(ends[1]);
    return !is_mapped ? '!' : *address ? *address : '0';
}

static void *try_socket(void *what)
{
    TRY((char *)what, socket(AF_UNIX, SOCK_STREAM, 0));
    return NULL;
}

static void try_to_shed(void)
{
    pthread_t thread;
    struct nabla_sandbox empty = {0}, more = denying("getppid");
    try_socket("child");
    /* Often enough for the site to be patched. */
    int refused = 0;
    for (int i = 0; i < 1000; i++)
        refused += syscall(SYS_socket, AF_UNIX, SOCK_STREAM, 0) < 0;
    dprintf(1, "refused: %d\n", refused);
    TRY("high bits", syscall(SYS_socket | 1l << 32, AF_UNIX, SOCK_STREAM, 0));
    TRY("x32", syscall(SYS_socket | 1 << 30, AF_UNIX, SOCK_STREAM, 0));
    pthread_create(&thread, NULL, try_socket, "thread"), pthread_join(thread, NULL);
    IN_CHILD(fork(), try_socket("grandchild"));
    IN_CHILD(nabla_sandbox_fork(&empty), try_socket("emptier"));
    IN_CHILD(nabla_sandbox_fork(&more), try_socket("stricter"), TRY("added", syscall(SYS_getppid)));
    TRY("not added", syscall(SYS_getppid));
    if (vfork() == 0)
        _exit(execl(self, self, "socket", "vfork and exec", NULL));
    wait(NULL);
    execl(self, self, "socket", "exec", NULL);
}

static void check_memory(void)
{
    char *copy = map(PAGE, MAP_PRIVATE, 'c'), *zeroes = map(4 * PAGE, MAP_PRIVATE, 'z');
    char *nothing = map(PAGE, MAP_PRIVATE, 'n'), *shared = map(3 * PAGE, MAP_SHARED, 's');
    struct nabla_memory memory[] = {
        {copy, PAGE, NABLA_MEMORY_COPY},
        {zeroes + 10, 3 * PAGE, NABLA_MEMORY_ZEROES},
        {nothing, 1, NABLA_MEMORY_NOTHING},
        {shared + PAGE, 1, NABLA_MEMORY_SHARE},
    };
    struct nabla_sandbox sandbox = {.memory = memory, .memory_count = 4};
    char *places[] = {copy,    zeroes + 9, zeroes + 10,   zeroes + 2 * PAGE, zeroes + 3 * PAGE + 9, zeroes + 3 * PAGE + 10,
                      nothing, shared,     shared + PAGE, shared + 2 * PAGE};
    char seen[11] = "";
#define LOOK(who)                                                                                                      \
    for (int i = 0; i < 10; i++)                                                                                       \
        seen[i] = peek(places[i]);                                                                                     \
    dprintf(1, who ": %s\n", seen)
    IN_CHILD(nabla_sandbox_fork(&sandbox), LOOK("child"), *copy = 'C', shared[PAGE] = 'S'; *(volatile char *)nothing);
    LOOK("parent");

    struct nabla_memory mistakes[] = {
        {copy, PAGE, NABLA_MEMORY_SHARE},   {shared, 1, NABLA_MEMORY_COPY},         {shared, 1, NABLA_MEMORY_ZEROES},
        {copy + 1, 1, NABLA_MEMORY_NOTHING}, {"constant", 1, NABLA_MEMORY_ZEROES},   {copy, PAGE, 0},
        {NULL, PAGE, NABLA_MEMORY_NOTHING}, {copy, UINT64_MAX, NABLA_MEMORY_NOTHING}};
    dprintf(1, "mistakes:");
    for (size_t i = 0; i < sizeof mistakes / sizeof *mistakes; i++)
        dprintf(1, " %s", outcome(nabla_sandbox_fork(&(struct nabla_sandbox){.memory = &mistakes[i], .memory_count = 1})));
    dprintf(1, "\n");
    TRY("too many", nabla_sandbox_fork(&(struct nabla_sandbox){.memory = memory, .memory_count = 1025}));
    TRY("misspelt", nabla_sandbox_deny(&sandbox, "read,opne"));
    if (vfork() == 0)
        _exit(nabla_sandbox_enter(&sandbox) != 0);
    dprintf(1, "after vfork: %c\n", peek(nothing));
}

static void regain(void)
{
    int file = memfd_create("file", 0), segment = shmget(IPC_PRIVATE, PAGE, 0600);
    int queue = msgget(IPC_PRIVATE, 0600);
    ftruncate(file, 2 * PAGE);
    char *kept = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0);
    close(file);
    struct nabla_sandbox sandbox = denying("@open");
    sandbox.memory = &(struct nabla_memory){kept, PAGE, NABLA_MEMORY_SHARE}, sandbox.memory_count = 1;
    IN_CHILD(nabla_sandbox_fork(&sandbox), TRY("attach", (long)shmat(segment, NULL, 0));
             TRY("look at a queue", msgctl(queue, IPC_STAT, &(struct msqid_ds){0}));
             TRY("grow", (long)mremap(kept, PAGE, 2 * PAGE, MREMAP_MAYMOVE)));
    TRY("parent attaches", (long)shmat(segment, NULL, 0));
    TRY("parent grows", (long)mremap(kept, PAGE, 2 * PAGE, MREMAP_MAYMOVE));

    /* This child may open files, but anonymous memory has no name. */
    kept = mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    sandbox = (struct nabla_sandbox){.memory = &(struct nabla_memory){kept, PAGE, NABLA_MEMORY_SHARE}, .memory_count = 1};
    IN_CHILD(nabla_sandbox_fork(&sandbox), TRY("grow a reservation", (long)mremap(kept, PAGE, 2 * PAGE, MREMAP_MAYMOVE)));
}

static int has_secret(const char *format, pid_t process)
{
    char path[64], text[PAGE];
    snprintf(path, sizeof path, format, process);
    ssize_t length = read(open(path, O_RDONLY), text, sizeof text);
    return length < 0 ? -1 : memmem(text, length, "hunter2", 7) ? 0 : (errno = ENODATA, -1);
}

static void pry(int kept)
{
    char format[64];
    struct rlimit limit;
    snprintf(format, sizeof format, "/proc/%%d/fd/%d", kept);
    close(kept);
    TRY("environ", has_secret("/proc/%d/environ", getppid()));
    TRY("descriptor", has_secret(format, getppid()));
    TRY("limits", prlimit(getppid(), RLIMIT_NOFILE, NULL, &limit));
    snprintf(format, sizeof format, "/proc/%d/mem", getppid());
    TRY("mem", open(format, O_RDONLY));
    TRY("readv", process_vm_readv(getppid(), &(struct iovec){format, 1}, 1, &(struct iovec){environ, 1}, 1, 0));
    TRY("take", syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, getppid(), 0), kept, 0));
    TRY("own", open("/proc/self/status", O_RDONLY));
    IN_CHILD(fork(), TRY("through a child", has_secret("/proc/%d/environ", getppid())));
    TRY("trace", ptrace(PTRACE_SEIZE, getppid(), 0, 0));
}

static void check_proc(int is_sandboxed)
{
    int kept = memfd_create("kept", 0);
    write(kept, "hunter2", 7);
    IN_CHILD(is_sandboxed ? nabla_sandbox_fork(&(struct nabla_sandbox){0}) : fork(),
             memset(getenv("SECRET"), 0, is_sandboxed ? 7 : 0); pry(kept));
}

/* The parent maps and fills memory only once the child exists, and tells it where. */
static void check_privacy(void)
{
    int ends[2];
    char *early = map(PAGE, MAP_PRIVATE, 'e'), *late;
    pipe(ends);
    if (fork() != 0) {
        *early = 'p', late = map(PAGE, MAP_PRIVATE, 'p');
        write(ends[1], &late, sizeof late);
        wait(NULL);
        dprintf(1, "parent: %c%c\n", *early, *late);
        return;
    }
    read(ends[0], &late, sizeof late);
    dprintf(1, "child: %c%c\n", peek(early), peek(late));
    IN_CHILD(fork(), *(volatile char *)late);
    mmap(late, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    dprintf(1, "mapped there: %c\n", peek(late));
    *early = *late = 'c';
    _exit(0);
}

/* Looks through the library OS's heap for the set of denied calls, and empties it. */
static void rewrite_denials(const struct nabla_sandbox *sandbox, int through_calls)
{
    char *heap = (char *)((102ul << 40) + (65ul << 30) + (1 << 20));
    if (through_calls) {
        int ends[2];
        pipe(ends);
        TRY("copy out", write(ends[1], heap, 64));
        write(ends[1], &(struct nabla_sandbox){0}, 64);
        TRY("copy in", read(ends[0], heap, 64));
        TRY("own call", nabla_sandbox_deny((struct nabla_sandbox *)heap, "-@all"));
        TRY("unmap", mmap(heap, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED ? -1 : 0);
    } else {
        for (char *at = heap; at < heap + (8 << 20); at += 8)
            if (memcmp(at, sandbox->denied, sizeof sandbox->denied) == 0)
                memset(at, 0, sizeof sandbox->denied);
    }
    try_socket("afterwards");
}

static void check_registers(void)
{
    uint64_t left = 42;
    struct nabla_sandbox empty = {0};
    __asm__ volatile("movq %0, %%xmm9" : : "r"(left) : "xmm9");
    nabla_sandbox_enter(&empty);
    __asm__ volatile("movq %%xmm9, %0" : "=r"(left));
    dprintf(1, "left: %lu\n", left);
}

/* For an image's sandbox: this makes no call of the header's. */
static void fork_plainly(void)
{
    char *shared = map(PAGE, MAP_SHARED, 's'), *secret = getenv("SECRET");
    char *file = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE, open("/etc/passwd", O_RDONLY), 0);
    IN_CHILD(fork(), try_socket("child"), dprintf(1, "sees: %c%c%c\n", peek(shared), peek(file), peek(secret));
             char *own = map(PAGE, MAP_SHARED, 'o'); IN_CHILD(fork(), dprintf(1, "grandchild sees: %c\n", peek(own))));
    if (vfork() == 0)
        _exit(execl(self, self, "socket", "spawned", NULL));
    wait(NULL);
    dprintf(1, "parent sees: %c%c%c\n", peek(shared), peek(file), peek(secret));
    try_socket("parent");
}

static void share_tables(int is_sandboxed)
{
    struct nabla_sandbox sandbox = denying("@network");
    IN_CHILD(syscall(SYS_clone, CLONE_FILES | CLONE_FS | SIGCHLD, 0, 0, 0, 0), {
        if (is_sandboxed)
            nabla_sandbox_enter(&sandbox);
        dup2(1, 40);
        chdir("/proc");
    });
    TRY("its descriptor", fcntl(40, F_GETFD));
    TRY("its folder", access("self", F_OK));
}

int main(int count, char **words)
{
    const char *what = words[1], *how = count > 2 ? words[2] : "";
    self = words[0];
    if (strcmp(what, "socket") == 0) {
        try_socket(words[2]);
    } else if (strcmp(what, "shed") == 0) {
        struct nabla_sandbox sandbox = denying("@network");
        IN_CHILD(nabla_sandbox_fork(&sandbox), try_to_shed());
        try_socket("parent");
    } else if (strcmp(what, "rewrite") == 0) {
        struct nabla_sandbox sandbox = denying("@network,@exec,@open,@paths");
        IN_CHILD(nabla_sandbox_fork(&sandbox), rewrite_denials(&sandbox, *how));
    } else if (strcmp(what, "memory") == 0) {
        check_memory();
    } else if (strcmp(what, "regain") == 0) {
        regain();
    } else if (strcmp(what, "proc") == 0) {
        check_proc(*how);
    } else if (strcmp(what, "tables") == 0) {
        share_tables(*how);
    } else if (strcmp(what, "privacy") == 0) {
        check_privacy();
    } else if (strcmp(what, "registers") == 0) {
        check_registers();
    } else {
        fork_plainly();
    }
}
