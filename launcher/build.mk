include launcher/cli/build.mk
include launcher/oci/build.mk
$(eval $(call host_program,solo5-nabla-image,build/lib/solo5-nabla/solo5-nabla-image))
