# shellcheck shell=sh
# A program of GHC's, whose runtime reserves a tebibyte and keeps a timer.
{ cat /usr/bin/zgrep; echo 'echo "$''undefined"'; } >script.sh
shellcheck --format=gcc --include=SC2154 script.sh | grep -o 'undefined is referenced'
