/* What `execve` gives a program for its file's mode and capabilities, and what stops that. */
#include "files.h"

#include <grp.h>
#include <linux/capability.h>
#include <linux/securebits.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <sys/xattr.h>

enum { USER = 4001, OTHER = 4002, CHOWN = 1 << CAP_CHOWN, KILL = 1 << CAP_KILL, RAW = 1 << CAP_NET_RAW };
enum { ALL = CHOWN | KILL | 1 << CAP_SETUID | 1 << CAP_SETGID | 1 << CAP_SETPCAP };

static struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};

static void set(unsigned permitted, unsigned inheritable)
{
    syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){{permitted, permitted, inheritable}, {0}});
}

static long give(const char *name, unsigned permitted, unsigned inheritable, int is_effective)
{
    struct vfs_cap_data data = {VFS_CAP_REVISION_2 | is_effective, {{permitted, inheritable}}};
    return setxattr(name, "security.capability", &data, sizeof data, 0);
}

static const char *copy(const char *name, int owner, int mode)
{
    int from = open("/proc/self/exe", O_RDONLY), to = creat(name, 0755);
    while (sendfile(to, from, NULL, 1 << 20) > 0) {}
    if (fchown(to, owner, owner) | fchmod(to, mode) | close(to) | close(from))
        exit(1);
    return name;
}

static void as_root(void) {}
static void as_user(void) { SHOW(setgid(USER) | setuid(USER)); }
static void without_new_privileges(void) { as_user(), prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); }
static void as_plain_root(void) { prctl(PR_SET_SECUREBITS, SECBIT_NOROOT); }

static void with_ambient(void)
{
    prctl(PR_SET_KEEPCAPS, 1);
    as_user();
    set(KILL, KILL);
    prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_KILL, 0, 0);
}

static void try(const char *name, void (*prepare)(void))
{
    if (fork() == 0) {
        for (int capability = 0; capability < 64; capability++)
            if (!((unsigned long)ALL >> capability & 1))
                prctl(PR_CAPBSET_DROP, capability);
        set(ALL, 0);
        prepare();
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        exit(show(name, execl(name, name, "again", NULL)));
    }
    wait(NULL);
}

static void secure_bits(void)
{
    set(ALL, KILL);
    SHOW(give("plain", KILL, 0, 0));
    SHOW(prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP | SECBIT_KEEP_CAPS_LOCKED | SECBIT_NO_CAP_AMBIENT_RAISE));
    SHOW(prctl(PR_SET_KEEPCAPS, 1));
    SHOW(prctl(PR_SET_SECUREBITS, 0));
    SHOW(prctl(PR_GET_SECUREBITS));
    SHOW(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_KILL, 0, 0));
    SHOW(setuid(USER) | chown("plain", OTHER, -1));
    SHOW(prctl(PR_GET_DUMPABLE));
    /* That would clear a bit of the mode, which takes CAP_FOWNER. */
    SHOW(chown("other", 0, -1));
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        struct __user_cap_data_struct sets[2];
        int on_death;
        syscall(SYS_capget, &header, sets);
        prctl(PR_GET_PDEATHSIG, &on_death);
        printf("%s: user %d %d, group %d %d, effective %x, permitted %x, secure %ld, dumpable %d, signal %d\n", argv[0],
               getuid(), geteuid(), getgid(), getegid(), sets->effective, sets->permitted, getauxval(AT_SECURE),
               prctl(PR_GET_DUMPABLE) == 1, on_death);
        return 0;
    }
    SHOW(chmod(".", 0755) | setgroups(0, NULL));
    const char *names[] = {
        copy("plain", 0, 0755), copy("root", 0, 04755), copy("other", OTHER, 06755), copy("locking", OTHER, 02745),
        copy("capable", 0, 0755), copy("heir", 0, 0755), copy("both", 0, 04755), copy("greedy", 0, 0755), "script",
    };
    SHOW(give("capable", CHOWN, 0, 1) | give("heir", RAW, KILL, 0) | give("both", KILL, 0, 0) | give("greedy", RAW, 0, 1));
    int script = creat("script", 04755);
    SHOW(dprintf(script, "#!plain\n") | close(script));
    void (*ways[])(void) = {as_root, as_user, without_new_privileges, with_ambient, as_plain_root};
    for (unsigned way = 0; way < sizeof ways / sizeof *ways; way++)
        for (unsigned name = 0; name < sizeof names / sizeof *names; name++)
            try(names[name], ways[way]);

    SHOW(setxattr("plain", "security.capability", "junk", 4, 0));
    int file = open("capable", O_WRONLY | O_APPEND);
    for (int i = 0; i < 2; i++) {
        SHOW(give("capable", CHOWN, 0, 1) | getxattr("capable", "security.capability", NULL, 0));
        SHOW(write(file, "", 1) | getxattr("capable", "security.capability", NULL, 0));
    }
    SHOW(chown("heir", 0, 0) | getxattr("heir", "security.capability", NULL, 0));
    secure_bits();
}
