PRODUCT += build/lib/solo5-nabla/solo5-nabla-archive

build/lib/solo5-nabla/solo5-nabla-archive: FORCE
	$(CARGO) build --quiet --release -p nabla-archive
	@$(call publish,$(RELEASE)/$(notdir $@),$@)
