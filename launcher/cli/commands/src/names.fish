complete -c solo5-nabla -f -n "__fish_solo5_nabla_using_subcommand attach exec kill port stats stop top wait" -a "(solo5-nabla ps --format '{{.Names}}')"
complete -c solo5-nabla -f -n "__fish_solo5_nabla_using_subcommand commit diff export inspect logs restart rm start" -a "(solo5-nabla ps --all --format '{{.Names}}')"
