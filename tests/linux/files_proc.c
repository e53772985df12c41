/* What /proc and /sys say agrees with what the calls say. */
#include "files.h"

#include <mntent.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/statfs.h>
#include <sys/sysinfo.h>
#include <sys/utsname.h>

/* Returns the file's text, until the next call. Small reads show whether it holds together. */
static const char *text_of(const char *path)
{
    static char text[1 << 16];
    int fd = open(path, O_RDONLY);
    size_t length = 0;
    for (ssize_t count; length < sizeof text - 100 && (count = read(fd, text + length, 99)) > 0;)
        length += count;
    close(fd);
    text[length] = 0;
    return text;
}

static long number_after(const char *path, const char *label)
{
    const char *found = strstr(text_of(path), label);
    return found ? atol(found + strlen(label)) : -2;
}

static int is_line(const char *path, const char *expected)
{
    const char *text = text_of(path);
    return strlen(text) == strlen(expected) + 1 && strncmp(text, expected, strlen(expected)) == 0;
}

static void *wait_for(void *barrier)
{
    pthread_barrier_wait(barrier);
    return NULL;
}

static void threads(void)
{
    pthread_barrier_t barrier;
    pthread_t thread;
    char name[16] = "";
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&thread, NULL, wait_for, &barrier);
    SHOW(pthread_setname_np(thread, "worker") | pthread_getname_np(thread, name, sizeof name));
    puts(name);
    SHOW(number_after("/proc/self/status", "Threads:"));
    SHOW(status_of("/proc/self/task").st_nlink);
    SHOW(number_after("/proc/thread-self/status", "\nPid:") == gettid());
    pthread_barrier_wait(&barrier);
    pthread_join(thread, NULL);

    /* The C library finds the first thread's stack in /proc/self/maps. */
    pthread_attr_t attributes;
    void *stack = NULL;
    size_t size = 0;
    SHOW(pthread_getattr_np(pthread_self(), &attributes) ?: pthread_attr_getstack(&attributes, &stack, &size));
    SHOW((size_t)(name - (char *)stack) < size);
}

static void process(const char *program)
{
    char here[4096];
    int fields = 1, fd = file_with("file", "text"), counter = eventfd(0, 0);
    SHOW(atoi(link_text("/proc/self")) == getpid());
    SHOW(strcmp(link_text("/proc/self/cwd"), getcwd(here, sizeof here)));
    SHOW(strcmp(text_of("/proc/self/cmdline"), program));
    SHOW(strncmp(text_of("/proc/self/exe"), "\177ELF", 4));
    SHOW(strstr(text_of("/proc/self/maps"), link_text("/proc/self/exe")) != NULL);
    SHOW(number_after("/proc/self/status", "Uid:") == getuid());
    SHOW(number_after("/proc/self/status", "VmRSS:") > 0);
    SHOW(number_after("/proc/self/limits", "Max open files") == sysconf(_SC_OPEN_MAX));
    SHOW(number_after("/proc/self/smaps", "Size:") > 0);
    for (const char *at = text_of("/proc/self/stat"); *at; at++)
        fields += *at == ' ';
    SHOW(fields);
    SHOW(lseek(fd, 3, SEEK_SET) + number_after("/proc/self/fdinfo/3", "pos:"));
    puts(text_of("/dev/fd/3"));
    puts(text_of("/proc/self/cwd/file"));
    puts(link_text(proc_path(counter)));
    SHOW(open(proc_path(counter), O_RDONLY));
    show_listing("/proc/self/fd");
    SHOW(access("/proc/self/fd/03", F_OK));
    SHOW(access("/proc/0", F_OK));
    SHOW(open("/proc/self/new", O_CREAT | O_WRONLY, 0600));
}

static void machine(void)
{
    struct utsname names;
    struct sysinfo totals;
    struct statfs proc;
    int found = 0;
    SHOW(uname(&names) | sysinfo(&totals) | statfs("/proc", &proc));
    SHOW(proc.f_type);
    SHOW(is_line("/proc/sys/kernel/osrelease", names.release) + is_line("/proc/sys/kernel/hostname", names.nodename));
    SHOW(number_after("/proc/meminfo", "MemTotal:") == (long)(totals.totalram * totals.mem_unit >> 10));
    SHOW(number_after("/proc/stat", "btime") > 1000000);
    SHOW(strstr(text_of("/proc/cpuinfo"), " sse2") != NULL);
    SHOW(strlen(text_of("/proc/sys/kernel/random/uuid")));
    SHOW(sysconf(_SC_NPROCESSORS_ONLN) >= 1 && text_of("/sys/devices/system/cpu/online")[0] == '0');
    FILE *mounts = setmntent("/proc/mounts", "r");
    for (struct mntent *mount; (mount = getmntent(mounts));)
        found |= strcmp(mount->mnt_dir, "/proc") == 0 && strcmp(mount->mnt_type, "proc") == 0;
    SHOW(found);
}

int main(int count, char **arguments)
{
    /* Whoever started the test may have left descriptors open. */
    closefrom(3);
    process(arguments[count - 1]);
    threads();
    machine();
    return 0;
}
