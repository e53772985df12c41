/* Makes the mistake that its argument names, or none, for a sanitizer to find. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile int counter, has_started;
static char *volatile pointer;

static void *count(void *is_racing)
{
    /* Only this thread's stack or registers lead to it, and it is never freed. */
    char *volatile own = malloc(55);
    counter += is_racing != NULL;
    __atomic_store_n(&has_started, 1, __ATOMIC_RELAXED);
    while (own)
        pause();
    return NULL;
}

static void *lose(void *unused)
{
    pointer = malloc(77);
    pointer = NULL;
    return unused;
}

int main(int argument_count, char **arguments)
{
    const char *mistake = arguments[argument_count - 1];
    pthread_t thread;
    pthread_create(&thread, NULL, count, strcmp(mistake, "race") == 0 ? &thread : NULL);
    while (!__atomic_load_n(&has_started, __ATOMIC_RELAXED))
        usleep(1000);
    if (strcmp(mistake, "race") == 0)
        counter++;
    if (strcmp(mistake, "leak") == 0 && pthread_create(&thread, NULL, lose, NULL) == 0)
        pthread_join(thread, NULL);
    char *text = strdup("done\n");
    write(1, text, strlen(text));
    pointer = text;
    if (strcmp(mistake, "overflow") == 0)
        pointer[6] = 0;
    free(text);
}
