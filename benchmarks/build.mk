$(eval $(call c_guest,build/tests/bench_block.nabla,benchmarks/guests/block.c tests/guests/console.h,benchmarks/guests/block.json))
TEST_GUESTS += build/tests/bench_block.nabla
$(eval $(call c_guest,build/tests/null_hypercall.nabla,benchmarks/guests/null_hypercall.c tests/guests/console.h,$(NO_DEVICES)))
TEST_GUESTS += build/tests/null_hypercall.nabla

.PHONY: bench
BENCH := all
ROUNDS := 3

# make bench [QUICK=1] [ROUNDS=N] [BENCH='NAME...'] [SKIP='NAME...']
bench:
	ci/setup test
	$(MAKE) --no-print-directory all test-guests
	@mkdir -p build/bench
	benchmarks/run $(BENCH) $(SKIP:%=--skip=%) $(if $(filter-out 0,$(QUICK)),--quick,--rounds=$(ROUNDS)) \
		--json=build/bench/figures.json --html=build/bench/index.html
	@echo "The report is build/bench/index.html"

# The OCaml web server's own source, as a Linux program.
NATIVE_WEB := solo5/ocaml/os/device.ml benchmarks/guests/web_native/nabla.ml \
	$(patsubst %,unikernels/web/%.ml,path tar_header archive channel unikernel main)
NATIVE_WEB_FLAGS := -package 'lwt.unix cstruct cohttp-lwt magic-mime' -thread
TEST_GUESTS += build/tests/web_native

build/tests/web_native: $(NATIVE_WEB)
	@mkdir -p $(@D)
	$(call compile_ocaml,build/ocaml/web_native,$^,$(NATIVE_WEB_FLAGS))
	$(OCAMLOPT) $(NATIVE_WEB_FLAGS) -linkpkg -o $@ $(call compiled_ocaml,build/ocaml/web_native,$^)
