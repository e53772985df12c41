/* Mounts, in a namespace of the program's own. */
#include "children.h"
#include <linux/openat2.h>
#include <mqueue.h>
#include <sched.h>
#include <sys/inotify.h>
#include <sys/mount.h>
#include <sys/msg.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

static int touch(const char *path)
{
    int file = open(path, O_CREAT | O_WRONLY, 0755);
    return file < 0 ? -1 : close(file);
}

static long flags_of(const char *path)
{
    struct statvfs about;
    return statvfs(path, &about) ? -1 : (long)about.f_flag;
}

static long type_of(const char *path)
{
    struct statfs about;
    return statfs(path, &about) ? -1 : about.f_type;
}

static int tmpfs(const char *path, long flags, const char *options)
{
    mkdir(path, 0755);
    return mount("test", path, "tmpfs", flags, options);
}

static int bind_to(const char *from, const char *to, long flags)
{
    mkdir(to, 0755);
    return mount(from, to, NULL, MS_BIND | flags, NULL);
}

/* The root, path and options of each mount. */
static void list(void)
{
    char root[256], path[256], options[256], line[1024];
    FILE *file = fopen("/proc/self/mountinfo", "r");
    while (fgets(line, sizeof line, file))
        if (sscanf(line, "%*d %*d %*s %s %s %s", root, path, options) == 3 && strstr(path, "/top/"))
            printf("%s %s %s%s%s\n", root, strstr(path, "/top/"), options, strstr(line, " shared:") ? " shared" : "",
                   strstr(line, " master:") ? " slave" : "");
    fclose(file);
    fflush(stdout);
}

static void basics(void)
{
    struct stat about;
    char bytes[16384] = {0};
    SHOW(tmpfs("a", MS_NOEXEC | MS_NODEV | MS_NOSYMFOLLOW, "size=8k,mode=0750"));
    SHOW(stat("a", &about) ? -1 : (long)about.st_mode);
    SHOW(flags_of("a"));
    SHOW(touch("a/f"));
    SHOW(access("a/f", X_OK));
    SHOW(symlink("f", "a/l") || access("a/l", F_OK) ? -1 : 0);
    int file = open("a/f", O_WRONLY);
    SHOW(write(file, bytes, sizeof bytes));
    SHOW(mount(NULL, "a", NULL, MS_REMOUNT | MS_RDONLY, NULL));
    SHOW(umount("a"));
    close(file);
    SHOW(mount(NULL, "a", NULL, MS_REMOUNT | MS_RDONLY | MS_NOATIME, NULL));
    SHOW(flags_of("a"));
    SHOW(touch("a/g"));
    SHOW(chmod("a/f", 0));
    SHOW(rmdir("a"));
    SHOW(rename("a", "b"));
    SHOW(tmpfs("a", 0, NULL));
    SHOW(access("a/f", F_OK));
    SHOW(umount("a"));
    SHOW(access("a/f", F_OK));
    int watcher = inotify_init1(IN_NONBLOCK);
    inotify_add_watch(watcher, "a/f", IN_MODIFY);
    file = open("a/f", O_RDONLY);
    SHOW(umount2("a", MNT_DETACH));
    SHOW(read(file, bytes, 10));
    close(file);
    SHOW(read(watcher, bytes, sizeof bytes) > 0 ? ((struct inotify_event *)bytes)->mask : 0);
    SHOW(umount("a"));
    SHOW(tmpfs("a", 0, "size=much"));
    SHOW(mount("x", "a", "nothing", 0, NULL));
    SHOW(mount("x", "missing", "tmpfs", 0, NULL));
    SHOW(touch("file") ?: mount("x", "file", "tmpfs", 0, NULL));
}

static void binds(void)
{
    mkdir("d", 0755), mkdir("d/sub", 0755), touch("d/f");
    SHOW(tmpfs("d/inner", 0, NULL) ?: touch("d/inner/deep"));
    SHOW(bind_to("d", "plain", 0) ?: access("plain/inner/deep", F_OK));
    SHOW(bind_to("d", "whole", MS_REC) ?: access("whole/inner/deep", F_OK));
    SHOW(access("plain/f", F_OK) ?: rename("d/f", "d/g") ?: access("plain/f", F_OK));
    SHOW(link("d/g", "plain/h"));
    SHOW(mount(NULL, "plain", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL));
    SHOW(touch("plain/g"));
    SHOW(touch("d/g"));
    SHOW(mount("d/g", "file", NULL, MS_BIND, NULL) ?: truncate("file", 5) ?: unlink("file"));
    SHOW(lseek(open("d/g", O_RDONLY), 0, SEEK_END));
    SHOW(mount("d/g", "a", NULL, MS_BIND, NULL));
    SHOW(umount("whole"));
    SHOW(mount("whole", "whole/sub", NULL, MS_MOVE, NULL));
    SHOW(mount("whole", "a", NULL, MS_MOVE, NULL) ?: access("a/inner/../../file", F_OK));

    /* A folder that has been moved out of what is bound doesn't lead above it. */
    mkdir("d/sub/x", 0755);
    bind_to("d/sub", "narrow", 0);
    int folder = open("narrow/x", O_PATH);
    SHOW(rename("d/sub/x", "d/x") ?: faccessat(folder, "../g", F_OK, 0));
    close(folder);
    list();
}

