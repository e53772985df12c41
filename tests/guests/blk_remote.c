/*
 * Does to its device "disk" what a test tells it, and answers each command with one line. The first sector of
 * "control" holds a counter, which the test changes after it has put a struct command in the second.
 */
#include <solo5_nabla.h>

enum verb { EXIT, INFO, READ, WRITE, FLUSH, DISCARD, CHURN, READ_WITHOUT_SLEEP, SLEEP };

struct command {
    uint64_t verb, offset, size, value;
};

#define MOST_BYTES (4u << 20)
#define LANES 32
/* Churn works on cells, and keeps a version for each. */
#define CELL 4096u
#define MOST_CELLS 4096u
#define MOST_RUN 8u
#define WORDS (CELL / 8)

static solo5_handle_t disk, control;
static struct solo5_block_info info;
static uint8_t bytes[MOST_BYTES], counter;

static void answer(uint64_t first, uint64_t second)
{
    char line[48], *at = line + sizeof line;
    uint64_t numbers[] = {second, first};
    for (int i = 0; i < 2; i++) {
        *--at = i == 0 ? '\n' : ' ';
        do
            *--at = (char)('0' + numbers[i] % 10);
        while (numbers[i] /= 10);
    }
    solo5_console_write(at, (size_t)(line + sizeof line - at));
}

static bool has_command(void)
{
    uint8_t sector[512];
    solo5_block_read(control, 0, sector, sizeof sector);
    return sector[0] != counter;
}

static void yield_for(solo5_time_t nanoseconds)
{
    solo5_handle_set_t ready;
    solo5_yield(solo5_clock_monotonic() + nanoseconds, &ready);
}

static uint64_t queue_one(uint32_t operation, const struct command *command, bool may_sleep)
{
    struct solo5_block_request request = {0, command->offset, bytes, command->size, operation, 0};
    struct solo5_block_completion completion;
    size_t count;
    solo5_result_t result = solo5_block_submit(disk, &request, 1, &count);
    if (result != SOLO5_R_OK)
        return result;
    while (solo5_block_collect(disk, &completion, 1, &count), count == 0)
        if (may_sleep)
            yield_for(1000000000000);
    return completion.result;
}

/* The byte that fills the range, or 256 if there are several. */
static uint64_t filling(size_t size)
{
    for (size_t i = 1; i < size; i++)
        if (bytes[i] != bytes[0])
            return 256;
    return bytes[0];
}

static struct lane {
    uint64_t first, count, words[MOST_RUN * WORDS];
    bool writes, busy;
} lanes[LANES + 1];
static uint32_t versions[MOST_CELLS];
static bool taken[MOST_CELLS];
static uint64_t seed, state, cells, faults;

static uint64_t draw(uint64_t bound)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % bound;
}

/* No two words of any cell, version or guest are alike. */
static uint64_t word(uint64_t cell, uint64_t index)
{
    return versions[cell] ? seed << 52 | (uint64_t)versions[cell] << 21 | (cell * WORDS + index) : 0;
}

/* Requests in flight never overlap, so each read has one right answer. */
static bool begin(struct lane *lane, uint64_t first, uint64_t count, bool writes)
{
    for (uint64_t cell = first; cell < first + count; cell++)
        if (cell >= cells || taken[cell])
            return false;
    lane->first = first, lane->count = count, lane->writes = writes, lane->busy = true;
    for (uint64_t i = 0; i < count; i++) {
        taken[first + i] = true;
        versions[first + i] += writes;
        for (uint64_t j = 0; j < WORDS; j++)
            lane->words[i * WORDS + j] = writes ? word(first + i, j) : UINT64_MAX;
    }
    return true;
}

static void end(struct lane *lane, uint64_t result)
{
    faults += result != SOLO5_R_OK;
    for (uint64_t i = 0; i < lane->count * WORDS; i++)
        faults += lane->words[i] != word(lane->first + i / WORDS, i % WORDS);
    for (uint64_t i = 0; i < lane->count; i++)
        taken[lane->first + i] = false;
    lane->busy = false;
}

