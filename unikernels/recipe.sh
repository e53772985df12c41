# What the recipes for images share. Each is run as `build [NAME [OPTIONS...]]`, with options of `solo5-nabla build`.
# shellcheck shell=bash

set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
name=${1:-${here##*/}}
more=("${@:2}")
# In the checkout, or else installed in PREFIX/share/solo5-nabla/recipes. `downloads` is for what a recipe fetches.
# shellcheck disable=SC2034
if [[ -e $here/../build.mk ]]; then
    PATH=$here/../../build/bin:$PATH downloads=$here/../../build/debian
else
    PATH=$here/../../../../bin:$PATH downloads=${XDG_CACHE_HOME:-${HOME:-}/.cache}/solo5-nabla/debian
fi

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
