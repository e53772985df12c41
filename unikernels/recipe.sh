# What the recipes for images share. Each is run as `build [NAME [OPTIONS...]]`, with options of `solo5-nabla build`.
# shellcheck shell=bash

set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
name=${1:-${here##*/}}
more=("${@:2}")
PATH=$here/../../build/bin:$PATH

# need PACKAGE FILE
need() {
    [[ -e $2 ]] && return
    echo "$0: $2 is missing; install Debian's $1" >&2
    exit 1
}

# build OPTIONS... -- COMMAND...; the user's options come after the recipe's, so that their files win.
build() {
    local options=()
    while [[ $1 != -- ]]; do
        options+=("$1")
        shift
    done
    exec solo5-nabla build -t "$name" "${options[@]}" "${more[@]}" "$@"
}
