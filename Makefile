# Each folder's build.mk adds what `make` builds to PRODUCT, and the guests that only tests need to TEST_GUESTS.

PREFIX ?= /usr/local
CARGO ?= cargo
# Where cargo leaves the host's programs, and what runs without libc.
RELEASE := target/x86_64-unknown-linux-gnu/release
BARE := target/x86_64-unknown-linux-gnu/bare

PRODUCT :=
TEST_GUESTS :=
RECIPES := $(addprefix unikernels/,recipe.sh nginx node python redis)

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.PHONY: all test-guests host-programs install clean FORCE

# $(call publish,FROM,TO) copies only what changed, so that what depends on TO isn't made again for nothing.
publish = install -C -D -m 755 $(1) $(2)

# $(eval $(call host_program,PACKAGE,TO)). One run of cargo builds them all, or it would build their libraries again for each.
define host_program
HOST_PACKAGES += $(1)
PRODUCT += $(2)
$(2): host-programs
	@$$(call publish,$$(RELEASE)/$$(@F),$$@)
endef

host-programs:
	$(CARGO) build --quiet --release $(HOST_PACKAGES:%=-p %)

# solo5/ comes first: the others build guests with its toolchain.
include $(wildcard solo5/build.mk) $(filter-out solo5/build.mk,$(wildcard */build.mk)) $(wildcard tests/guests/build.mk)

all: $(PRODUCT)

test-guests: $(TEST_GUESTS)

# Whatever the umask: a guest that root starts runs the core as another user.
install: all
	install -d "$(DESTDIR)$(PREFIX)/share/solo5-nabla/recipes"
	umask 022 && cp -RP --remove-destination $(wildcard build/bin build/lib build/include build/share) "$(DESTDIR)$(PREFIX)"
	umask 022 && cp -R --remove-destination build/unikernels docs "$(DESTDIR)$(PREFIX)/share/solo5-nabla"
	sed -i 's|\.\./solo5/include/|../../../include/solo5/|g; s|\.\./libos/include/|../../../include/|g' \
		"$(DESTDIR)$(PREFIX)/share/solo5-nabla/docs/"*.md
	umask 022 && cp -R --remove-destination $(RECIPES) "$(DESTDIR)$(PREFIX)/share/solo5-nabla/recipes"

clean:
	rm -rf build target
