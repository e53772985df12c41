# What OCaml guests link, and a rule with which any folder builds one:
#
#   $(eval $(call ocaml_guest,OUTPUT,SOURCES,MANIFEST,PACKAGES))   SOURCES are .ml files, each after those it uses
#
# Add such a guest to PRODUCT as $(call if_ocaml,OUTPUT): `make` leaves it out where OCaml isn't installed.

MUSL ?= /usr/lib/x86_64-linux-musl/libc.a
HAVE_OCAML := $(shell test -f $(MUSL) && ocamlfind query cohttp-lwt cstruct magic-mime >/dev/null 2>&1 && echo yes)
if_ocaml = $(if $(HAVE_OCAML),$(1))

OCAML_CC := build/bin/x86_64-solo5-ocaml-cc
OCAML_LIBC := build/lib/x86_64-solo5-ocaml
OCAML_PACKAGE := build/lib/ocaml/solo5-nabla
OCAMLOPT := OCAMLPATH=build/lib/ocaml ocamlfind ocamlopt -g -strict-sequence -w +a-4-40-41-42-44-70 -warn-error +a

OCAML_TOOLCHAIN := $(TOOLCHAIN) $(OCAML_CC) $(addprefix $(OCAML_LIBC)/,libshim.a libmusl.a libnative.a libm.a) \
	$(OCAML_PACKAGE)/nabla.cmxa
PRODUCT += $(call if_ocaml,$(OCAML_TOOLCHAIN))

$(OCAML_CC): solo5/ocaml/cc
	install -D -m 755 $< $@

build/ocaml/%.o: solo5/ocaml/%.c $(wildcard solo5/ocaml/*/*.h) $(OCAML_CC) $(GUEST_COMPILER)
	@mkdir -p $(@D)
	$(OCAML_CC) $(GUEST_CFLAGS) -isystem "$$(ocamlfind ocamlopt -where)" -c -o $@ $<

$(OCAML_LIBC)/libshim.a: $(patsubst solo5/%.c,build/%.o,$(wildcard solo5/ocaml/libc/*.c))
	@mkdir -p $(@D) && rm -f $@
	ar rcs $@ $^

$(OCAML_LIBC)/libmusl.a: $(MUSL) solo5/ocaml/strip-musl
	@mkdir -p $(@D)
	solo5/ocaml/strip-musl $< $@

$(OCAML_LIBC)/libm.a:
	@mkdir -p $(@D)
	ar rcs $@

$(OCAML_LIBC)/libnative.a: FORCE
	$(CARGO) build --quiet --profile bare -p solo5-ocaml
	@$(call publish,$(BARE)/libsolo5_ocaml.a,$@)

# $(call compile_ocaml,FOLDER,SOURCES,FLAGS) compiles in order, and keeps the results out of the source tree.
compile_ocaml = rm -rf $(1) && mkdir -p $(1) && for source in $(2); do \
	$(OCAMLOPT) $(3) -I $(1) -o $(1)/$$(basename $${source%.*}) -c $$source || exit; done
compiled_ocaml = $(patsubst %.ml,$(1)/%.cmx,$(notdir $(filter %.ml,$(2))))

OCAML_OS := $(addprefix solo5/ocaml/os/,device.ml $(foreach name,time main block tcp,$(name).mli $(name).ml))
OCAML_STUBS := build/ocaml/os/solo5_stubs.o build/ocaml/os/tcp_stubs.o
$(OCAML_PACKAGE)/nabla.cmxa: $(OCAML_OS) solo5/ocaml/os/META $(OCAML_STUBS)
	$(call compile_ocaml,build/ocaml/nabla,$(OCAML_OS),-for-pack Nabla -package 'lwt cstruct')
	install -D -m 644 -t $(@D) solo5/ocaml/os/META
	ar rcs $(@D)/libnabla_stubs.a $(OCAML_STUBS)
	$(OCAMLOPT) -pack -o $(@D)/nabla.cmx $(call compiled_ocaml,build/ocaml/nabla,$(OCAML_OS))
	$(OCAMLOPT) -a -o $@ $(@D)/nabla.cmx -cclib -lnabla_stubs

# The link is the one that `mirage configure -t spt` asks of dune.
define ocaml_guest
$(1): $(2) build/manifests/$(3:.json=.o) $$(OCAML_TOOLCHAIN)
	@mkdir -p $$(@D)
	$$(call compile_ocaml,build/ocaml/$(notdir $(1)),$(2),-package 'solo5-nabla $(4)')
	$$(OCAMLOPT) -cc $$(OCAML_CC) -package 'solo5-nabla $(4)' -linkpkg -o $$@ \
		$$(call compiled_ocaml,build/ocaml/$(notdir $(1)),$(2)) build/manifests/$(3:.json=.o) -cclib "-z solo5-abi=spt"
endef
