$(eval $(call host_program,solo5-blkserver,build/bin/solo5-blkserver))
$(eval $(call host_program,blk-keeper,build/lib/solo5-nabla/keeper))
$(eval $(call host_program,blk-reconnector,build/lib/solo5-nabla/reconnector))

BLKSERVER_UNIT := build/share/solo5-nabla/systemd/solo5-blkserver.service
PRODUCT += $(BLKSERVER_UNIT)

$(BLKSERVER_UNIT): blkserver/solo5-blkserver.service
	install -D -m 644 $< $@
