FILESERVER := build/lib/solo5-nabla/fileserver
PRODUCT += $(FILESERVER)

$(FILESERVER): FORCE
	$(CARGO) build --quiet --release -p solo5-fileserver
	@$(call publish,$(RELEASE)/fileserver,$@)
