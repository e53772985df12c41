TENDER_PARTS := $(addprefix build/lib/solo5-nabla/solo5-nabla-,core compat init)
PRODUCT += $(TENDER_PARTS)

$(TENDER_PARTS) &: FORCE
	$(CARGO) build --quiet --profile bare -p tender-core -p tender-compat -p tender-init
	@$(foreach part,$(TENDER_PARTS),$(call publish,$(BARE)/$(notdir $(part)),$(part)) &&) true

# The core with a switch for each defence. Its own target folder keeps it apart from the product.
TEST_GUESTS += build/tests/weakened-core

build/tests/weakened-core: FORCE
	$(CARGO) rustc --quiet --profile bare --target-dir target/weakened -p tender-core -- --cfg weakened
	@$(call publish,$(BARE:target/%=target/weakened/%)/solo5-nabla-core,$@)
