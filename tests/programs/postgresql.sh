# shellcheck shell=sh
# Starts Debian's cluster, and has 100 clients work at once. Every transaction must leave its row.
as_owner() { runuser -u postgres -- "$@"; }
pg_ctlcluster 15 main start
as_owner pgbench --initialize --quiet postgres >&2
as_owner pgbench --client=100 --transactions=5 --skip-some-updates postgres | grep processed
pg_ctlcluster 15 main stop --mode immediate
pg_ctlcluster 15 main start
as_owner psql -Atc 'select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts) from pgbench_history'
pg_ctlcluster 15 main stop
