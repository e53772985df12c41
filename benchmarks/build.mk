$(eval $(call c_guest,build/tests/bench_block.nabla,benchmarks/guests/block.c tests/guests/console.h,benchmarks/guests/block.json))
TEST_GUESTS += build/tests/bench_block.nabla
