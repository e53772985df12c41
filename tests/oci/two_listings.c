/* Removes each file of the working folder as it is listed, and lists the folder anew in between. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
    /* It has room for one short name. */
    _Alignas(struct dirent64) char buffer[32];
    int folder = open(".", O_RDONLY), removed = 0;
    while (getdents64(folder, buffer, sizeof buffer) > 0) {
        DIR *other = opendir(".");
        removed += unlink(((struct dirent64 *)buffer)->d_name) == 0;
        while (readdir(other)) {
        }
        closedir(other);
    }
    printf("%d\n", removed);
}
