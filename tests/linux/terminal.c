/* Pseudo-terminals: editing, echo, modes and the ends' closing. */
#include "check.h"

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <sys/stat.h>

static int master, slave;

static int events(int fd, int milliseconds)
{
    struct pollfd one = {fd, POLLIN, 0};
    poll(&one, 1, milliseconds);
    return one.revents;
}

/* Linux passes bytes on a little later, but a poll waits for that. */
static void show_reads(const char *who, int fd, size_t size)
{
    char bytes[256];
    printf("  %s:", who);
    for (long count; events(fd, 0) & POLLIN && (count = read(fd, bytes, size)) >= 0;) {
        for (long i = 0; i < count; i++)
            printf(bytes[i] >= ' ' && bytes[i] < 127 ? "%c" : "<%02x>", bytes[i] & 255);
        printf(fd == slave ? "|" : "");
    }
    puts("");
}

static int input_modes = IUTF8, output_modes;

static void type(const char *keys, int on, int off, size_t size)
{
    struct termios modes;
    openpty(&master, &slave, NULL, NULL, NULL);
    tcgetattr(slave, &modes);
    modes.c_lflag = (modes.c_lflag | on) & ~off;
    modes.c_iflag |= input_modes;
    modes.c_oflag |= output_modes;
    tcsetattr(slave, TCSANOW, &modes);
    SHOW(write(master, keys, strlen(keys)));
    /* It can be readable before the last key has arrived. */
    usleep(20000);
    show_reads("program", slave, size);
    show_reads("screen", master, 256);
    close(master);
    close(slave);
}

static void editing(void)
{
    type("one\rtwo\nunfinished", 0, 0, 256);
    type("abcde\nf\n", 0, 0, 2);
    type("ab\4\4cd\4", 0, 0, 2);
    type("ab\177\177\177c\1\177é\177\n", 0, 0, 256);
    type("a\tb\177\177c\n", 0, 0, 256);
    type("one two  \27three\25four\22\n", 0, 0, 256);
    type("a\26\3\26\177\n", 0, 0, 256);
    type("ab\177c\25d\n", 0, ECHOE | ECHOKE, 256);
    type("secret\n", ECHONL, ECHO, 256);
    type("kept\3too\n", NOFLSH, 0, 256);
    type("a\177\r\n\4", 0, ICANON, 256);
    type("\3\32\n", 0, ISIG | ECHOCTL, 256);
}

static void rare_modes(void)
{
    type("abé\177\177c\177\177d e\27\25f\n", ECHOPRT, 0, 256);
    type("a\177\3\r", EXTPROC, 0, 256);
    type("\4", EXTPROC, 0, 256);
    input_modes = IUCLC | PARMRK;
    type("aB\377\n", 0, 0, 256);
    input_modes = 0, output_modes = OLCUC;
    type("aB\n", 0, 0, 256);
}

static void lines_and_flow(void)
{
    struct termios modes;
    /* The kernel's termios2, whose header doesn't go with the C library's. */
    unsigned newer[11];
    openpty(&master, &slave, NULL, NULL, NULL);
    tcgetattr(slave, &modes);
    cfmakeraw(&modes);
    cfsetspeed(&modes, B115200);
    modes.c_cflag = (modes.c_cflag & ~(CSIZE | CREAD)) | CS7 | PARENB;
    tcsetattr(slave, TCSANOW, &modes);
    SHOW(ioctl(slave, _IOR('T', 0x2a, newer), newer));
    printf("%o %u %u\n", newer[2] & (CSIZE | CREAD | PARENB), newer[9], newer[10]);

    fcntl(slave, F_SETFL, O_NONBLOCK);
    fcntl(master, F_SETFL, O_NONBLOCK);
    tcgetattr(slave, &modes);
    SHOW(tcflow(slave, TCOOFF) ?: tcsetattr(slave, TCSANOW, &modes) ?: write(slave, "a", 1));
    SHOW(tcflow(slave, TCOON) ?: write(slave, "b", 1));
    SHOW(tcflow(master, TCOOFF) ?: write(master, "c", 1));
    SHOW(tcflow(master, TCOON) ?: write(master, "d", 1));
    SHOW(events(master, 5000) + events(slave, 5000));
    SHOW(tcflush(master, TCIFLUSH) ?: tcflow(master, TCIOFF) ?: usleep(20000));
    show_reads("program", slave, 256);
    show_reads("screen", master, 256);
}

