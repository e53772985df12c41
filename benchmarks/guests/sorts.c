/* sorts COUNT: two threads each allocate, fill and sort so many arrays. Prints the medians' sum, and the seconds. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { LENGTH = 4096 };

static long arrays;

static int compare(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static void *sort(void *seed)
{
    long state = (long)seed, sum = 0;
    for (long array = 0; array < arrays; array++) {
        int *numbers = malloc(LENGTH * sizeof *numbers);
        for (int i = 0; i < LENGTH; i++)
            numbers[i] = state = state * 48271 % 2147483647;
        qsort(numbers, LENGTH, sizeof *numbers, compare);
        sum += numbers[LENGTH / 2];
        free(numbers);
    }
    return (void *)sum;
}

int main(int count, char **words)
{
    struct timespec start, end;
    pthread_t threads[2];
    long total = 0;
    if (count != 2)
        return 2;
    arrays = atol(words[1]);
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long i = 0; i < 2; i++)
        if (pthread_create(&threads[i], NULL, sort, (void *)(i + 1)) != 0)
            return 1;
    for (int i = 0; i < 2; i++) {
        void *sum;
        pthread_join(threads[i], &sum);
        total += (long)sum;
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%ld\n%f\n", total, end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9);
    return 0;
}
