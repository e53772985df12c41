/* Printing and command-line words, for test guests that have no libc. */
#ifndef CONSOLE_H
#define CONSOLE_H

#include <solo5.h>

static inline void print(const char *text)
{
    size_t length = 0;
    while (((const volatile char *)text)[length])
        length++;
    solo5_console_write(text, length);
}

/* Prints "LABEL VALUE" on a line. */
static inline void report(const char *label, uint64_t value)
{
    char digits[24];
    size_t at = sizeof digits;
    digits[--at] = '\n';
    do
        digits[--at] = (char)('0' + value % 10);
    while (value /= 10);
    digits[--at] = ' ';
    print(label);
    solo5_console_write(digits + at, sizeof digits - at);
}

/* Whether the line's next word is `word`. If so, the line moves past it. */
static inline bool take_word(const char **line, const char *word)
{
    const char *at = *line;
    while (*word && *at == *word)
        at++, word++;
    if (*word || (*at && *at != ' '))
        return false;
    *line = at + (*at == ' ');
    return true;
}

static inline uint64_t take_number(const char **line)
{
    uint64_t number = 0;
    for (; **line >= '0' && **line <= '9'; ++*line)
        number = number * 10 + (uint64_t)(**line - '0');
    *line += **line == ' ';
    return number;
}

#define TEXT_OF(line) #line
#define LINE_TEXT(line) TEXT_OF(line)
#define EXPECT(condition)                                                      \
    do {                                                                       \
        if (!(condition)) {                                                    \
            print("line " LINE_TEXT(__LINE__) ": not so: " #condition "\n");   \
            solo5_exit(SOLO5_EXIT_FAILURE);                                    \
        }                                                                      \
    } while (0)

#endif