static void wait_for(uint64_t cell, bool writes)
{
    struct lane *lane = &lanes[LANES];
    uint8_t *buffer = (uint8_t *)lane->words;
    if (begin(lane, cell, 1, writes))
        end(lane, writes ? solo5_block_write(disk, cell * CELL, buffer, CELL)
                         : solo5_block_read(disk, cell * CELL, buffer, CELL));
}

/* Checked random I/O on a blank disk, queued and waiting, until the next command. Returns the requests done. */
static uint64_t churn(void)
{
    uint64_t done = 0, in_flight = 0, cursor = 0;
    cells = info.capacity / CELL < MOST_CELLS ? info.capacity / CELL : MOST_CELLS;
    for (bool more = true; more || in_flight; more = more && !has_command()) {
        struct solo5_block_completion completions[LANES];
        size_t count;
        for (uint64_t tag = 0; more && tag < LANES; tag++) {
            struct lane *lane = &lanes[tag];
            if (lane->busy || !begin(lane, draw(cells), 1 + draw(MOST_RUN), draw(2)))
                continue;
            struct solo5_block_request request = {tag, lane->first * CELL, lane->words, lane->count * CELL,
                                                  lane->writes ? SOLO5_BLOCK_WRITE : SOLO5_BLOCK_READ, 0};
            faults += solo5_block_submit(disk, &request, 1, &count) != SOLO5_R_OK;
            in_flight += count;
        }
        /* A sequential reader, with writes landing in what was read ahead for it. */
        for (int i = 0; i < 4; i++)
            wait_for(cursor++ % cells, false);
        if (draw(4) == 0)
            wait_for((cursor + draw(8)) % cells, true);
        if (draw(256) == 0)
            faults += solo5_block_flush(disk) != SOLO5_R_OK;
        if (in_flight)
            yield_for(1000000000000);
        solo5_block_collect(disk, completions, LANES, &count);
        for (size_t i = 0; i < count; i++)
            end(&lanes[completions[i].tag], completions[i].result);
        in_flight -= count, done += count;
    }
    for (uint64_t cell = 0; cell < cells; cell++)
        wait_for(cell, false);
    return done;
}

static void obey(const struct command *command)
{
    uint64_t result = 0, value = 0;
    switch (command->verb) {
    case INFO:
        result = info.capacity, value = info.block_size;
        break;
    case READ:
        result = solo5_block_read(disk, command->offset, bytes, command->size), value = filling(command->size);
        break;
    case READ_WITHOUT_SLEEP:
        result = queue_one(SOLO5_BLOCK_READ, command, false), value = filling(command->size);
        break;
    case WRITE:
        for (size_t i = 0; i < command->size; i++)
            bytes[i] = (uint8_t)command->value;
        result = solo5_block_write(disk, command->offset, bytes, command->size);
        break;
    case FLUSH:
        result = solo5_block_flush(disk);
        break;
    case DISCARD:
        result = queue_one(SOLO5_BLOCK_DISCARD, command, true);
        break;
    case CHURN:
        seed = state = command->value;
        answer(0, 0);
        value = churn(), result = faults;
        break;
    case SLEEP:
        answer(0, 0);
        for (;;)
            yield_for(1000000000000);
    default:
        solo5_exit(0);
    }
    answer(result, value);
}

int solo5_app_main(const struct solo5_start_info *start)
{
    struct solo5_block_info unused;
    (void)start;
    if (solo5_block_acquire("disk", &disk, &info) || solo5_block_acquire("control", &control, &unused))
        return 2;
    answer(0, 0);
    for (;;) {
        struct command sector[512 / sizeof(struct command)];
        while (!has_command())
            yield_for(2000000);
        solo5_block_read(control, 512, (uint8_t *)sector, sizeof sector);
        counter++;
        obey(sector);
    }
}
