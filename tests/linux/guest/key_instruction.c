/* Holds a real xrstor, which the library OS doesn't know how to replace. */
int main(int count, char **arguments)
{
    if (count > 1)
        __asm__ volatile("xrstor (%0)" : : "D"(arguments));
}
