// Changes a file while it has it open and mapped. It prints what each way shows.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SIZE (3 * 4096)

int main(int count, char **words)
{
    int reader = open(words[count - 1], O_RDONLY), writer = open(words[count - 1], O_RDWR);
    volatile char *viewed = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, reader, 0);
    volatile char *copied = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE, reader, 0);
    volatile char *stored = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, writer, 0);
    struct stat before, after;
    if (viewed == MAP_FAILED || copied == MAP_FAILED || stored == MAP_FAILED || fstat(reader, &before))
        return 1;
    copied[0] = 'p';
    printf("%c%c%c%c\n", viewed[0], viewed[4096], viewed[8192], stored[8192]);
    stored[4096] = 's';
    char read[2];
    if (pwrite(writer, "w", 1, 0) != 1 || pwrite(writer, "w", 1, 8192) != 1 || pread(reader, read, 2, 4096) != 2)
        return 1;
    fstat(reader, &after);
    printf("%c%c%c%c %c%c %.2s\n", viewed[0], viewed[4096], viewed[8192], stored[8192], copied[0], copied[8192], read);
    printf("%d %d\n", before.st_ino == after.st_ino, (int)after.st_nlink);
    return 0;
}
