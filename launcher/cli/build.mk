COMMANDS := build/lib/solo5-nabla/solo5-nabla-commands
MAN_PAGE := build/share/man/man1/solo5-nabla.1
PRODUCT += build/bin/solo5-nabla build/bin/solo5-spt build/bin/solo5-hvt $(MAN_PAGE)

# At a fixed address it has no pages to relocate, each time a guest starts.
build/bin/solo5-nabla: FORCE
	$(CARGO) rustc --quiet --profile launcher -p solo5-nabla --bin solo5-nabla -- -C relocation-model=static
	@$(call publish,$(dir $(RELEASE))launcher/solo5-nabla,$@)

build/bin/solo5-spt build/bin/solo5-hvt: | build/bin/solo5-nabla
	ln -sf solo5-nabla $@

$(eval $(call host_program,solo5-nabla-commands,$(COMMANDS)))

# With it come the other pages, and the shells' completions.
$(MAN_PAGE): $(COMMANDS)
	$(COMMANDS) manual build/share
