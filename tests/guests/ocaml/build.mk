OCAML_TESTS := tests/guests/ocaml
$(eval $(call ocaml_guest,build/tests/ocaml_runtime.nabla,$(OCAML_TESTS)/ocaml_runtime.ml,$(NO_DEVICES),))
$(eval $(call ocaml_guest,build/tests/ocaml_devices.nabla,$(OCAML_TESTS)/ocaml_devices.ml,$(OCAML_TESTS)/ocaml_devices.json,))
TEST_GUESTS += build/tests/ocaml_runtime.nabla build/tests/ocaml_devices.nabla
