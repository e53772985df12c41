# Images in Solo5's own ABIs, and tour.c with each of the manifests that the tests need.

FOREIGN := tests/guests/solo5
TOUR := tests/guests/tour.c tests/guests/console.h
FOREIGN_CFLAGS := $(GUEST_CFLAGS) -ffreestanding -fno-stack-protector -fno-pic -fcf-protection=none -Ibuild/include/solo5 \
	-static -nostdlib -Xlinker --build-id=none
TARGET.spt := 2
TARGET.hvt := 1

build/tests/solo5-abi%.lds: $(FOREIGN)/image.lds
	@mkdir -p $(@D)
	gcc -E -P -x c -DVERSION=$* -o $@ $<

build/tests/63-disks.json:
	@mkdir -p $(@D)
	echo '{"type": "solo5.manifest", "version": 1, "devices": [' \
		"$$(seq -s, -f '{"name": "d%02g", "type": "BLOCK_BASIC"}' 63)" ']}' >$@

# $(call foreign_guest,NAME.spt or NAME.hvt,SOURCES,MANIFEST,ABI VERSION,COMPILER[,FLAGS])
define foreign_guest
TEST_GUESTS += build/tests/$(1)
build/tests/$(1): $(2) $(FOREIGN)/devices.c $(FOREIGN)/$(subst .,,$(suffix $(1))).c solo5/bindings/memory.c \
		$(FOREIGN)/bindings.h build/manifests/$(3:.json=.o) build/tests/solo5-abi$(4).lds
	$(5) $$(FOREIGN_CFLAGS) -DTARGET=$(TARGET$(suffix $(1))) -DVERSION=$(4) $(6) -o $$@ \
		-T $$(filter %.lds,$$^) $$(filter %.c %.o,$$^)
endef

# $(call in_each_abi,NAME,SOURCES,MANIFEST)
define in_each_abi
$(call foreign_guest,$(1).spt,$(2),$(3),2,gcc)
$(call foreign_guest,$(1).hvt,$(2),$(3),2,gcc)
$(call foreign_guest,$(1)-abi1.spt,$(2),$(3),1,gcc)
$(call foreign_guest,$(1)-abi1.hvt,$(2),$(3),1,clang)
$(call foreign_guest,$(1)-clang.spt,$(2),$(3),2,clang)
$(call foreign_guest,$(1)-stripped.spt,$(2),$(3),2,gcc,-s -fcf-protection=full)
$(call foreign_guest,$(1)-unrecognised.spt,$(2),$(3),2,gcc,-O0)
$(call foreign_guest,$(1)-unrecognised.hvt,$(2),$(3),2,gcc,-DUNRECOGNISED)
endef

define tour_with_devices
TEST_GUESTS += build/tests/$(1).nabla
$(call c_guest,build/tests/$(1).nabla,$(TOUR),$(2))
$(call in_each_abi,$(1),$(TOUR),$(2))
endef

$(eval $(call in_each_abi,tour,$(TOUR),$(NO_DEVICES)))
$(eval $(call tour_with_devices,tour-disk,$(FOREIGN)/disk.json))
$(eval $(call tour_with_devices,tour-net,$(FOREIGN)/net.json))
$(eval $(call tour_with_devices,tour-63,build/tests/63-disks.json))
$(eval $(call foreign_guest,fault.spt,tests/guests/fault.c,$(NO_DEVICES),2,gcc))
$(eval $(call foreign_guest,ping.spt,$(wildcard unikernels/ping/*.c),unikernels/ping/manifest.json,2,gcc))
$(eval $(call foreign_guest,tour-both.spt,$(TOUR),$(FOREIGN)/both.json,2,gcc))
