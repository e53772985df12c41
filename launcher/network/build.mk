PRODUCT += build/lib/solo5-nabla/solo5-nabla-network

build/lib/solo5-nabla/solo5-nabla-network: FORCE
	$(CARGO) build --quiet --release -p nabla-network
	@$(call publish,$(RELEASE)/$(notdir $@),$@)
