$(eval $(call rust_guest,build/tests/domain_sdk.nabla,domain-sdk,$(NO_DEVICES)))
TEST_GUESTS += build/tests/domain_sdk.nabla
