/* For gdb. With an argument, its second thread first waits for input. */
#include <pthread.h>
#include <stdio.h>

int total;

int add(int first, int second)
{
    int sum = first + second;
    return sum;
}

static void *work(void *waits)
{
    if (waits) {
        puts("waiting");
        fflush(stdout);
        getchar();
    }
    int sum = add(1, 2);
    total += sum;
    return 0;
}

int main(int count, char **words)
{
    pthread_t thread;
    pthread_create(&thread, 0, work, count > 1 ? words[1] : 0);
    pthread_join(thread, 0);
    printf("total %d\n", total);
}
