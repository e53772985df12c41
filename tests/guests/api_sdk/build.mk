$(eval $(call rust_guest,build/tests/api_sdk.nabla,api-sdk,tests/guests/api_sdk/manifest.json))
TEST_GUESTS += build/tests/api_sdk.nabla

# The same guest, saying how many requests each of its submissions holds.
API_SDK_COUNTED := tests/guests/api_sdk/count_batches.c build/rust/api-sdk.a
$(eval $(call c_guest,build/tests/api_sdk_counted.nabla,$(API_SDK_COUNTED),tests/guests/api_sdk/manifest.json,\
	-Xlinker --gc-sections -Xlinker --wrap=solo5_block_submit))
TEST_GUESTS += build/tests/api_sdk_counted.nabla
