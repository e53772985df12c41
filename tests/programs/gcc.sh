# shellcheck shell=sh
# Builds a library in C and a program in C++ side by side, and then only what has changed.
echo 'int answer(void) { return 41; }' >answer.c
cat >main.cc <<'END'
#include <cstdio>
extern "C" int answer();
int main() { try { throw answer(); } catch (int thrown) { std::printf("%d\n", thrown); } }
END
cat >Makefile <<'END'
main: main.o libanswer.so; $(CXX) -o $@ main.o -L. -lanswer -Wl,-rpath,$(CURDIR)
libanswer.so: answer.c; $(CC) -O2 -flto -shared -fPIC -o $@ $^
END
make -sj4 && ./main
make -q && sed -i s/41/42/ answer.c
make -j4 | grep -c main.cc || true
./main
