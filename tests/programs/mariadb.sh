# shellcheck shell=sh
# Starts Debian's server, and has eight clients insert at once. The rows outlast a kill.
start() {
    install -d -o mysql /run/mysqld
    mariadbd --user=mysql &
    await mariadb -e 'select 1'
}
start
mariadb -e 'create database shop; create table shop.sales (n int, note text) engine InnoDB'
seq 8 | xargs -P8 -I{} mariadb shop -e "insert into sales select seq, md5(seq) from seq_1_to_5000"
kill -9 $!
wait $! || true
start
mariadb shop -Ne 'select count(*), sum(n), count(distinct note) from sales'
mariadb-admin shutdown
wait $!
