$(eval $(call host_program,solo5-fileserver,build/lib/solo5-nabla/fileserver))
