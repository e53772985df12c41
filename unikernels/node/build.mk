# The tests have no network, so what the recipe would download is fetched for them here.
TEST_GUESTS += build/debian/node

build/debian/node: unikernels/node/unpack
	unikernels/node/unpack $@
	@touch $@
