PRODUCT += build/bin/solo5-nabla build/bin/solo5-spt build/bin/solo5-hvt

build/bin/solo5-nabla: FORCE
	$(CARGO) build --quiet --release -p solo5-nabla
	@$(call publish,$(RELEASE)/solo5-nabla,$@)

build/bin/solo5-spt build/bin/solo5-hvt: | build/bin/solo5-nabla
	ln -sf solo5-nabla $@
