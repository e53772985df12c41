.PHONY: deb

DEB_FOLDER ?= build

deb: all
	packaging/deb "$(DEB_FOLDER)"
