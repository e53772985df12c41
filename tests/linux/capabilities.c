/* Root gives up all but a few capabilities, then its user id, as daemons and `setpriv` do. */
#include "files.h"

#include <linux/capability.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>

enum { USER = 4001, CHOWN = 1 << CAP_CHOWN, READS = 1 << CAP_DAC_OVERRIDE, USERS = 1 << CAP_SETUID, SETS = 1 << CAP_SETPCAP };
enum { ALL = CHOWN | READS | USERS | SETS };

static struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};

static long set(unsigned effective, unsigned permitted, unsigned inheritable)
{
    return syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){{effective, permitted, inheritable}, {0}});
}

static void show_sets(void)
{
    struct __user_cap_data_struct sets[2];
    syscall(SYS_capget, &header, sets);
    printf("effective %x, permitted %x, inheritable %x\n", sets->effective, sets->permitted, sets->inheritable);
    SHOW(close(open("closed", O_RDONLY)));
    SHOW(chown("closed", USER + 1, -1));
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        show_sets();
        SHOW(prctl(PR_GET_KEEPCAPS));
        return 0;
    }
    SHOW(close(creat("closed", 0)) | chmod(".", 0755));
    int program = open("/proc/self/exe", O_RDONLY);
    SHOW(set(ALL, ALL, 0));
    show_sets();
    SHOW(chmod("closed", 0));
    SHOW(setgid(USER));
    SHOW(set(ALL, ALL | 1 << CAP_KILL, 0));
    SHOW(prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0));
    SHOW(prctl(PR_CAPBSET_READ, CAP_DAC_OVERRIDE, 0, 0, 0));
    SHOW(set(ALL, ALL, READS));
    SHOW(set(USERS, ALL, CHOWN));
    show_sets();
    SHOW(access("closed", R_OK));
    SHOW(prctl(PR_CAPBSET_DROP, CAP_KILL, 0, 0, 0));

    SHOW(seteuid(USER) | seteuid(0) | setfsuid(USER));
    show_sets();
    SHOW(setfsuid(0));
    SHOW(prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0) | setuid(USER));
    show_sets();
    SHOW(set(READS, ALL, CHOWN));
    show_sets();
    SHOW(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_SETUID, 0, 0));
    SHOW(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_CHOWN, 0, 0));
    return fexecve(program, (char *[]){argv[0], "again", NULL}, environ);
}
