# shellcheck shell=sh
# 32 workers share what their parent has loaded. Each takes one request, and answers when all of them have one.
cat >app.py <<'END'
import multiprocessing, os
TABLE, EVERYONE = os.urandom(1 << 20) * 32, multiprocessing.Barrier(32)
def app(environment, start):
    EVERYONE.wait()
    start("200 OK", [])
    return [b"%d %d\n" % (os.getpid(), sum(map(TABLE.count, (b"", b"no such bytes"))))]
END
gunicorn --preload --workers 32 --timeout 0 app:app &
await grep -q ':1F40 ' /proc/net/tcp
curl -f --no-progress-meter --parallel --parallel-immediate 'http://localhost:8000/[1-32]' >answers
sort -u answers | cut -d' ' -f2 | uniq -c
