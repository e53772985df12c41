BLKSERVER := build/bin/solo5-blkserver build/lib/solo5-nabla/keeper
BLKSERVER_UNIT := build/share/solo5-nabla/systemd/solo5-blkserver.service
PRODUCT += $(BLKSERVER) $(BLKSERVER_UNIT)

$(BLKSERVER) &: FORCE
	$(CARGO) build --quiet --release -p solo5-blkserver -p tender-keeper
	@$(call publish,$(RELEASE)/solo5-blkserver,build/bin/solo5-blkserver)
	@$(call publish,$(RELEASE)/keeper,build/lib/solo5-nabla/keeper)

$(BLKSERVER_UNIT): blkserver/solo5-blkserver.service
	install -D -m 644 $< $@
