# shellcheck shell=sh
# A sieve that the JIT must trace, and a callback from C.
luajit - <<'END'
local ffi, crossed, primes = require("ffi"), {}, 0
for n = 2, 2000000 do
  if not crossed[n] then
    primes = primes + 1
    for multiple = n * 2, 2000000, n do crossed[multiple] = true end
  end
end
ffi.cdef("void qsort(void *, size_t, size_t, int (*)(const int *, const int *));")
local numbers = ffi.new("int[3]", 3, 1, 2)
ffi.C.qsort(numbers, 3, 4, function(a, b) return a[0] - b[0] end)
print(primes, require("jit.util").traceinfo(1) ~= nil, numbers[0], numbers[2])
END
