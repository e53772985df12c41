# shellcheck shell=bash disable=SC2034,SC2154
# How the cc and ld wrappers link a guest. Each sets $prefix, and defines `link_as pie|fixed`.

libraries=$prefix/lib/x86_64-solo5-none-static

# Sets $abi, $position (pie, fixed, or empty if the caller doesn't mind), and $arguments to all the others.
parse_arguments() {
    abi='' position='' arguments=()
    while (($#)); do
        if [[ $1 == -z && ${2-} == solo5-abi=* ]]; then
            shift
            abi=${1#*=}
        else
            case $1 in
            -zsolo5-abi=* | -Wl,-z,solo5-abi=*) abi=${1#*=} ;;
            -pie | -static-pie) position=pie ;;
            -no-pie | --no-pie) position=fixed ;;
            -static) ;; # Every guest is, and to a compiler it would also mean -no-pie.
            *) arguments+=("$1") ;;
            esac
        fi
        shift
    done
}

# Sets $linker_options for an image that is `pie` or `fixed`.
linker_options() {
    linker_options=(-z max-page-size=0x1000 -z noexecstack -z norelro --build-id=none --eh-frame-hdr)
    linker_options+=(-T "$libraries/solo5_$1.lds")
    [[ $1 == fixed ]] || linker_options+=(-pie --no-dynamic-linker -z text)
}

# Links for the named ABI: position-independent, unless the caller or an object rules that out.
link_guest() {
    case $1 in
    nabla | spt | hvt) bindings=$libraries/solo5_nabla.o ;;
    stub) bindings=$libraries/solo5_stub.o ;;
    *)
        echo "${0##*/}: there are no bindings for the ABI ${1@Q}; use -z solo5-abi=nabla" >&2
        exit 1
        ;;
    esac
    if [[ $position ]]; then
        link_as "$position"
        return
    fi

    local messages status=0 needs_fixed='recompile with -fPI[CE]|read-only segment has dynamic relocations'
    { messages=$(LC_ALL=C link_as pie 2>&1 >&3) || status=$?; } 3>&1
    if ((status != 0)) && [[ $messages =~ $needs_fixed ]]; then
        link_as fixed
        echo "${0##*/}: an object isn't position-independent, so the guest's address won't be random;" \
            "compile it with -fPIE, or accept that with -no-pie" >&2
        return
    fi
    [[ -z $messages ]] || printf '%s\n' "$messages" >&2
    return "$status"
}
