/* Holds a real xrstor, which the library OS can't replace where it lies. It exits with the value that this restores. */
int main(void)
{
    static _Alignas(64) char state[1024];
    int value = 7;
    __asm__ volatile("movd %0, %%xmm3; xsave (%1); pxor %%xmm3, %%xmm3; xrstor (%1); movd %%xmm3, %0"
                     : "+r"(value)
                     : "D"(state), "a"(2), "d"(0)
                     : "xmm3", "memory");
    return value;
}
