/* Threads store to pages of the program's data until its input ends. No store may be lost, and nothing else change. */
#include "cores.h"

enum { THREADS = 2, PAGES = 512, WORDS = 1024, MARK = 0x44332211 };

/* Each thread has a word in each page. Every other page is left alone until the end. */
static volatile int data[PAGES][WORDS] __attribute__((aligned(4096))) = {
    [0 ... PAGES - 1] = {[0 ... WORDS - 1] = MARK},
};
static volatile int counter, over;

static void *store(void *word)
{
    for (int expected = MARK; !over; expected++)
        for (int page = 0; page < PAGES; page += 2, counter++)
            MUST(data[page][(long)word]++ == expected);
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++)
        threads[i] = start_thread(store, (void *)i);
    watch_it_count(&counter);
    say_and_wait("storing");
    watch_it_count(&counter);
    over = 1;
    for (int i = 0; i < THREADS; i++)
        join_thread(threads[i]);
    for (int page = 0; page < PAGES; page++)
        for (int word = 0; word < WORDS; word++)
            MUST(data[page][word] == (page % 2 == 0 && word < THREADS ? data[0][word] : MARK));
    puts("kept");
}
