INSTANCES := build/lib/solo5-nabla/solo5-nabla-instances
MAN_PAGE := build/share/man/man1/solo5-nabla.1
PRODUCT += $(MAN_PAGE)

$(eval $(call host_program,solo5-nabla-instances,$(INSTANCES)))

# With it come the other pages, and the shells' completions.
$(MAN_PAGE): $(INSTANCES)
	$(INSTANCES) manual build/share
