/* Writes, reads or maps 4 MiB of a file, and prints what getrusage has counted: major faults, and blocks in and out. */
#include "../children.h"
#include <sys/resource.h>

enum { SIZE = 4 << 20 };

int main(int count, char **words)
{
    static char bytes[SIZE];
    int file = open(words[count - 1], O_RDWR | O_CREAT, 0600);
    struct rusage usage;
    wait4(CHILD({
        if (strcmp(words[1], "write") == 0)
            write(file, memset(bytes, 1, SIZE), SIZE);
        if (strcmp(words[1], "read") == 0)
            read(file, bytes, SIZE), pread(file, bytes, SIZE, 0);
        if (strcmp(words[1], "map") == 0)
            _exit(memchr(mmap(0, SIZE, PROT_READ, MAP_SHARED, file, 0), 0, SIZE) != NULL);
    }), NULL, 0, &usage);
    printf("%ld %ld %ld\n", usage.ru_majflt, usage.ru_inblock, usage.ru_oublock);
}
