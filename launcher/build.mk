include launcher/instances/build.mk

PRODUCT += build/bin/solo5-nabla build/bin/solo5-spt build/bin/solo5-hvt

# At a fixed address it has no pages to relocate, each time a guest starts.
build/bin/solo5-nabla: FORCE
	$(CARGO) rustc --quiet --profile launcher -p solo5-nabla --bin solo5-nabla -- -C relocation-model=static
	@$(call publish,$(dir $(RELEASE))launcher/solo5-nabla,$@)

build/bin/solo5-spt build/bin/solo5-hvt: | build/bin/solo5-nabla
	ln -sf solo5-nabla $@

include launcher/oci/build.mk
$(eval $(call host_program,solo5-nabla-image,build/lib/solo5-nabla/solo5-nabla-image))
