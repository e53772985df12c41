/* Executes itself for ever. Nearly all of that time goes to the scan of its code. */
#include <unistd.h>

__asm__(".text\n.fill 32 << 20, 1, 0x90\n");

int main(int count, char **words)
{
    return count + execv(words[0], words);
}
