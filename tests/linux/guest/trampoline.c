/* Calls nested functions through GCC's trampolines, on the first stack and on a thread's, and then other code on the stack. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static __attribute__((noipa)) long call(long (*function)(long))
{
    return function(2);
}

static void *add_two(void *number)
{
    long add(long more)
    {
        return (long)number + more;
    }
    return (void *)call(add);
}

int main(void)
{
    pthread_t thread;
    void *sum;
    pthread_create(&thread, NULL, add_two, (void *)20);
    pthread_join(thread, &sum);
    dprintf(1, "%ld %ld\n", (long)add_two((void *)1), (long)sum);

    char code[32];
    memcpy(code, "\xb8\7\0\0\0\xc3", 6);
    __asm__ volatile("" : : "r"(code) : "memory");
    printf("%ld\n", call((long (*)(long))code));
}
