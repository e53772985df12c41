# Each NAME.c here becomes build/tests/NAME.nabla, with NAME.json as its manifest if there is one.

define test_guest
TEST_GUESTS += build/tests/$(notdir $(1)).nabla
$(call c_guest,build/tests/$(notdir $(1)).nabla,$(1).c $(wildcard tests/guests/*.h),$(or $(wildcard $(1).json),$(NO_DEVICES)))
endef

$(foreach source,$(wildcard tests/guests/*.c),$(eval $(call test_guest,$(source:.c=))))

include $(wildcard tests/guests/*/build.mk)
