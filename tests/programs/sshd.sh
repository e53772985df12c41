# shellcheck shell=sh
# Logs in with a key, with and without a terminal, and copies a file there.
useradd -m -p '*' ann
ssh-keygen -qt ed25519 -N '' -f key
install -D -o ann -m 600 key.pub /home/ann/.ssh/authorized_keys
mkdir -p /run/sshd
/usr/sbin/sshd -E /tmp/log
trap 'cat /tmp/log >&2' EXIT
set -- -i key -o StrictHostKeyChecking=no -o BatchMode=yes
await grep -q ':0016 ' /proc/net/tcp
ssh -n "$@" ann@localhost id -un
ssh -ntt "$@" ann@localhost tty | tr -d '\r'
scp "$@" /usr/bin/git ann@localhost:
cmp /usr/bin/git /home/ann/git && echo copied
