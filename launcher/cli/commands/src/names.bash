
# Adds the names of instances, images and volumes to the options above.
_solo5_nabla_with_names() {
    local current=${COMP_WORDS[COMP_CWORD]} names
    local -a listing=()
    if ((COMP_CWORD > 1)) && [[ $current != -* ]]; then
        case "${COMP_WORDS[1]} ${COMP_WORDS[2]}" in
        attach\ * | exec\ * | kill\ * | pause\ * | port\ * | stats\ * | stop\ * | top\ * | unpause\ * | wait\ *)
            listing=(ps --format '{{.Names}}')
            ;;
        commit\ * | diff\ * | export\ * | inspect\ * | logs\ * | rename\ * | restart\ * | rm\ * | start\ *)
            listing=(ps --all --format '{{.Names}}')
            ;;
        create\ * | policy\ * | push\ * | rmi\ * | run\ * | save\ * | tag\ *) listing=(images) ;;
        'volume inspect' | 'volume rm') ((COMP_CWORD == 2)) || listing=(volume ls --quiet) ;;
        esac
    fi
    if ((${#listing[@]} == 0)); then
        _solo5__nabla "$@"
        return
    fi
    names=$("$1" "${listing[@]}" 2>/dev/null)
    [[ ${listing[0]} != images ]] || names=$(awk 'NR > 1 { print $2 == "latest" ? $1 : $1 ":" $2 }' <<<"$names")
    mapfile -t COMPREPLY < <(awk -v start="$current" 'NF && (start == "" || index($0, start) == 1)' <<<"$names")
}
complete -F _solo5_nabla_with_names -o bashdefault -o default solo5-nabla
