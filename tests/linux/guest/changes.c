// Makes random changes to files, the same for the same seed, and prints the folder and the number of each that is made.
// `changes COUNT FOLDER...` works in each folder at once, with a process of its own. The folder's name is the seed.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAPPED (64 << 10)
#define LONGEST_WRITE 70000

static uint64_t state;

static unsigned below(unsigned limit)
{
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

static void choose_name(char *name)
{
    static const char *const folders[] = {".", ".", "d0", "d1"};
    const char *folder = folders[below(4)];
    sprintf(name, "%s/f%u", folder, below(6));
}

// Many fail, and then change nothing.
static void change(long number, char *mapped)
{
    static char bytes[LONGEST_WRITE];
    char name[16], other[16], folder[4];
    choose_name(name);
    choose_name(other);
    sprintf(folder, "d%u", below(2));
    unsigned kind = below(40), offset = below(100000);
    unsigned length = 1 + below(below(4) ? 300 : LONGEST_WRITE);
    memset(bytes, 1 + number % 255, length);
    int file = open(name, O_RDWR | O_NOFOLLOW | (kind < 6 ? O_CREAT : 0) | (kind < 14 ? O_APPEND : 0), 0644);
    switch (kind) {
    case 6 ... 19: pwrite(file, bytes, length, offset); break;
    case 20 ... 21: ftruncate(file, offset); break;
    case 22: fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length); break;
    case 23 ... 26: rename(name, other); break;
    case 27 ... 29: unlink(name); break;
    case 30: link(name, other); break;
    case 31: symlink(other, name); break;
    case 32: mkdir(folder, 0755); break;
    case 33: rmdir(folder); break;
    case 34 ... 38: memcpy(mapped + offset % (MAPPED - 300), bytes, length % 300); break;
    case 39:
        if (length % 16 == 0 && getenv("SYNC"))
            fdatasync(file);
    }
    close(file);
}

int main(int count, char **words)
{
    int mine = 2;
    while (mine + 1 < count && fork() == 0)
        mine++;
    state = strtoull(words[mine], NULL, 10);
    if (mkdir(words[mine], 0755) || chdir(words[mine]))
        return 1;
    int file = open("mapped", O_RDWR | O_CREAT, 0644);
    char *mapped = ftruncate(file, MAPPED) ? MAP_FAILED : mmap(NULL, MAPPED, PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED)
        return 1;
    for (long number = 1; number <= atol(words[1]); number++) {
        change(number, mapped);
        dprintf(STDOUT_FILENO, "%s %ld\n", words[mine], number);
    }
    return 0;
}
