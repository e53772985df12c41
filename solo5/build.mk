# The guest's toolchain, and two rules with which any folder builds a guest:
#
#   $(eval $(call c_guest,OUTPUT,SOURCES,MANIFEST[,FLAGS]))        SOURCES are .c, .S, .o and .a files, and their headers
#   $(eval $(call rust_guest,OUTPUT,PACKAGE,MANIFEST[,OBJECTS]))   PACKAGE is a staticlib in the workspace

TRIPLE := x86_64-solo5-none-static
GUEST_CC := build/bin/$(TRIPLE)-cc
GUEST_CFLAGS := -std=gnu11 -O2 -g -Wall -Wextra -Werror
ELFTOOL := build/bin/solo5-elftool
NO_DEVICES := solo5/toolchain/no-devices.json

GUEST_HEADERS := $(patsubst solo5/include/%,build/include/solo5/%,$(wildcard solo5/include/*.h))
GUEST_COMPILER := $(GUEST_CC) $(GUEST_HEADERS) build/include/$(TRIPLE)/limits.h build/lib/$(TRIPLE)/link.sh
TOOLCHAIN := $(GUEST_COMPILER) $(ELFTOOL) build/bin/$(TRIPLE)-ld build/bin/$(TRIPLE)-objcopy build/bin/$(TRIPLE)-domain \
	$(addprefix build/lib/$(TRIPLE)/,solo5_pie.lds solo5_fixed.lds solo5_nabla.o solo5_stub.o)
PRODUCT += $(TOOLCHAIN)

build/bin/$(TRIPLE)-%: solo5/toolchain/%
	install -D -m 755 $< $@
build/include/solo5/%.h: solo5/include/%.h
	install -D -m 644 $< $@
build/include/$(TRIPLE)/limits.h: solo5/toolchain/limits.h
	install -D -m 644 $< $@
build/lib/$(TRIPLE)/link.sh: solo5/toolchain/link.sh
	install -D -m 644 $< $@
build/lib/$(TRIPLE)/solo5_%.lds: solo5/bindings/solo5.lds $(GUEST_COMPILER)
	$(GUEST_CC) -E -P -x c $(if $(filter fixed,$*),-DFIXED) -o $@ $<

$(ELFTOOL): FORCE
	$(CARGO) build --quiet --release -p solo5-elftool
	@$(call publish,$(RELEASE)/solo5-elftool,$@)

# The bindings run before the canary is set, so they have none. They export only what BINDINGS_EXPORTS lists.
BINDINGS := $(filter-out solo5/bindings/abi_%,$(wildcard solo5/bindings/*.[cS]))
BINDINGS_EXPORTS := 'solo5_*' _start __stack_chk_guard __stack_chk_fail memcpy memmove memset memcmp bcmp strlen
build/lib/$(TRIPLE)/solo5_%.o: solo5/bindings/abi_%.c $(BINDINGS) solo5/bindings/bindings.h $(GUEST_COMPILER)
	$(GUEST_CC) $(GUEST_CFLAGS) -fno-stack-protector -ffunction-sections -r -o $@ $< $(BINDINGS)
	objcopy --wildcard $(addprefix --keep-global-symbol=,$(BINDINGS_EXPORTS)) $@

# The Rust SDK's sources, in a workspace of their own, so that an installed copy can build Rust guests.
SDK := build/share/solo5-nabla/rust
SDK_SOURCES := $(wildcard $(foreach crate,abi sdk macros tcp,solo5/$(crate)/Cargo.toml solo5/$(crate)/src/*.* solo5/$(crate)/src/*/*.rs))
PRODUCT += $(SDK)/Cargo.toml
$(SDK)/Cargo.toml: Cargo.toml $(SDK_SOURCES)
	rm -rf $(SDK) && mkdir -p $(SDK) && cp --parents $(SDK_SOURCES) $(SDK)
	sed -e '/^members = /,/^]/c members = ["solo5/*"]' -e '/path = /{\,"solo5/\(abi\|sdk\|macros\|tcp\)",!d}' $< >$@

build/manifests/%.o: %.json $(TOOLCHAIN)
	@mkdir -p $(@D)
	$(ELFTOOL) gen-manifest $< $(@:.o=.c)
	$(GUEST_CC) -c -o $@ $(@:.o=.c)

define c_guest
$(1): $(2) build/manifests/$(3:.json=.o) $$(TOOLCHAIN)
	@mkdir -p $$(@D)
	$$(GUEST_CC) $$(GUEST_CFLAGS) -z solo5-abi=nabla -o $$@ $(filter-out %.h,$(2)) build/manifests/$(3:.json=.o) $(4)
endef

define rust_guest
build/rust/$(2).a: FORCE
	$$(CARGO) build --quiet --profile bare -p $(2)
	@$$(call publish,$$(BARE)/lib$(subst -,_,$(2)).a,$$@)
$(call c_guest,$(1),$(4) build/rust/$(2).a,$(3),-Xlinker --gc-sections)
endef

include $(wildcard solo5/*/build.mk)
