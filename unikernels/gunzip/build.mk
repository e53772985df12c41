# Debian's own zlib, unchanged. zlib.h wants the host's headers, so the host's compiler builds its caller.
build/gunzip/unpack.o: unikernels/gunzip/unpack.c
	@mkdir -p $(@D)
	$(CC) $(GUEST_CFLAGS) -fPIE -c -o $@ $<
build/gunzip/zlib.o: build/gunzip/unpack.o $(TOOLCHAIN)
	build/bin/$(TRIPLE)-domain zlib $@ $< "$$($(CC) -print-file-name=libz.a)"

$(eval $(call rust_guest,build/unikernels/gunzip.nabla,gunzip,unikernels/gunzip/manifest.json,build/gunzip/zlib.o))
PRODUCT += build/unikernels/gunzip.nabla
