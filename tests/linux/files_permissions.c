/* What a user who isn't root may do. Where the test starts as root, what root and other users may do too. */
#include "files.h"

enum { USER = 4001, OTHER = 4002 };

/* A host's folder takes no set-ID files. */
static mode_t plain_if_asked(mode_t mode)
{
    return getenv("NO_SET_ID") ? mode & 0777 : mode;
}

static void as_owner(void)
{
    int fd = file_with("mine", "text");
    SHOW(fchmod(fd, 0066));
    SHOW(open("mine", O_RDONLY));
    SHOW(truncate("mine", 0));
    SHOW(write(fd, "still", 5));
    SHOW(chmod("mine", plain_if_asked(06755)) | access("mine", R_OK | W_OK | X_OK));
    show_status("mine");
    SHOW(write(fd, "!", 1));
    show_status("mine");
    SHOW(chown("mine", geteuid() + 1, -1));
    SHOW(chown("mine", -1, 4999));
    SHOW(chown("mine", geteuid(), getegid()));
    SHOW(write(open("created", O_CREAT | O_WRONLY, 0), "x", 1));
    SHOW(mknod("device", S_IFCHR | 0600, 0x103));
    SHOW(access("mine", 8));

    SHOW(mkdir("closed", 0700) | close(creat("closed/file", 0600)) | chmod("closed", 0500));
    SHOW(unlink("closed/file"));
    SHOW(mkdir("closed/file", 0700));
    SHOW(mkdir("closed/new", 0700));
    SHOW(mkdir("elsewhere", 0700) | rename("closed", "elsewhere/closed"));
    SHOW(chmod("closed", 0600));
    SHOW(access("closed/file", F_OK));
    SHOW(access("closed/absent", F_OK));
    SHOW(chdir("closed"));
    SHOW(chroot("."));
    SHOW(chmod("closed", 0700));
}

static void prepare_as_root(void)
{
    SHOW(chmod(".", 0777) | mkdir("sticky", 0) | chmod("sticky", 01777) | mkdir("team", 0));
    SHOW(chown("team", 0, OTHER) | chmod("team", 02777));
    SHOW(close(creat("sticky/theirs", 0)) | access("sticky/theirs", R_OK | W_OK));
    SHOW(access("sticky/theirs", X_OK));
    SHOW(chmod("sticky/theirs", plain_if_asked(06776)) | chown("sticky/theirs", OTHER, OTHER));
    show_status("sticky/theirs");
    SHOW(close(creat("secret", 0600)));
}

static void as_stranger(void)
{
    SHOW(unlink("sticky/theirs"));
    SHOW(rename("sticky/theirs", "taken"));
    SHOW(chmod("sticky/theirs", 0777));
    SHOW(open("sticky/theirs", O_RDONLY | O_NOATIME));
    SHOW(utimensat(AT_FDCWD, "sticky/theirs", NULL, 0));
    SHOW(utimensat(AT_FDCWD, "sticky/theirs", (struct timespec[]){{1, 0}, {1, 0}}, 0));
    SHOW(utimensat(AT_FDCWD, "secret", NULL, 0));
    SHOW(access("secret", R_OK));
    SHOW(syscall(SYS_faccessat2, AT_FDCWD, "secret", R_OK, AT_EACCESS));
    SHOW(mkdir("team/inner", 0755) | close(creat("team/file", plain_if_asked(02755))));
    SHOW(status_of("team/inner").st_gid + status_of("team/file").st_gid + status_of("team/file").st_uid);
    show_status("team/inner");
    show_status("team/file");
}

int main(void)
{
    umask(022);
    if (geteuid() == 0) {
        prepare_as_root();
        SHOW(setegid(USER) | seteuid(USER));
        as_stranger();
    }
    as_owner();
    return 0;
}
