/* Runs every other page of a large heap of code, which would take more mappings than a host allows. */
#include "../check.h"
#include <sys/mman.h>

enum { PAGE = 4096, RUNS = 40000 };

int main(void)
{
    int rights = PROT_READ | PROT_WRITE | PROT_EXEC, sum = 0, mapped = 0;
    char *heap = mmap(0, 2L * RUNS * PAGE, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long run = 0; run < RUNS; run++) {
        sum += ((int (*)(void))memcpy(heap + 2 * run * PAGE, "\xb8\1\0\0\0\xc3", 6))();
        /* Its other mappings find room all the while. */
        char *other = mmap(0, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mapped += other != MAP_FAILED && munmap(other, PAGE) == 0;
    }
    printf("%d %d\n", sum, mapped);
}
