$(eval $(call c_guest,build/unikernels/hello.nabla,unikernels/hello/hello.c,unikernels/hello/manifest.json))
$(eval $(call c_guest,build/unikernels/ping.nabla,unikernels/ping/ping.c,unikernels/ping/manifest.json))
$(eval $(call rust_guest,build/unikernels/kv.nabla,kv,unikernels/kv/manifest.json))
PRODUCT += $(addprefix build/unikernels/,hello.nabla ping.nabla kv.nabla)

# A separate make, because what can be built depends on what is installed.
.PHONY: run
run:
	@ci/setup run
	@echo "Building; the first time takes a few minutes."
	@$(MAKE) --silent --no-print-directory all
	@unikernels/kv/demo

include $(wildcard unikernels/*/build.mk)
