$(eval $(call host_program,solo5-netserver,build/bin/solo5-netserver))
