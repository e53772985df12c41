TENDER_PARTS := build/lib/solo5-nabla/solo5-nabla-core build/lib/solo5-nabla/solo5-nabla-compat
PRODUCT += $(TENDER_PARTS)

$(TENDER_PARTS) &: FORCE
	$(CARGO) build --quiet --profile bare -p tender-core -p tender-compat
	@$(foreach part,$(TENDER_PARTS),$(call publish,$(BARE)/$(notdir $(part)),$(part)) &&) true
