PRODUCT += build/bin/solo5-nabla-oci

# As `solo5-nabla` is built, and for the same reason: an engine runs it three times for each container.
build/bin/solo5-nabla-oci: FORCE
	$(CARGO) rustc --quiet --profile launcher -p solo5-nabla-oci --bin solo5-nabla-oci -- -C relocation-model=static
	@$(call publish,$(dir $(RELEASE))launcher/solo5-nabla-oci,$@)

PRODUCT += $(patsubst launcher/oci/share/%,build/share/solo5-nabla/oci/%,$(wildcard launcher/oci/share/*))

build/share/solo5-nabla/oci/%: launcher/oci/share/%
	install -D -m 644 $< $@
