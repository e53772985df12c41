PRODUCT += build/include/nabla_sandbox.h build/examples/sandboxed-server

build/include/nabla_sandbox.h: libos/include/nabla_sandbox.h
	install -D -m 644 $< $@
build/examples/sandboxed-server: unikernels/sandbox/server.c build/include/nabla_sandbox.h
	@mkdir -p $(@D)
	$(CC) -O2 -Wall -Wextra -Werror -static-pie -Ibuild/include -o $@ $<
