/* One thread uses memory while another changes how it is mapped. */
#include "parallel.h"
#include <sys/prctl.h>

#define PAGES 64
#define SIZE (PAGES * PAGE)
#define WORDS (PAGE / sizeof(long))

static atomic_long *_Atomic place;
static int file;

static void add_to_each_page(void)
{
    for (int page = 0; page < PAGES; page++)
        place[page * WORDS]++;
}

static void discard(void)
{
    madvise(place, SIZE, MADV_DONTNEED);
}

static void discard_and_touch(void)
{
    discard();
    add_to_each_page();
}

static void map_anew(void)
{
    wrong += mmap(place, SIZE, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED;
}

/* No page that this looks at ever ends with zeroes. */
static void look_for_zeroes(void)
{
    for (int page = 1; page <= PAGES; page++)
        wrong += place[page * WORDS - 1] == 0;
}

static void discard_and_look(void)
{
    discard();
    look_for_zeroes();
}

static void move_onto(void)
{
    void *filled = memset(anonymous(SIZE, READ_WRITE), 1, SIZE);
    wrong += mremap(filled, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, place) == MAP_FAILED;
}

static atomic_long added;
static long moved_away;

static void add_and_count(void)
{
    add_to_each_page();
    added += PAGES;
}

static long sum(atomic_long *pages)
{
    long sum = 0;
    for (int page = 0; page < PAGES; page++)
        sum += pages[page * WORDS];
    return sum;
}

static void move_away(void)
{
    /* Until the other thread has its pages again. */
    for (long before = added; added < before + 2 * PAGES;) {
    }
    atomic_long *moved = mremap(place, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, 0);
    moved_away += sum(moved);
    munmap(moved, SIZE);
}

/* The other thread's store comes while this one fetches the page. */
static void fetch_and_change_file(void)
{
    discard();
    long value = ask_for_store(place + 1, 200000);
    wrong += place[WORDS - 1] == 0;
    wait_for_store();
    pwrite(file, "x", 1, 100);
    wrong += place[1] != value;
}

/* The same, but the pages are read-only. Returns how many children outlive the store. */
static int store_while_read_only_file_is_fetched(void)
{
    enum { LENGTH = 1 << 20 };
    int survivors = 0, source = open("read-only", O_RDWR | O_CREAT, 0600);
    ftruncate(source, LENGTH);
    for (long turns = 10000; turns < 2000000; turns += turns / 2) {
        pid_t child = CHILD({
            atomic_long *pages = mmap(0, LENGTH, PROT_READ, MAP_PRIVATE, source, 0);
            prctl(PR_SET_DUMPABLE, 0);
            start_rival(store_when_asked);
            asked_value = 1, asked_delay = turns, asked_for = pages;
            madvise(pages, LENGTH, MADV_POPULATE_READ);
            wait_for_store();
        });
        survivors += status_of(child, 0) != SIGSEGV;
    }
    return survivors;
}

static void save(void)
{
    wrong += msync(place, SIZE, MS_SYNC) != 0;
}

static long sum_in_file(void)
{
    static atomic_long words[PAGES * WORDS];
    pread(file, words, SIZE, 0);
    return sum(words);
}

/* The other thread adds to the pages in their order, so none is ever ahead of the one before it. */
static void fork_and_look(void)
{
    pid_t child = CHILD(for (int page = 1; page < PAGES; page++) {
        if (place[page * WORDS] > place[(page - 1) * WORDS])
            _exit(1);
    });
    wrong += status_of(child, 0) != 0;
}

static void *map_file(int byte, int sharing)
{
    static char bytes[SIZE];
    pwrite(file, memset(bytes, byte, SIZE), SIZE, 0);
    return mmap(0, SIZE, READ_WRITE, sharing, file, 0);
}

int main(void)
{
    place = anonymous(SIZE, READ_WRITE);
    SHOW(race(discard_and_touch, add_to_each_page));
    SHOW(race(map_anew, add_to_each_page));

    move_onto();
    SHOW(race(move_onto, look_for_zeroes));
    map_anew();
    SHOW(race(move_away, add_and_count));
    SHOW(added - moved_away - sum(place));

    file = open("pages", O_RDWR | O_CREAT, 0600);
    place = map_file(1, MAP_PRIVATE);
    SHOW(race(discard_and_look, look_for_zeroes));
    SHOW(race(fetch_and_change_file, store_when_asked));
    SHOW(store_while_read_only_file_is_fetched());

    place = map_file(0, MAP_SHARED);
    added = 0;
    SHOW(race(save, add_and_count));
    SHOW(munmap(place, SIZE));
    SHOW(added - sum_in_file());

    /* With this much, a guest shares pages with its child. */
    memset(anonymous(80 << 20, READ_WRITE), 1, 80 << 20);
    place = anonymous(SIZE, READ_WRITE);
    added = 0;
    SHOW(race(fork_and_look, add_and_count));
    SHOW(added - sum(place));
}
