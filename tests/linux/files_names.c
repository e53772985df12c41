/* Paths, links, directories and their listings. */
#include "files.h"

static void long_names(void)
{
    static char name[5000];
    SHOW(mkdir(memset(name, 'n', 254), 0700));
    SHOW(mkdir(memset(name, 'n', 255), 0700));
    SHOW(mkdir(memset(name, 'n', 256), 0700));
    SHOW(access(memset(name, '/', 4095), F_OK));
    SHOW(access(memset(name, '/', 4096), F_OK));
    SHOW(access("", F_OK));
    SHOW(access(nowhere, F_OK));
}

static void chains_of_links(void)
{
    char name[16], target[16];
    close(file_with("link0", "end"));
    for (int i = 1; i <= 41; i++) {
        sprintf(target, "link%d", i - 1);
        sprintf(name, "link%d", i);
        if (symlink(target, name))
            abort();
    }
    SHOW(access("link40", R_OK));
    SHOW(access("link41", R_OK));
    SHOW(readlink("link41", name, 3));
    SHOW(readlink("link0", name, sizeof name));
    SHOW(syscall(SYS_readlink, "link1", name, 0));
    SHOW(readlinkat(open("link2", O_PATH | O_NOFOLLOW), "", name, sizeof name));
    SHOW(symlink("", "empty"));
    SHOW(symlink("made", "dangling"));
    SHOW(open("dangling", O_CREAT | O_EXCL | O_WRONLY, 0600));
    SHOW(close(open("dangling", O_CREAT | O_WRONLY, 0600)));
    show_status("made");
}

static void working_directory(void)
{
    char top[4096], path[4096];
    size_t length = strlen(getcwd(top, sizeof top));
    SHOW(mkdir("old", 0755) | mkdir("old/inner", 0755) | symlink("old/inner", "short") | chdir("short"));
    puts(getcwd(path, sizeof path) + length);
    SHOW(rename("../../old", "../../new"));
    puts(getcwd(path, sizeof path) + length);
    SHOW(syscall(SYS_getcwd, path, 2));
    SHOW(rename("../../new", "moved"));
    SHOW(rmdir("../inner"));
    SHOW(syscall(SYS_getcwd, path, sizeof path));
    SHOW(creat("file", 0600));
    SHOW(syscall(SYS_getdents64, open(".", O_RDONLY), path, sizeof path));
    SHOW(status_of(".").st_nlink);
    SHOW(chdir("../.."));
    SHOW(strcmp(getcwd(path, sizeof path), top));
    SHOW(chdir("made"));
    SHOW(fchdir(open("made", O_RDONLY)));
    SHOW(status_of("/..").st_ino == status_of("/").st_ino);
}

static void removing_while_listing(void)
{
    char name[32];
    int seen = 0;
    mkdir("many", 0755);
    for (int i = 0; i < 3000; i++) {
        sprintf(name, "many/%d", i);
        close(creat(name, 0600));
    }
    DIR *directory = opendir("many");
    for (int i = 0; i < 1500; i++)
        readdir(directory);
    long middle = telldir(directory);
    ino_t next = readdir(directory)->d_ino;
    seekdir(directory, middle);
    SHOW(readdir(directory)->d_ino == next);
    rewinddir(directory);
    SHOW(syscall(SYS_getdents64, dirfd(directory), name, 8));
    for (struct dirent *entry; (entry = readdir(directory));)
        seen += unlinkat(dirfd(directory), entry->d_name, 0) == 0;
    SHOW(seen);
    SHOW(rmdir("many"));
}

static void kinds_of_node(void)
{
    SHOW(mkdir("kinds", 07777) | mkfifo("kinds/fifo", 0666) | mknod("kinds/socket", S_IFSOCK | 0600, 0));
    SHOW(mknod("kinds/plain", 0640, 0) | symlink("plain", "kinds/link") | link("kinds/link", "kinds/twin"));
    SHOW(mknod("kinds/directory", S_IFDIR, 0));
    SHOW(mknod("kinds/strange", 0110000, 0));
    SHOW(open("kinds/socket", O_RDONLY));
    SHOW(link("kinds", "again"));
    show_listing("kinds");
    show_status("kinds");
    show_status("kinds/fifo");
    show_status("kinds/twin");
}

static void across_mounts(void)
{
    SHOW(rename("made", "/proc/never-made"));
    SHOW(link("/dev/null", "never-made"));
    SHOW(status_of("/proc/..").st_ino == status_of("/").st_ino);
    SHOW(status_of("/proc").st_dev != status_of("/").st_dev);
}

int main(void)
{
    umask(027);
    SHOW(umask(022));
    long_names();
    chains_of_links();
    working_directory();
    removing_while_listing();
    kinds_of_node();
    across_mounts();
    return 0;
}
