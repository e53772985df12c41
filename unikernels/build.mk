$(eval $(call c_guest,build/unikernels/hello.nabla,unikernels/hello/hello.c,unikernels/hello/manifest.json))
PRODUCT += build/unikernels/hello.nabla

include $(wildcard unikernels/*/build.mk)
