# shellcheck shell=sh
# Commits, packs, clones, merges and searches a tree of real files.
git config --global user.name Ann
git config --global user.email ann@example.org
git init -qb main origin
cp -r /usr/include/linux origin
(cd origin && git add . && git commit -qm first && git gc -q)
git clone -q "file://$PWD/origin" copy
(cd origin && echo 'needle 1' >>linux/fs.h && git commit -qam theirs)
cd copy || exit
sed -i '1i needle 2' linux/fs.h
git commit -qam ours
git pull -q --rebase
git fsck --no-dangling
git grep -hP 'needle \d'
git log --format=%s
