$(eval $(call host_program,solo5-netserver,build/lib/solo5-nabla/solo5-netserver))
