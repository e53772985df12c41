/* Which events each change gives, and in which order. */
#include "files.h"

#include <poll.h>
#include <sys/inotify.h>

static int inotify;

static void show_events(const char *after)
{
    _Alignas(struct inotify_event) char bytes[4096];
    ssize_t length = read(inotify, bytes, sizeof bytes);
    unsigned last_cookie = 0;
    printf("%s:", after);
    for (char *at = bytes; at < bytes + length;) {
        struct inotify_event *event = (struct inotify_event *)at;
        printf(" [%d %#x %u %s%s]", event->wd, event->mask, event->len, event->len ? event->name : "",
               event->cookie && event->cookie == last_cookie ? " paired" : "");
        last_cookie = event->cookie;
        at += sizeof *event + event->len;
    }
    puts("");
}

#define WATCH(change) do { SHOW(change); show_events("events"); } while (0)

int main(void)
{
    int fd, waiting = 0;
    char small[16];
    SHOW(inotify = inotify_init1(IN_NONBLOCK));
    SHOW(inotify_add_watch(inotify, ".", IN_ALL_EVENTS));
    SHOW(inotify_add_watch(inotify, "absent", IN_ALL_EVENTS));
    SHOW(inotify_add_watch(inotify, ".", 0));
    SHOW(read(inotify, small, sizeof small));

    WATCH(fd = open("file", O_CREAT | O_RDWR, 0600));
    SHOW(inotify_add_watch(inotify, "file", IN_ALL_EVENTS | IN_ONLYDIR));
    SHOW(write(fd, "a", 1) + write(fd, "b", 1));
    SHOW(ioctl(inotify, FIONREAD, &waiting) ?: waiting);
    SHOW(poll(&(struct pollfd){inotify, POLLIN, 0}, 1, 0));
    SHOW(read(inotify, small, sizeof small));
    WATCH(inotify_add_watch(inotify, "file", IN_ALL_EVENTS));
    WATCH(pread(fd, small, 1, 0));
    WATCH(fchmod(fd, 0644) + ftruncate(fd, 0));
    WATCH(close(fd));
    WATCH(link("file", "a-name-of-16-bytes") + unlink("a-name-of-16-bytes"));
    WATCH(rename("file", "moved"));
    WATCH(close(creat("new", 0600)) + rename("new", "moved"));

    WATCH(mkdir("inner", 0700) + inotify_add_watch(inotify, "inner", IN_CREATE | IN_ONESHOT));
    WATCH(symlink("x", "inner/first") + symlink("x", "inner/second"));
    WATCH(mkdir("brief", 0700) + inotify_add_watch(inotify, "brief", IN_DELETE_SELF) + rmdir("brief"));
    WATCH(inotify_rm_watch(inotify, 1));
    SHOW(inotify_rm_watch(inotify, 1));
    return 0;
}
