INSTANCES := build/lib/solo5-nabla/solo5-nabla-instances
MAN_PAGE := build/share/man/man1/solo5-nabla.1
PRODUCT += $(INSTANCES) $(MAN_PAGE)

$(INSTANCES): FORCE
	$(CARGO) build --quiet --release -p solo5-nabla-instances
	@$(call publish,$(RELEASE)/$(@F),$@)

# With it come the other pages, and the shells' completions.
$(MAN_PAGE): $(INSTANCES)
	$(INSTANCES) manual build/share