static void propagation(void)
{
    tmpfs("s", 0, NULL), mkdir("s/one", 0755), mkdir("s/two", 0755);
    SHOW(mount(NULL, "s", NULL, MS_SHARED, NULL) ?: bind_to("s", "peer", 0) ?: bind_to("s", "slave", 0));
    SHOW(mount(NULL, "slave", NULL, MS_SLAVE, NULL));
    SHOW(tmpfs("peer/one", 0, NULL) ?: touch("s/one/f") ?: access("slave/one/f", F_OK));
    SHOW(tmpfs("slave/two", 0, NULL) ?: touch("slave/two/f") ?: access("s/two/f", F_OK));
    SHOW(umount("s/one") ?: access("slave/one/f", F_OK));
    SHOW(mount(NULL, "peer", NULL, MS_UNBINDABLE, NULL) ?: bind_to("peer", "narrow", 0));
    SHOW(mount(NULL, "s", NULL, MS_SHARED | MS_SLAVE, NULL));
    list();
}

static void in_steps(void)
{
    int settings = fsopen("tmpfs", 0);
    SHOW(fsconfig(settings, FSCONFIG_SET_STRING, "mode", "711", 0));
    SHOW(fsconfig(settings, FSCONFIG_SET_FLAG, "unknown", NULL, 0));
    SHOW(fsmount(settings, 0, 0));
    SHOW(fsconfig(settings, FSCONFIG_CMD_CREATE, NULL, NULL, 0));
    int made = fsmount(settings, 0, MOUNT_ATTR_NOSUID);
    SHOW(mkdirat(made, "early", 0755));
    SHOW(mkdir("steps", 0755) ?: move_mount(made, "", AT_FDCWD, "steps", MOVE_MOUNT_F_EMPTY_PATH));
    int copy = open_tree(AT_FDCWD, "steps", OPEN_TREE_CLONE);
    struct mount_attr change = {.attr_set = MOUNT_ATTR_RDONLY};
    SHOW(mount_setattr(copy, "", AT_EMPTY_PATH, &change, sizeof change) ?: unlinkat(copy, "early", AT_REMOVEDIR));
    settings = fspick(AT_FDCWD, "steps", 0);
    SHOW(fsconfig(settings, FSCONFIG_SET_FLAG, "ro", NULL, 0) ?: fsconfig(settings, FSCONFIG_CMD_RECONFIGURE, 0, 0, 0));
    SHOW(flags_of("steps"));
}

static int open_with(const char *path, long limits)
{
    struct open_how how = {.resolve = limits};
    int file = syscall(SYS_openat2, AT_FDCWD, path, &how, sizeof how);
    return file < 0 ? -1 : close(file);
}

static void limited_walks(void)
{
    symlink("/d/g", "absolute"), symlink("d/g", "relative");
    const char *paths[] = {"d/g", "d/../d/g", "../top/d/g", "../d/g", "/d/g", "absolute", "relative", "d/inner/deep",
                           "/proc/self/cwd"};
    for (long limits = 1; limits <= RESOLVE_IN_ROOT; limits *= 2)
        for (unsigned index = 0; index < sizeof paths / sizeof *paths; index++)
            printf("%ld %s: %s\n", limits, paths[index], open_with(paths[index], limits) ? strerror(errno) : "ok");
    SHOW(open_with("d", RESOLVE_BENEATH | RESOLVE_IN_ROOT));
    SHOW(open_with("d", 1 << 10));
}

static void namespaces(void)
{
    char name[65];
    int mounts = open("/proc/self/ns/mnt", O_RDONLY), names = open("/proc/self/ns/uts", O_RDONLY);
    int queue = msgget(77, IPC_CREAT | 0600);
    sethostname("outer", 5);
    status_of(CHILD({
        SHOW(unshare(CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWIPC) ?: sethostname("inner", 5) ?: msgget(77, 0));
        SHOW(tmpfs("own", 0, NULL) ?: touch("own/f"));
        SHOW(setns(names, CLONE_NEWIPC));
        SHOW(setns(names, 0) ?: gethostname(name, sizeof name) ?: strcmp(name, "outer"));
        mkdir("own/old", 0755), mkdir("own/queues", 0755), mkdir("own/pts", 0755);
        SHOW(syscall(SYS_pivot_root, "d", "own/old"));
        SHOW(syscall(SYS_pivot_root, "own", "own/old") ?: chdir("/") ?: access("/f", F_OK));
        SHOW(umount2("/old", MNT_DETACH) ?: rmdir("/old"));
        SHOW(mount("none", "queues", "mqueue", 0, NULL) ?: type_of("queues"));
        SHOW(mq_open("/q", O_CREAT, 0600, NULL) < 0 || mq_send(open("queues/q", O_WRONLY), "a", 1, 0));
        SHOW(unlink("queues/q") ?: mq_unlink("/q"));
        SHOW(mount("none", "pts", "devpts", 0, "newinstance,ptmxmode=0666") ?: type_of("pts"));
        SHOW(open("pts/ptmx", O_RDWR) >= 0);
        SHOW(setns(mounts, CLONE_NEWNS) ?: access("/f", F_OK));
    }), 0);
    SHOW(access("own/f", F_OK) && msgget(77, 0) == queue);
}

int main(void)
{
    if (unshare(CLONE_NEWNS | CLONE_NEWUTS | CLONE_NEWIPC) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
        return 1;
    if (tmpfs("top", 0, NULL) || chdir("top"))
        return 1;
    basics();
    binds();
    propagation();
    in_steps();
    limited_walks();
    namespaces();
}