static void modes_and_sizes(void)
{
    struct termios modes = {0};
    struct winsize size = {24, 80, 0, 0};
    struct stat status;
    char name[64], bytes[64];
    int count;
    SHOW(openpty(&master, &slave, name, NULL, &size));
    SHOW(isatty(slave) + isatty(master) + isatty(0));
    SHOW(strcmp(ttyname(slave), name) + strcmp(ptsname(master), name));
    SHOW(stat(name, &status) ?: S_ISCHR(status.st_mode));
    SHOW(tcgetattr(master, &modes));
    printf("%o %o %o %o %s\n", modes.c_iflag, modes.c_oflag, modes.c_cflag, modes.c_lflag, (char *)modes.c_cc);
    SHOW(ioctl(slave, TIOCGWINSZ, &size) ?: size.ws_row * 1000 + size.ws_col);
    SHOW(tcgetpgrp(slave));
    SHOW(lseek(slave, 0, SEEK_SET));

    modes.c_oflag |= XTABS;
    SHOW(tcsetattr(slave, TCSADRAIN, &modes) + write(slave, "a\tb\n", 4));
    show_reads("screen", master, 256);
    SHOW(write(master, "line\nhalf", 9) + events(slave, 5000) + usleep(20000));
    SHOW(ioctl(slave, FIONREAD, &count) ?: count);
    cfmakeraw(&modes);
    modes.c_cc[VMIN] = 0;
    SHOW(tcsetattr(slave, TCSANOW, &modes) + read(slave, bytes, sizeof bytes));
    SHOW(read(slave, bytes, sizeof bytes));
    modes.c_cc[VMIN] = 5, modes.c_cc[VTIME] = 1;
    SHOW(tcsetattr(slave, TCSAFLUSH, &modes) + write(master, "ab", 2) + read(slave, bytes, sizeof bytes));
    SHOW(fcntl(slave, F_SETFL, O_NONBLOCK) + read(slave, bytes, sizeof bytes));

    SHOW(close(master) + events(slave, 0));
    SHOW(read(slave, bytes, 1));
    SHOW(write(slave, "a", 1));
    SHOW(tcgetattr(slave, &modes));
    SHOW(stat(name, &status));
}

static void opening_and_closing(void)
{
    char bytes[64];
    master = posix_openpt(O_RDWR | O_NOCTTY);
    SHOW(events(master, 0));
    SHOW(open(ptsname(master), O_RDWR | O_NOCTTY));
    SHOW(grantpt(master) + unlockpt(master));
    slave = open(ptsname(master), O_RDWR | O_NOCTTY);
    SHOW(write(slave, "last\n", 5) + close(slave));
    SHOW(read(master, bytes, sizeof bytes));
    SHOW(events(master, 0));
    SHOW(read(master, bytes, sizeof bytes));
}

static void oldest_settings(void)
{
    int terminal = posix_openpt(O_RDWR | O_NOCTTY);
    struct termio old;
    struct termios new;
    SHOW(ioctl(terminal, TCGETA, &old));
    printf("%x %x %x %d\n", old.c_iflag, old.c_oflag, old.c_lflag, old.c_cc[VERASE]);
    old.c_lflag &= ~ECHO;
    old.c_cc[VERASE] = '#';
    SHOW(ioctl(terminal, TCSETAF, &old) + tcgetattr(terminal, &new));
    printf("%x %d %d\n", new.c_lflag, new.c_cc[VERASE], new.c_cc[VWERASE]);
    close(terminal);
}

int main(void)
{
    oldest_settings();
    editing();
    rare_modes();
    lines_and_flow();
    modes_and_sizes();
    opening_and_closing();
}
