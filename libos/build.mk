LIBOS := build/lib/solo5-nabla/libos.nabla
PRODUCT += $(LIBOS)

$(eval $(call rust_guest,$(LIBOS),libos-guest,$(NO_DEVICES)))
$(LIBOS): private GUEST_CC := libos/link $(LIBOS) $(GUEST_CC)

$(eval $(call host_program,libos-flusher,build/lib/solo5-nabla/flusher))

# The programs that tests/test_linux.py runs both natively and in a guest, each linked in the ways that it asks for.
LINUX_TESTS := build/tests/linux
LINUX_CFLAGS := -O1 -g -Wall -Wextra -Werror -Wno-unused-result -pthread
LINUX_PROGRAMS := $(patsubst tests/linux/%.c,%,$(wildcard tests/linux/*.c))
TEST_GUESTS += $(addprefix $(LINUX_TESTS)/,$(LINUX_PROGRAMS))
TEST_GUESTS += $(foreach way,static musl,$(patsubst %,$(LINUX_TESTS)/%.$(way),$(filter kernel_%,$(LINUX_PROGRAMS))))
TEST_GUESTS += $(patsubst tests/linux/guest/%.c,$(LINUX_TESTS)/guest/%,$(wildcard tests/linux/guest/*.c))
TEST_GUESTS += $(LINUX_TESTS)/guest/busy.static

$(LINUX_TESTS)/guest/intruder: tests/guests/jump.h
$(filter $(LINUX_TESTS)/guest/cores_%,$(TEST_GUESTS)): tests/linux/guest/cores.h
$(LINUX_TESTS)/guest/debugged: LINUX_CFLAGS += -O0
$(LINUX_TESTS)/guest/trampoline: LINUX_CFLAGS += -Wl,-z,execstack
$(LINUX_TESTS)/files_aio: LINUX_LIBRARIES := -laio
$(LINUX_TESTS)/%: tests/linux/%.c $(wildcard tests/linux/*.h)
	@mkdir -p $(@D)
	gcc $(LINUX_CFLAGS) -o $@ $< -lm $(LINUX_LIBRARIES)
$(LINUX_TESTS)/%.static: tests/linux/%.c $(wildcard tests/linux/*.h)
	@mkdir -p $(@D)
	gcc $(LINUX_CFLAGS) -static -o $@ $< -lm
$(LINUX_TESTS)/%.musl: tests/linux/%.c $(wildcard tests/linux/*.h)
	@mkdir -p $(@D)
	musl-gcc $(LINUX_CFLAGS) -o $@ $<

TEST_GUESTS += $(patsubst %,$(LINUX_TESTS)/guest/sanitized.%,address leak thread)
$(LINUX_TESTS)/guest/sanitized.%: tests/linux/guest/sanitized.c
	@mkdir -p $(@D)
	gcc $(LINUX_CFLAGS) -fsanitize=$* -o $@ $<

# Libraries that hold the bytes of key instructions. As gold does, the last two have their constants among their code.
TEST_GUESTS += $(patsubst %,$(LINUX_TESTS)/guest/%.so,key_bytes key_data key_data_near)
$(LINUX_TESTS)/guest/key_bytes.so: tests/linux/guest/key_bytes.c
$(LINUX_TESTS)/guest/key_data.so $(LINUX_TESTS)/guest/key_data_near.so: tests/linux/guest/key_data.c
$(LINUX_TESTS)/guest/key_data%so: LINUX_CFLAGS += -Wl,-z,noseparate-code
$(LINUX_TESTS)/guest/key_data_near.so: LINUX_CFLAGS += -DPADDING=1
$(LINUX_TESTS)/guest/%.so: tests/linux/check.h
	@mkdir -p $(@D)
	gcc $(LINUX_CFLAGS) -shared -fPIC -o $@ $(filter %.c,$^)
