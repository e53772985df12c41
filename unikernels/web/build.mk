WEB_SOURCES := $(patsubst %,unikernels/web/%.ml,path tar_header archive channel unikernel main)
$(eval $(call ocaml_guest,build/unikernels/web.nabla,$(WEB_SOURCES),unikernels/web/manifest.json,cohttp-lwt magic-mime))
PRODUCT += $(call if_ocaml,build/unikernels/web.nabla)
TEST_GUESTS += build/unikernels/web.nabla
