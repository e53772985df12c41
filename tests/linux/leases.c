/* Leases: who may have one, who breaks it, and what its holder hears. */
#include "children.h"

static void broken_by(int flags, int lease, int lowered)
{
    int file = open("file", O_RDONLY);
    fcntl(file, F_SETSIG, SIGUSR1);
    SHOW(fcntl(file, F_SETLEASE, lease));
    SHOW(fcntl(file, F_GETLEASE));
    pid_t opener = CHILD(close(file), _exit((flags == O_TRUNC ? truncate("file", 0) : open("file", flags)) < 0));
    siginfo_t info = take_signal(SIGUSR1);
    printf("code %d, band %ld, its descriptor %d\n", info.si_code, (long)info.si_band, info.si_fd == file);
    SHOW(fcntl(file, F_GETLEASE));
    SHOW(open("file", O_PATH) > 0);
    SHOW(status_of(opener, WNOHANG));
    SHOW(lowered < 0 ? close(file) : fcntl(file, F_SETLEASE, lowered));
    SHOW(status_of(opener, 0));
    if (lowered >= 0)
        close(file);
}

int main(void)
{
    block_signal(SIGUSR1);
    block_signal(SIGIO);
    int writer = open("file", O_CREAT | O_RDWR, 0644), reader = open("file", O_RDONLY);
    SHOW(fcntl(reader, F_SETLEASE, F_RDLCK));
    SHOW(fcntl(writer, F_SETLEASE, F_WRLCK));
    SHOW(fcntl(writer, F_SETLEASE, F_UNLCK));
    SHOW(fcntl(writer, F_SETLEASE, 77));
    SHOW(fcntl(open(".", O_RDONLY), F_SETLEASE, F_RDLCK));
    close(writer);
    SHOW(fcntl(reader, F_SETLEASE, F_RDLCK));
    SHOW(close(open("file", O_RDONLY)));
    SHOW(open("file", O_WRONLY | O_NONBLOCK));
    SHOW(take_signal(SIGIO).si_code);
    close(reader);

    broken_by(O_RDONLY, F_WRLCK, F_RDLCK);
    broken_by(O_WRONLY, F_RDLCK, F_UNLCK);
    broken_by(O_RDWR, F_WRLCK, -1);
    broken_by(O_TRUNC, F_RDLCK, F_UNLCK);
}
